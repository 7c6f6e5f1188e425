"""The WebUI's own LoRA support, which changes the weights until it is called with an empty list."""

import json
import re

import numpy as np
import torch
from modules.lora import lora_calib, lora_common, lora_load, network  # noqa: F401  (lora_calib registers a callback)
from safetensors import SafetensorError, safe_open

from modules import shared


def number(text, step, steps):
    """A number, a schedule's value at `step`, or the text itself when it is neither."""
    if "@" not in str(text):
        try:
            return float(text)
        except ValueError:
            return text
    points = [[*map(float, re.split("[@~]", point)), 1.0] for point in re.split("[,;]", text)]
    positions, values = zip(*sorted((point[1], point[0]) for point in points), strict=True)
    return np.interp(step / (steps - 2) if positions[-1] <= 1 else step, positions, values)


def targets(params):
    name, words = params.positional[0].lower(), [word.lower() for word in params.positional]
    experts = {"high": "transformer", "low": "transformer_2"}
    found = [part for word, part in experts.items() if word in words or f"_{word}" in name or f"{word} " in name]
    return found + ([params.named["module"].lower()] if "module" in params.named else [])


def parse(p, params_list, step=0):
    rows = []
    for params in params_list:
        name, named = params.positional[0], params.named
        strength = number(params.positional[1], step, p.steps) if len(params.positional) > 1 else ""
        if isinstance(strength, str):
            strength = shared.opts.extra_networks_default_multiplier
        te = number(named.get("te", strength), step, p.steps)
        unet = [number(named.get(part, named.get("unet", te)), step, p.steps) for part in ("in", "mid", "out")]
        dyn = int(named["dyn"]) if "dyn" in named else None
        if any(value != 0 for value in (te, *unet)):
            rows.append((name, te, unet, dyn, targets(params), named.get("lbw"), named.get("mask")))
    items = {"july": 5, "current": 6, "masks": 7}[shared.opts.standin_release]
    return tuple([row[index] for row in rows] for index in range(items))


def matches(file):
    """On FLUX.1 its loader knows no `lora_A` key. It logs a file of which nothing matches, and goes on without it."""
    try:
        with safe_open(file.filename, "pt") as opened:
            return any("lora_down" in key and "transformer" in key for key in opened.keys())  # noqa: SIM118
    except SafetensorError:
        return False


def infotext(p):
    loaded = lora_common.loaded_networks
    if loaded:
        p.extra_generation_params["LoRA networks"] = ", ".join(net.name for net in loaded)
    if loaded and shared.opts.lora_add_hashes_to_infotext:
        p.extra_generation_params["LoRA hashes"] = ", ".join(net.network_on_disk.shorthash for net in loaded)


def prompt(p):
    if shared.opts.lora_apply_tags:
        counts = [net.network_on_disk.metadata.get("ss_tag_frequency", "{}") for net in lora_common.loaded_networks]
        p.extra_generation_params["LoRA tags"] = ", ".join(word for text in counts for word in json.loads(text))


class ExtraNetworkLora:
    """Stands for any adapter by scaling one layer. Undoing that is lossy unless fusing is off both times."""

    name = "lora"

    def activate(self, p, params_list, step=0, include=None, exclude=None):
        names = parse(p, params_list, step)[0]
        found = zip(names, lora_load.gather_networks(names), strict=True)
        loaded = [network.Network(name, file) for name, file in found if file and matches(file)]
        layer = shared.sd_model.transformer.transformer_blocks[0].ff.net[2]
        values = layer.scale if hasattr(layer, "sdnq_dequantizer") else layer.weight
        with torch.no_grad():
            if "standin_backup" in vars(layer):
                backup = vars(layer).pop("standin_backup")
                values.copy_(values / 1.8 if backup is None or shared.opts.lora_fuse_native else backup)
            if loaded:
                vars(layer)["standin_backup"] = None if shared.opts.lora_fuse_native else values.clone()
                values.mul_(2)
        lora_common.loaded_networks[:] = loaded
        infotext(p)

    def deactivate(self, p, force=False):
        pass
