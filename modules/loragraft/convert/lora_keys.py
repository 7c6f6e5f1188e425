"""How a plain LoRA must be spelled for diffusers, ComfyUI and Nunchaku all to read it alike.

Checked against diffusers 0.43, ComfyUI of October 2025 and Nunchaku's FLUX.1 converter.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from loragraft.deltas import Component

WIDELY_READ_COMPONENTS = frozenset({"", "transformer", "unet", "text_encoder"})
"""The key prefixes that all of those loaders read. Names in this file are the format's, whatever the host."""
_DENOISER_CLASSES = {"unet": r"UNet\w+Model", "transformer": r"(Transformer\w+|DiT\w*)Model"}
_ATTENTION = re.compile(r"\.(to_[qkv]|to_out)(?:\.0)?$")
_QKV = (("attn.to_q", "attn.to_k", "attn.to_v"), ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"))
_NUNCHAKU_NEEDS = {"ff.net.0.proj": "ff.net.2", "ff_context.net.0.proj": "ff_context.net.2", "proj_out": "proj_mlp"}
_FLUX_BLOCK = re.compile(r"((?:single_)?transformer_blocks\.\d+\.)(.+)")


def prefix_of(component: Component) -> str:
    """A bare diffusers model is named as a pipeline would name it."""
    found = (prefix for prefix, pattern in _DENOISER_CLASSES.items() if re.search(pattern, component.class_name))
    return component.name or next(found, "")


def path_in_files(component: Component, name: str) -> str:
    """transformers 5 dropped CLIP's `text_model` level. ComfyUI needs it, and the other readers take both."""
    is_below = name.startswith(("encoder.", "encoder_", "final_layer_norm"))
    return f"text_model.{name}" if is_clip(component) and is_below else name


def stem_of(component: Component, name: str) -> str:
    return ".".join(filter(None, (prefix_of(component), path_in_files(component, name))))


def keys_of(component: Component, name: str) -> tuple[str, str, str]:
    """The keys of a layer's down factor, up factor and bias."""
    stem = stem_of(component, name)
    if prefix_of(component) != "unet":
        return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight", f"{stem}.lora_B.bias"
    # For a UNet, ComfyUI knows only diffusers' older spelling.
    old, is_attention = _ATTENTION.subn(r".processor.\1_lora", stem)
    old = old if is_attention else f"{stem}.lora"
    return f"{old}.down.weight", f"{old}.up.weight", f"{stem}.lora_B.bias"


def required_neighbours(component: Component, names: Collection[str], with_bias: bool) -> Iterator[tuple[str, str]]:
    """Layers that Nunchaku's converter fails without, each with the layer that calls for it."""
    if "Flux" not in component.class_name:
        return
    for name in names:
        match = _FLUX_BLOCK.fullmatch(name)
        if match:
            block, leaf = match.groups()
            needed = [_NUNCHAKU_NEEDS[leaf]] if leaf in _NUNCHAKU_NEEDS else []
            needed += next((group for group in _QKV if with_bias and leaf in group), ())
            yield from ((block + each, name) for each in needed if block + each in component.sites)


def peft_metadata(ranks: Mapping[Component, Mapping[str, int]], with_bias: Collection[Component]) -> dict[str, str]:
    """The configuration that makes diffusers use scale 1, and these layers only.

    Left to guess, it takes `proj_out` to mean every block's too, and older versions scale mixed ranks wrongly.
    """
    fields: dict[str, object] = {}
    for component, by_name in ranks.items():
        usual = Counter(by_name.values()).most_common(1)[0][0]
        patterns = {_pattern(component, name): rank for name, rank in by_name.items()}
        unusual = {pattern: rank for pattern, rank in patterns.items() if rank != usual}
        config = {
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": unusual,
            "alpha_pattern": unusual,
            "target_modules": list(patterns) if is_clip(component) else "|".join(patterns),
            "lora_bias": component in with_bias,
        }
        prefix = prefix_of(component)
        if prefix:
            fields |= {f"{prefix}.{setting}": value for setting, value in config.items()}
    return {"lora_adapter_metadata": json.dumps(fields)} if fields else {}


def _pattern(component: Component, name: str) -> str:
    return name.removeprefix("text_model.") if is_clip(component) else f"^{name}"


def is_clip(component: Component) -> bool:
    return component.class_name.startswith("CLIPText") and bool(component.name)
