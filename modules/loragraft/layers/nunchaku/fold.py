"""The fold route of a Python W4A4 layer: its own parameters take the adapters, and no code of ours runs in a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loragraft.deltas import Term
from loragraft.layers.nunchaku import packing
from loragraft.layers.nunchaku.base_tensors import BaseTensors, fold_record
from loragraft.layers.nunchaku.gains import rescaled_tensors
from loragraft.layers.nunchaku.stack_factors import MAX_RANK, StackFactors, fold_cost, negates_inputs
from loragraft.routes.base import Mount, Route
from loragraft.routes.stack import Stack

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.linear import W4A4Layer


class FoldRoute(Route):
    """The planner's first choice for a `W4A4Layer`: append the adapters' ranks to the layer's own factors."""

    name = "fold"

    def max_rank(self, layer: Any) -> int:
        return MAX_RANK - layer.base_rank

    def cost(self, layer: Any, terms: Sequence[Term]) -> float | None:
        if layer.unsigned and negates_inputs(terms):
            return None
        return fold_cost(layer.size, terms, self.max_rank(layer))

    def build(self, layer: Any, stack: Stack) -> Mount:
        return FoldMount(layer, StackFactors(stack))


class FoldMount(Mount):
    """A stack folded into one `W4A4Layer`'s parameters, for hosting to install and remove.

    It computes the new tensors in `install`, one layer at a time. Computing them when the mount is built would hold
    every layer's factors on the GPU twice.
    """

    bakes_strength = True

    def __init__(self, layer: W4A4Layer, factors: StackFactors) -> None:
        self.layer, self.factors = layer, factors
        self.place = FoldRoute, layer

    def install(self) -> None:
        if self.layer.location.lineage[0]() is None:
            return
        base = self.layer.base_tensors()
        record = fold_record(base.module)
        if record is not None and not record.copies:
            # The previous fold only added ranks. If it added as many as this one, they can be overwritten.
            record.owner = id(self)
            if self._overwrite(base, "proj_down") and self._overwrite(base, "proj_up"):
                base.sync_rank_attribute()
                return
        base.begin_fold(owner=id(self))
        self._write(base, with_up=True)

    def restrength(self) -> None:
        if not self._is_installed():
            return
        base = self.layer.base_tensors()
        if not self._overwrite(base, "proj_down"):
            self._write(base, with_up=False)

    def remove(self) -> None:
        if self._is_installed():
            self.layer.base_tensors().unfold()

    def _is_installed(self) -> bool:
        module = self.layer.location.lineage[0]()
        record = None if module is None else fold_record(module)
        return record is not None and record.owner == id(self)

    def _overwrite(self, base: BaseTensors, name: str) -> bool:
        """Write the adapters' ranks into a folded factor in place. False if its rank differs or it is offloaded."""
        factors = self.factors
        factor = base.parameters.in_place_target(base.prefix + name)
        if factor is None or not factors.is_low_rank or factor.shape[1] != self.layer.base_rank + factors.padded_rank:
            return False
        if name == "proj_up":
            packing.overwrite_last_ranks(factor, packing.up_tiles(factors.up(factor.device, factor.dtype)))
        else:
            packing.overwrite_last_ranks(factor, packing.down_tiles(factors.down(factor.device, factor.dtype)))
        return True

    def _write(self, base: BaseTensors, with_up: bool) -> None:
        """Replace the layer's parameters with new ones: the checkpoint's, rescaled, then the adapters' ranks."""
        factors, device, dtype = self.factors, self.layer.device, self.layer.dtype
        tensors = rescaled_tensors(self.layer, base, factors, self.layer.unsigned)
        base.keep_copies(tensors)
        if factors.low_rank_terms:
            added = {"proj_down": packing.pack_down(factors.down(device, dtype))}
            if with_up or "proj_up" in tensors:
                added["proj_up"] = packing.pack_up(factors.up(device, dtype))
            for name, ranks in added.items():
                first = tensors[name] if name in tensors else base.get(name, device)
                tensors[name] = packing.join([first.to(dtype), ranks])
        for name, values in tensors.items():
            base.put(name, values)
