"""The norms of queries and keys, whose weights a fused QKV kernel reads without calling them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from loragraft.layers.base import Layer, Location, Part
from loragraft.layers.nunchaku.fusion import QKV_INPUTS
from loragraft.layers.nunchaku.linear import FusedModuleLayer, W4A4Layer
from loragraft.layers.plain import ParameterLayer

NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")


class _UncalledNorm(ParameterLayer):
    @property
    def caller(self) -> Any:
        return self.lineage[1]


class _MovedNorm(ParameterLayer):
    """One that Z-Image's fused module has taken in."""

    @property
    def parts(self) -> Sequence[Part]:
        attention = self.location.name.removesuffix("fused_module")
        return (Part(attention + self.parameter.removesuffix("_weight"), self.shape),)


def fused_norms(root: nn.Module, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    uncalled: set[str] = set()
    for layer in layers:
        attention, dot, leaf = layer.name.rpartition(".")
        if isinstance(layer, W4A4Layer) and layer.fusion is not None and leaf in QKV_INPUTS:
            uncalled.update(attention + dot + norm for norm in NORMS)
    return [each for layer in layers for each in _as_run(layer, uncalled)]


def _as_run(layer: Layer, uncalled: set[str]) -> Iterator[Layer]:
    yield _UncalledNorm(layer.location, "weight") if type(layer) is ParameterLayer and layer.name in uncalled else layer
    if isinstance(layer, FusedModuleLayer):
        moved = (f"{norm}_weight" for norm in NORMS)
        yield from (_MovedNorm(layer.location, name) for name in moved if name in layer.module._parameters)
