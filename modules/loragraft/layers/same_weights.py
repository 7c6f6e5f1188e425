"""Weights that several of a component's layers hold, so that discovery lets a change reach them all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from torch import nn

from loragraft.routes.layer import Layer, Part

FUSED_COPIES = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
"""What diffusers' `fuse_qkv_projections` adds. The parts stay, and run again after `unfuse_qkv_projections`."""


def fused_parts(layers: Sequence[Layer]) -> Iterator[tuple[Layer, list[Part]]]:
    """Each layer that is a fused copy of its siblings, with its rows under their names."""
    by_name = {layer.name: layer for layer in layers if [part.name for part in layer.parts] == [layer.name]}
    for name, fused in by_name.items():
        parent, _, leaf = name.rpartition(".")
        names = [f"{parent}.{part}".lstrip(".") for part in FUSED_COPIES.get(leaf, ())]
        parts = [by_name[part] for part in names if part in by_name]
        if parts and sum(part.shape[0] for part in parts) == fused.shape[0]:
            ends = accumulate(part.shape[0] for part in parts)
            rows = [slice(end - part.shape[0], end) for part, end in zip(parts, ends, strict=True)]
            yield fused, [Part(part.name, part.shape, span) for part, span in zip(parts, rows, strict=True)]


def tied_embeddings(root: nn.Module, layers: Sequence[Layer]) -> list[list[Layer]]:
    """Groups of embeddings that share one table.

    Quantizing and offloading give each its own tensor, so what a transformers model declares counts too.
    """
    declared = vars(root).get("all_tied_weights_keys") or {}
    embeddings = {f"{layer.name}.weight": layer for layer in layers if layer.op == "embedding"}
    groups: dict[int, list[Layer]] = {}
    for key, layer in embeddings.items():
        source = embeddings.get(declared.get(key, key), layer).module
        table = source._parameters.get("weight")
        groups.setdefault(id(source if table is None else table), []).append(layer)
    return [group for group in groups.values() if len(group) > 1]
