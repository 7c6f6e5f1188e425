"""Nunchaku's Python layers. diffusers, nunchaku and nunchaku_lite give them the same names and tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.deltas import Relative
from loragraft.layers.base import Layer, Location, Part, class_names
from loragraft.layers.nunchaku import packing
from loragraft.layers.nunchaku.fold import Fold
from loragraft.layers.nunchaku.fusion import fusion_of
from loragraft.layers.nunchaku.managed import managed_device
from loragraft.layers.nunchaku.names import renamed_parts, without_ones
from loragraft.layers.nunchaku.tensors import GELU_SHIFT, Tensors, original_of
from loragraft.layers.view import InputView
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import Branch, LinearBranch
from loragraft.routes.intercept import Intercepting
from loragraft.routes.stack import Stack, StackLoader


class _PackedLayer(Layer):
    prefix = ""
    """What the names of its tensors start with."""

    @property
    def parts(self) -> Sequence[Part]:
        return renamed_parts(self) or super().parts

    @property
    def device(self) -> torch.device:
        return managed_device(self.lineage[-1]) or super().device

    def tensors(self) -> Tensors:
        return Tensors(self.lineage, self.prefix)

    def identity(self) -> Sequence[Tensor]:
        return (self.tensors().get("qweight"),)


class W4A4Layer(_PackedLayer):
    """W = wcscales · codes · wscales / smooth_factor + proj_up · proj_down, in INT4 or NVFP4."""

    kind = "nunchaku-w4a4"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.fusion = fusion_of(self.name, self.lineage)
        self.weighted_by = None if self.fusion is None else self.fusion.description

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "SVDQW4A4Linear" in class_names(module)

    def input_view(self) -> InputView | None:
        return InputView(self.module) if self.fusion is None else self.fusion.view()

    @property
    def routes(self) -> Sequence[Route]:
        return (Fold(), _ContiguousBranch(in_reserve=True)) if self.fusion is None else (Fold(),)

    @property
    def dtype(self) -> torch.dtype:
        return self.module._parameters[f"{self.prefix}proj_up"].dtype

    @property
    def base_rank(self) -> int:
        original = original_of(self.module)
        return self.module._parameters[f"{self.prefix}proj_up"].shape[1] if original is None else original.rank

    @property
    def unsigned(self) -> bool:
        return vars(self.module).get("act_unsigned", False)

    def dequantize(self) -> Tensor:
        own, device = self.tensors(), self.device
        up, down = packing.unpack_up(own.get("proj_up", device)), packing.unpack_down(own.get("proj_down", device))
        return own.quantized_part(device).addmm_(up.float(), down.float())

    def bias(self) -> Tensor | None:
        own, device = self.tensors(), self.device
        if (packed := own.optional("bias")) is None:
            return None
        bias = packing.unpack_vector(packed.to(device, torch.float32))
        return bias + GELU_SHIFT * own.quantized_part(device).sum(1) if self.unsigned and self.fusion else bias


class FusedModuleLayer(W4A4Layer):
    """From nunchaku 1.2 on, Z-Image moves `to_qkv`'s tensors into a module that also normalises and rotates."""

    prefix = "qkv_"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "qkv_qweight" in module._parameters and "qkv_proj_down" in module._parameters

    def describe(self) -> tuple[str, tuple[int, ...]]:
        return "linear", (len(self.module.qkv_proj_up), len(self.module.qkv_proj_down))

    @property
    def routes(self) -> Sequence[Route]:
        return (Fold(),)


class AWQLayer(_PackedLayer):
    """W = codes · wscales + wzeros. Its kernels have no low-rank channel."""

    kind = "nunchaku-awq"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "AWQW4A16Linear" in class_names(module)

    @property
    def routes(self) -> Sequence[Route]:
        return (_ContiguousBranch(),)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.wscales.dtype

    def dequantize(self) -> Tensor:
        own, device = self.tensors(), self.device
        scales, zeros = (own.get(name, device).T.float()[..., None] for name in ("wscales", "wzeros"))
        codes = packing.unpack_awq_codes(own.get("qweight", device))
        return codes.view(*scales.shape[:2], -1).float().mul_(scales).add_(zeros).flatten(1)

    def bias(self) -> Tensor | None:
        """As adapters know it."""
        bias = self.added_bias()
        has_ones = any(vars(owner).get("scale_shift") == 0 for owner in self.lineage[1:3])
        return without_ones(bias) if has_ones and bias is not None else bias

    def added_bias(self) -> Tensor | None:
        return super().bias()


class _ContiguousBranch(Branch):
    """A branch that rotates or scales the input calls the layer on rows of its own making."""

    def build(self, layer: Layer, stack: Stack) -> Mount:
        if not any(isinstance(term, Relative) for term in stack.others):
            return super().build(layer, stack)
        branch = _ContiguousRows(layer, StackLoader(stack, layer.device, layer.dtype), stack)
        if isinstance(layer, AWQLayer):
            branch.base_bias = layer.added_bias()
        return Intercepting(layer.module, branch)


class _ContiguousRows(LinearBranch):
    def run_relative(self, forward: Callable[[Tensor], Tensor], x: Tensor, held: Any) -> Tensor:
        # The kernels ignore strides and dtypes.
        return super().run_relative(lambda rows: forward(rows.to(x.dtype).contiguous()), x, held)
