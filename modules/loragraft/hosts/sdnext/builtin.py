"""The WebUI's own LoRA support: handing requests to it, and doing its bookkeeping for those that we keep."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modules.lora import extra_networks_lora, lora_common, lora_load, network

from modules import extra_networks, prompt_parser_diffusers, sd_hijack_te, shared

if TYPE_CHECKING:
    from loragraft.report import Report

SIGNATURES = {"activate": ["p", "params_list", "step", "include", "exclude"], "deactivate": ["p", "force"]}
FUSE_OPTIONS = ("lora_fuse_native", "lora_fuse_diffusers")
NEEDED = (
    (extra_networks_lora, "infotext"),
    (extra_networks_lora, "prompt"),
    (lora_common, "loaded_networks"),
    (lora_load, "gather_networks"),
    (network, "Network"),
    (prompt_parser_diffusers, "cache"),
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


def listed() -> dict[str, Any]:
    """The files that the WebUI lists, under each name that it accepts for them."""
    return dict(lora_load.available_network_aliases)


def rescan() -> None:
    lora_load.list_available_networks()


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


def has_adapters() -> bool:
    return bool(lora_common.loaded_networks)


def clear_loaded_list() -> None:
    lora_common.loaded_networks.clear()


def clear_prompt_caches() -> None:
    """The second cache is keyed on the text alone, so it would outlive a change to the text encoders."""
    prompt_parser_diffusers.cache.clear()
    sd_hijack_te.prompt_cache.cache.clear()
