"""Nunchaku's Python layers. diffusers, nunchaku and nunchaku_lite give them the same names and tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.deltas import Relative
from loragraft.layers.base import Layer, Part, Spot, class_names
from loragraft.layers.nunchaku import packing, storage
from loragraft.layers.nunchaku.fold import GELU_SHIFT, Fold, original_of
from loragraft.layers.nunchaku.fusion import fusion_of
from loragraft.layers.nunchaku.managed import managed_device
from loragraft.layers.nunchaku.names import renamed_parts
from loragraft.layers.view import InputView
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import Branch, LinearBranch
from loragraft.routes.intercept import Intercepting
from loragraft.routes.stack import Payload, Stack

INT4_LEVELS = (*range(8), *range(-8, 0))
E2M1_LEVELS = tuple(sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


class _PackedLayer(Layer):
    prefix = ""
    """What the names of its tensors start with."""

    @property
    def parts(self) -> Sequence[Part]:
        return renamed_parts(self) or super().parts

    @property
    def device(self) -> torch.device:
        return managed_device(self.lineage[-1]) or super().device

    def optional(self, name: str) -> Tensor | None:
        """One of its tensors, packed, as it is without adapters."""
        original = original_of(self.module)
        if original is not None and name in original.copies:
            return original.copies[name]
        current = storage.read(self.lineage, self.prefix + name)
        return current if original is None else original.recover(name, current)

    def base(self, name: str, device: torch.device | None = None) -> Tensor:
        tensor = self.optional(name)
        assert tensor is not None, f"{self.key} has no {name}"
        return tensor.to(device)

    def identity(self) -> Sequence[Tensor]:
        return (self.base("qweight"),)


class W4A4Layer(_PackedLayer):
    """W = wcscales · codes · wscales / smooth_factor + proj_up · proj_down, in INT4 or NVFP4."""

    kind = "nunchaku-w4a4"

    def __init__(self, spot: Spot) -> None:
        super().__init__(spot)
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
        return getattr(self.module, f"{self.prefix}proj_up").dtype

    @property
    def base_rank(self) -> int:
        original = original_of(self.module)
        return getattr(self.module, f"{self.prefix}proj_up").shape[1] if original is None else original.rank

    @property
    def unsigned(self) -> bool:
        return getattr(self.module, "act_unsigned", False)

    def quantized_part(self, device: torch.device, replaced: Mapping[str, Tensor] | None = None) -> Tensor:
        """The weight without its low-rank part, in float32; with `replaced` tensors for the layer's own."""

        def tensor(name: str) -> Tensor:
            return replaced[name] if replaced and name in replaced else self.base(name, device)

        fp4 = getattr(self.module, f"{self.prefix}precision") == "nvfp4"
        scales = packing.unpack_scales(tensor("wscales"))
        if self.optional("wcscales") is not None:
            scales = scales * packing.unpack_vector(tensor("wcscales"))[:, None]
        if fp4:  # a parameter in diffusers, a number elsewhere
            whole = self.optional("wtscale")
            scales = scales * float((getattr(self.module, "wtscale", None) or 1) if whole is None else whole)
        levels = torch.tensor(E2M1_LEVELS if fp4 else INT4_LEVELS, dtype=torch.float32, device=device)
        weight = levels[packing.unpack_codes(tensor("qweight")).int()]
        weight.view(*scales.shape, -1).mul_(scales[..., None])
        return weight.div_(packing.unpack_vector(tensor("smooth_factor")))

    def dequantize(self) -> Tensor:
        device = self.device
        up, down = packing.unpack_up(self.base("proj_up", device)), packing.unpack_down(self.base("proj_down", device))
        return self.quantized_part(device).addmm_(up.float(), down.float())

    def bias(self) -> Tensor | None:
        if (packed := self.optional("bias")) is None:
            return None
        bias = packing.unpack_vector(packed.to(self.device, torch.float32))
        return bias + GELU_SHIFT * self.quantized_part(self.device).sum(1) if self.unsigned and self.fusion else bias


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
        device = self.device
        scales, zeros = (self.base(name, device).T.float()[..., None] for name in ("wscales", "wzeros"))
        codes = packing.unpack_awq_codes(self.base("qweight", device))
        return codes.view(*scales.shape[:2], -1).float().mul_(scales).add_(zeros).flatten(1)


class _ContiguousBranch(Branch):
    """A branch that rotates or scales the input calls the layer on rows of its own making."""

    def build(self, layer: Layer, stack: Stack) -> Mount:
        if not any(isinstance(term, Relative) for term in stack.others):
            return super().build(layer, stack)
        return Intercepting(layer.module, _ContiguousRows(layer, Payload(stack, layer.device, layer.dtype), stack))


class _ContiguousRows(LinearBranch):
    def run_relative(self, forward: Callable[[Tensor], Tensor], x: Tensor, held: Any) -> Tensor:
        # The kernels ignore strides and dtypes.
        return super().run_relative(lambda rows: forward(rows.to(x.dtype).contiguous()), x, held)
