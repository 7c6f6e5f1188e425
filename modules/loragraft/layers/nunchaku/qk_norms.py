"""The norms of queries and keys, whose weights a fused QKV kernel reads without calling them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from loragraft.layers.nunchaku.linear import W4A4Layer, ZImageQKVLayer
from loragraft.layers.plain import ParameterLayer
from loragraft.routes.layer import Layer, Location, Part

NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k", "q_norm", "k_norm")


class _FusedNorm(ParameterLayer):
    """A norm whose `forward` never runs, so the route that overrides its weight intercepts the attention instead."""

    @property
    def caller(self) -> Any:
        return self.lineage[1]


class _ZImageMovedNorm(ParameterLayer):
    """A norm whose weight Z-Image's fused QKV module holds, listed under the name that adapter files use."""

    @property
    def parts(self) -> Sequence[Part]:
        attention = self.location.name.removesuffix("fused_module")
        return (Part(attention + self.parameter.removesuffix("_weight"), self.shape),)


def fused_qk_norms(root: nn.Module, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    """Correct the norms that sit beside a fused QKV layer, and add those that Z-Image has moved."""
    uncalled: set[str] = set()
    for layer in layers:
        attention, dot, _ = layer.name.rpartition(".")
        if isinstance(layer, W4A4Layer) and layer.fused_input is not None and layer.fused_input.mlp_owner is None:
            uncalled.update(attention + dot + norm for norm in NORMS)
    corrected: list[Layer] = []
    for layer in layers:
        is_uncalled = type(layer) is ParameterLayer and layer.name in uncalled
        corrected.append(_FusedNorm(layer.location, "weight") if is_uncalled else layer)
        if isinstance(layer, ZImageQKVLayer):
            moved = [f"{norm}_weight" for norm in NORMS if f"{norm}_weight" in layer.module._parameters]
            corrected.extend(_ZImageMovedNorm(layer.location, name) for name in moved)
    return corrected
