"""The fold route of a Python W4A4 layer: its own parameters take the adapters, and no code of ours runs in a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loragraft.deltas import Term
from loragraft.errors import AdapterError
from loragraft.layers.nunchaku import packing
from loragraft.layers.nunchaku.folding import MAX_RANK, Folding, fold_cost
from loragraft.layers.nunchaku.tensors import GELU_SHIFT, Tensors, original_of
from loragraft.routes.base import Mount, Route
from loragraft.routes.stack import Stack

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.linear import W4A4Layer


class Fold(Route):
    name = "fold"

    def max_rank(self, layer: Any) -> int:
        return MAX_RANK - layer.base_rank

    def cost(self, layer: Any, terms: Sequence[Term]) -> float | None:
        return fold_cost(layer.size, terms, self.max_rank(layer), gains=True)

    def build(self, layer: Any, stack: Stack) -> Mount:
        return FoldMount(layer, Folding(stack))


class FoldMount(Mount):
    """It computes as it installs, one layer at a time. Folding ahead would hold every factor on the GPU twice."""

    bakes_strength = True

    def __init__(self, layer: W4A4Layer, folding: Folding) -> None:
        self.layer, self.folding = layer, folding
        self.place = Fold, layer

    def install(self) -> None:
        if self.layer.location.lineage[0]() is None:
            return
        own = self.layer.tensors()
        original = original_of(own.module)
        if original is not None and not original.copies:
            original.owner = id(self)
            if self._overwrite(own, "proj_down") and self._overwrite(own, "proj_up"):
                own.follow_rank()
                return
        own.begin_fold(owner=id(self))
        self._write(own, with_up=True)

    def restrength(self) -> None:
        if self._is_on() and not self._overwrite(own := self.layer.tensors(), "proj_down"):
            self._write(own, with_up=False)

    def remove(self) -> None:
        if self._is_on():
            self.layer.tensors().unfold()

    def _is_on(self) -> bool:
        module = self.layer.location.lineage[0]()
        original = None if module is None else original_of(module)
        return original is not None and original.owner == id(self)

    def _overwrite(self, own: Tensors, name: str) -> bool:
        """The quick way, where a folded factor has room for just these ranks and no offloader has a copy of it."""
        folding, factor = self.folding, own.storage.sole_copy(own.prefix + name)
        if factor is None or not folding.is_low_rank or factor.shape[1] != self.layer.base_rank + folding.rank:
            return False
        if name == "proj_up":
            packing.overwrite_last_ranks(factor, packing.up_tiles(folding.up(factor.device, factor.dtype)))
        else:
            packing.overwrite_last_ranks(factor, packing.down_tiles(folding.down(factor.device, factor.dtype)))
        return True

    def _write(self, own: Tensors, with_up: bool) -> None:
        folding, device, dtype = self.folding, self.layer.device, self.layer.dtype
        tensors: dict[str, Tensor] = {} if folding.is_low_rank else self._gained(own, device)
        own.keep_copies(tensors)
        if folding.channels:
            added = {"proj_down": packing.pack_down(folding.down(device, dtype))}
            if with_up or "proj_up" in tensors:
                added["proj_up"] = packing.pack_up(folding.up(device, dtype))
            for name, ranks in added.items():
                first = tensors[name] if name in tensors else own.get(name, device)
                tensors[name] = packing.join([first.to(dtype), ranks])
        for name, values in tensors.items():
            own.put(name, values)

    def _gained(self, own: Tensors, device: torch.device) -> dict[str, Tensor]:
        """The layer's own tensors that gains and a change of bias replace, packed."""
        layer = self.layer
        tensors: dict[str, Tensor] = {}
        if (rows := self.folding.gain("left", device)) is not None:
            tensors |= _with_row_gains(own, rows, layer.dtype)
        if (columns := self.folding.gain("right", device)) is not None:
            if layer.unsigned and bool((columns < 0).any()):
                raise AdapterError(f"{layer.key} has unsigned inputs, and at this strength some would be negated")
            tensors |= _with_column_gains(own, columns, layer.dtype)
        change = self.folding.bias(device)
        if tensors and layer.unsigned:
            lost = own.quantized_part(device).sub_(own.quantized_part(device, tensors))
            change = GELU_SHIFT * lost.sum(1) + (0 if change is None else change)
        if change is not None:
            bias = own.optional("bias")
            tensors["bias"] = packing.pack_vector(change) + (0 if bias is None else bias.to(device))
        return tensors


def _with_row_gains(own: Tensors, gains: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    device, packed = gains.device, packing.pack_vector(gains)
    up = packing.pack_up((packing.unpack_up(own.get("proj_up", device)) * gains[:, None]).to(dtype))
    if (wcscales := own.optional("wcscales")) is not None:
        return {"proj_up": up, "wcscales": (wcscales.to(device) * packed).to(dtype)}
    # INT4 kernels would take a `wcscales` too, but Z-Image's fused module does not pass one on.
    scales = own.get("wscales", device)
    gained = scales.view(-1, len(scales), 128) * packed.view(-1, 1, 128)
    return {"proj_up": up, "wscales": gained.view(scales.shape).to(dtype)}


def _with_column_gains(own: Tensors, gains: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    device, largest = gains.device, torch.finfo(dtype).max
    down = packing.pack_down((packing.unpack_down(own.get("proj_down", device)) * gains).to(dtype))
    smooth = (own.get("smooth_factor", device) / packing.pack_vector(gains)).clamp(-largest, largest)
    return {"proj_down": down, "smooth_factor": smooth.to(dtype)}
