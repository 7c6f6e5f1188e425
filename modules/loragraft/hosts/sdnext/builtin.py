"""The WebUI's own LoRA support: handing requests to it, and doing its bookkeeping for those that we keep."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from modules.lora import extra_networks_lora, lora_common, lora_load, lora_overrides, network

from loragraft.prompts.names import remedy_for_unknown
from modules import extra_networks, prompt_parser_diffusers, sd_checkpoint, sd_hijack_te, sd_models, sd_unet, shared

if TYPE_CHECKING:
    from loragraft.report import Report

SIGNATURES = {"activate": ["p", "params_list", "step", "include", "exclude"], "deactivate": ["p", "force"]}
FUSE_OPTIONS = ("lora_fuse_native", "lora_fuse_diffusers")
NETWORKS_FIELD, HASHES_FIELD = "LoRA networks", "LoRA hashes"
NEEDED = (
    (extra_networks, "ExtraNetworkParams"),
    (extra_networks_lora, "parse"),
    (extra_networks_lora, "infotext"),
    (extra_networks_lora, "prompt"),
    (lora_common, "loaded_networks"),
    (lora_load, "gather_networks"),
    (lora_overrides, "get_method"),
    (network, "Network"),
    (prompt_parser_diffusers, "cache"),
    (sd_models, "model_data"),
    (sd_hijack_te, "prompt_cache"),
)


def find() -> Any:
    """The registered `lora` network, once everything that we rely on has been found as expected."""
    builtin_network = extra_networks.extra_network_registry.get("lora")
    if builtin_network is None:
        raise AttributeError("no 'lora' network is registered")
    for name, expected in SIGNATURES.items():
        if (found := list(inspect.signature(getattr(builtin_network, name)).parameters)) != expected:
            raise TypeError(f"{name}() takes ({', '.join(found)}), not ({', '.join(expected)})")
    for module, name in NEEDED:
        if not hasattr(module, name):
            raise AttributeError(f"{module.__name__} has no {name}")
    return builtin_network


@contextmanager
def fusing_disabled(quantized: bool) -> Iterator[None]:
    """Make the built-in network back up quantized weights: fusing requantizes them, which removal doesn't undo."""
    saved = {key: getattr(shared.opts, key) for key in FUSE_OPTIONS if quantized and hasattr(shared.opts, key)}
    shared.opts.data.update(dict.fromkeys(saved, False))
    try:
        yield
    finally:
        shared.opts.data.update(saved)


def files(names: Sequence[str]) -> list[Any]:
    """The WebUI's records of the files that tags name; None for an unknown name."""
    return list(lora_load.gather_networks(list(names)))


def folder() -> Path:
    return Path(shared.cmd_opts.lora_dir)


def without_folder(error: object) -> str:
    """An error's message, without the Lora folder's path: that is long, and an image's parameters get shared."""
    return str(error).replace(f"{folder()}{os.sep}", "") or type(error).__name__


def listed() -> dict[str, Any]:
    """The files that the WebUI lists, under each name that it accepts for them."""
    return dict(lora_load.available_network_aliases)


def rescan() -> None:
    lora_load.list_available_networks()


def unknown_name(name: str) -> str:
    return f"there is no adapter named '{name}' in the Lora folder; {remedy_for_unknown(name, listed())}"


def file_with_tag_name(stem: str) -> str | None:
    """A file in any subfolder that a tag with this name could mean. The WebUI reads a dot as an underscore."""
    rescan()
    wanted = stem.replace(".", "_").lower()
    paths = [Path(file.filename) for file in listed().values() if file.name.lower() == wanted]
    return paths[0].relative_to(folder()).as_posix() if paths else None


def checkpoints() -> dict[str, str]:
    """The paths of the WebUI's checkpoints, and of the denoisers in its UNET folder, by name."""
    whole = {name: checkpoint.path for name, checkpoint in sd_checkpoint.checkpoints_list.items()}
    return whole | {f"UNET/{name}": path for name, path in sd_unet.unet_dict.items()}


def rescan_checkpoints() -> None:
    sd_checkpoint.list_models()
    sd_unet.refresh_unet_list()


def reader(with_model: bool) -> str:
    """Whom to write a LoRA for, so that the WebUI's own support loads it on a float model.

    with_model: the file is for the loaded model. Otherwise the WebUI is not asked about it, which would load one.
    """
    uses_diffusers = lora_overrides.get_method()[0] == "diffusers" if with_model else shared.opts.lora_force_diffusers
    return "diffusers" if uses_diffusers else "sdnext"


def option_of_its_own(tags: Sequence[Sequence[str]], ours: Collection[str]) -> str | None:
    """A tag's key that is not ours, and that changes how this release of the WebUI reads a tag, such as `mask`."""
    for field in (field for fields in tags for field in fields if field.count("=") == 1):
        key = field.partition("=")[0]
        if key not in ours and _reading(["name", "1", field]) != _reading(["name", "1"]):
            return key
    return None


def _reading(fields: list[str]) -> object:
    return extra_networks_lora.parse(SimpleNamespace(steps=1), [extra_networks.ExtraNetworkParams(items=fields)])


def applied_and_rejected(p: Any, params_list: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The tags' names, sorted by what the built-in network has just made of them. Those at strength 0 are neither."""
    names = extra_networks_lora.parse(p, params_list)[0]
    # It lists what it loaded, and writes that field only if a layer changed. For Nunchaku it lists bare files.
    loaded = lora_common.loaded_networks if NETWORKS_FIELD in p.extra_generation_params else []
    paths = {getattr(each, "network_on_disk", each).filename for each in loaded}
    applied = [name for name, file in zip(names, files(names), strict=True) if file and file.filename in paths]
    return applied, [name for name in names if name not in applied]


def reason_to_hand_back(requested: Sequence[Any]) -> str | None:
    """Why these files have to be handed back, if they do."""
    if len(requested) > 1 and (mode := getattr(shared.opts, "lora_stack_mode", None) or "sum") != "sum":
        return f"only SD.Next has the stack mode '{mode}'"
    for file in requested:
        if "pdd_num_steps" in (file.metadata or {}):
            return f"only SD.Next runs the distillation heads of '{file.name}'"
    return None


def list_as_loaded(p: Any, names: Sequence[str], requested: Sequence[Any]) -> None:
    """For /sdapi/v1/loaded-loras, the parameters' names and hashes, and trigger words."""
    for file in requested:
        file.read_hash()
    lora_common.loaded_networks[:] = map(network.Network, names, requested)
    extra_networks_lora.infotext(p)
    extra_networks_lora.prompt(p)


def load_embeddings(report: Report) -> None:
    """Give the WebUI the textual inversions bundled in the hosted files, as its own loader does."""
    from loragraft import adapters

    database = getattr(shared.sd_model, "embedding_db", None)
    for path in {each.adapter for each in report.skipped if each.reason == adapters.EMBEDDING_REASON}:
        if database is not None:
            database.load_diffusers_embedding(None, adapters.bundled_embeddings(path))


class BuiltinCapture:
    """The calibration that SD.Next gathers for its own hosting, from September 2026 on, by a hook on every layer.

    It is of no use while loragraft hosts the adapters, so the session pauses it.
    """

    def __init__(self) -> None:
        self._paused = False

    def pause(self) -> None:
        module = sys.modules.get("modules.lora.lora_calib")
        if module is not None and module.capture["handles"]:
            module.detach_capture()
            self._paused = True

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            sys.modules["modules.lora.lora_calib"].on_model_loaded(shared.sd_model)


own_capture = BuiltinCapture()


def has_adapters() -> bool:
    return bool(lora_common.loaded_networks)


def clear_loaded_list() -> None:
    lora_common.loaded_networks.clear()


def clear_prompt_caches() -> None:
    """The second cache is keyed on the text alone, so it would outlive a change to the text encoders."""
    prompt_parser_diffusers.cache.clear()
    sd_hijack_te.prompt_cache.cache.clear()
