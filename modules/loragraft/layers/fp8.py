"""Weights stored in fp8: cast around each call (diffusers' layerwise casting), or with a scale beside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.kernels.route import Fused
from loragraft.layers.fp8_fused import CastFused, RowScaledReader, casting_hook
from loragraft.layers.generic import declared_dtype, nearby_dtype
from loragraft.layers.plain import STOCK, PlainLayer
from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.layers.weight_decoders import RowScaledDecoder, multiplies_in_fp8
from loragraft.routes import offload
from loragraft.routes.base import Route
from loragraft.routes.in_place import WeightDecoder
from loragraft.routes.layer import Layer

WEIGHT_SCALES = ("weight_scale_inv", "scale_weight", "weight_scale")
"""transformers' FP8Linear; ComfyUI and musubi-tuner; diffusers' BFL layers and FBGEMM. Each multiplies the codes."""
BESIDE_THE_WEIGHT = {"weight", "bias", "activation_scale", "scale_input", "input_scale", "input_scale_ub"}
"""What leaves the weight as it is. A layer that holds anything else is of an unknown kind, and is probed."""


class CastLayer(PlainLayer):
    kind = "fp8-cast"
    quantized = True

    @classmethod
    def matches(cls, module: Any) -> bool:
        if not isinstance(module, STOCK):
            return False
        hook = casting_hook(module)
        return _is_fp8(hook.storage_dtype) if hook is not None else _other_tensors(module) == set()

    @property
    def dtype(self) -> torch.dtype:
        return getattr(casting_hook(self.module), "compute_dtype", None) or super().dtype

    @property
    def routes(self) -> Sequence[Route]:
        # Without the hook the layer casts for itself (ComfyUI's), and would round a weight that was swapped in.
        if casting_hook(self.module) is None:
            return self.torch_routes()
        is_stock = type(self.module).forward is torch.nn.Linear.forward and self.caller is self.module
        return (CastFused(), *super().routes) if is_stock else super().routes

    def identity(self) -> Sequence[Tensor]:
        (weight,) = plain_tensors(offload.stored(self.module, "weight"))
        hook = casting_hook(self.module)
        return (weight if hook is None else weight.to(hook.storage_dtype),)  # a forward leaves it upcast until it ends


class ScaledLayer(Layer):
    kind = "fp8-scaled"

    @classmethod
    def matches(cls, module: Any) -> bool:
        others = _other_tensors(module) if isinstance(module, STOCK) else None
        if others is None or len(others) != 1 or (name := others.pop()) not in WEIGHT_SCALES:
            return False
        scale = getattr(module, name)
        # MXFP8 also has a `weight_scale`, with its blocks in a kernel's order.
        return name != "weight_scale" or scale.numel() in (1, len(module.weight))

    @property
    def dtype(self) -> torch.dtype:
        return declared_dtype(self.module) or nearby_dtype(self.lineage) or super().dtype

    @property
    def routes(self) -> Sequence[Route]:
        return (Fused(RowScaledReader()), *super().routes) if self._has_known_forward else super().routes

    def weight_decoder(self) -> WeightDecoder | None:
        return RowScaledDecoder() if self._has_known_forward and not multiplies_in_fp8(self.device) else None

    @property
    def _has_known_forward(self) -> bool:
        """transformers' layer always multiplies in fp8, which a branch leaves to it, and other forwards are unknown."""
        return "BFLFP8RLinear" in class_names(self.module)

    def dequantize(self) -> Tensor:
        module = self.module
        scale = next(scale for name in WEIGHT_SCALES if (scale := getattr(module, name, None)) is not None)
        scale = torch.atleast_1d(scale.to(self.device).float())
        scale = scale.reshape(len(scale), -1)  # one for the tensor, for each row, or for each block
        blocks = getattr(module, "block_size", None)
        for dim, size in enumerate(self.size):
            if (count := scale.shape[dim]) > 1:
                scale = scale.repeat_interleave(blocks[dim] if blocks else size // count, dim).narrow(dim, 0, size)
        return module.weight.to(self.device).float().reshape(self.size).mul_(scale)


def _is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _other_tensors(module: Any) -> set[str] | None:
    """The names of what else makes up an fp8 weight; None if the weight is not plain fp8."""
    weight = module._parameters.get("weight")
    if type(weight) not in (torch.nn.Parameter, Tensor) or not _is_fp8(weight.dtype):
        return None
    held = {**vars(module), **module._parameters, **module._buffers, **module._modules}
    return {name for name, value in held.items() if isinstance(value, Tensor | torch.nn.Module)} - BESIDE_THE_WEIGHT
