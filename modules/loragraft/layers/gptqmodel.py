"""GPTQModel's AWQ and GPTQ linears. Terms ride in their `adapter` slot, after an EoRA correction that is there.

The correction counts as part of the base weight, which is probed: each kernel packs its codes in its own way.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from loragraft.deltas import Relative
from loragraft.layers.probed import ProbedLayer, nearby_dtype
from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.routes import offload
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import Branch, LinearBranch, writable
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader

T = TypeVar("T")

PLAIN_SLOTS = {"AwqTorchLinear", "AwqGEMMLinear", "TorchLinear"}
"""The classes known to hand their slot the input as it came. Other kernels pad or rotate it, or have no slot."""


class GPTQLayer(ProbedLayer):
    kind = "gptq"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "GPTQQuantLinear" in class_names(module)

    @property
    def dtype(self) -> torch.dtype:
        return nearby_dtype(self.lineage) or super().dtype  # its own tensors are float16 in any model

    @property
    def routes(self) -> Sequence[Route]:
        module = self.module
        rotates = getattr(module, "online_full_had", False) or getattr(module, "online_partial_had", False)
        return (Slot() if type(module).__name__ in PLAIN_SLOTS and not rotates else Branch(),)

    def dequantize(self) -> Tensor:
        return self._without_terms(super().dequantize)

    def bias(self) -> Tensor | None:
        return self._without_terms(super().bias)

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(offload.stored(self.module, "qweight"))

    def _without_terms(self, probe: Callable[[], T]) -> T:
        module = self.module
        occupant = correction = module.adapter
        while isinstance(correction, _Occupant):
            correction = correction.inner
        module.adapter = copy.copy(correction)  # it recasts itself for good to each input's dtype
        try:
            return probe()
        finally:
            module.adapter = occupant


class AWQLayer(GPTQLayer):
    kind = "awq"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "AWQuantLinear" in class_names(module)

    @property
    def dtype(self) -> torch.dtype:
        dtype = nearby_dtype(self.lineage) or self.module.scales.dtype
        return dtype if dtype == torch.bfloat16 else torch.float16  # it computes float32 input in float16


class Slot(Branch):
    """The branch, run by the layer itself."""

    def build(self, layer: Layer, stack: Stack) -> Mount:
        if any(isinstance(term, Relative) for term in stack.others):  # these stand around the forward
            return super().build(layer, stack)
        return _SlotMount(layer.module, LinearBranch(layer, StackLoader(stack, layer.device, layer.dtype), stack))


class _Occupant:
    """What GPTQModel takes for its adapter. `inner` is what held the slot before."""

    inner: Any = None

    def __init__(self, branch: LinearBranch) -> None:
        self.branch = branch

    def apply(self, x: Tensor, out: Tensor) -> Tensor:
        out = writable(out)
        if self.inner:
            out = self.inner.apply(x=x, out=out)
        return self.branch(lambda _: out, None, x.reshape(*out.shape[:-1], x.shape[-1]))

    def post_init(self, **arguments: Any) -> None:
        if self.inner:
            self.inner.post_init(**arguments)

    def optimize(self, **arguments: Any) -> None:
        if self.inner:
            self.inner.optimize(**arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)  # GPTQModel reads the correction's `lora_A` and `lora_B` to save it


class _SlotMount(Mount):
    def __init__(self, module: Any, branch: LinearBranch) -> None:
        self._module = weakref.ref(module)
        self._occupant = _Occupant(branch)

    def install(self) -> None:
        self.remove()
        if (module := self._module()) is not None:
            self._occupant.inner, module.adapter = module.adapter, self._occupant

    def remove(self) -> None:
        holder, name = self._module(), "adapter"
        while holder is not None and isinstance(occupant := getattr(holder, name), _Occupant):
            if occupant is self._occupant:
                setattr(holder, name, occupant.inner)
                return
            holder, name = occupant, "inner"
