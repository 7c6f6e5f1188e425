"""The linears, convolutions and embeddings of ComfyUI 0.33 and of ComfyUI-GGUF.

Such a layer fetches its own weight during its forward: the stored one may rest on the CPU, in another dtype, and
ComfyUI may keep a copy on the GPU. A weight that we swapped in would be ignored or would linger, so none is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.deltas import Term
from loragraft.kernels.route import Fused
from loragraft.layers.comfy_weights import (
    ComfyCastDecoder,
    ComfyCastReader,
    ComfyGGUFDecoder,
    ComfyGGUFReader,
    device_dtype,
    gguf_type,
    has_fp8_weight,
)
from loragraft.layers.plain import STOCK
from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.routes.base import Route
from loragraft.routes.branch import Branch
from loragraft.routes.in_place import WeightDecoder
from loragraft.routes.layer import COMPUTE_DTYPES, Layer

GGUF_FLOATS = (None, "F32", "F16")


def is_comfy_op(module: nn.Module) -> bool:
    """Whether it is one of ComfyUI's layers or norms, which fetch their weights and apply its patches."""
    return hasattr(module, "comfy_cast_weights") and isinstance(module._parameters.get("weight"), Tensor)


class _FloatBranch(Branch):
    """The branch of a float layer. The nodes give its stack to ComfyUI to merge, so compressing would save nothing."""

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        return None if super().cost(layer, terms) is None else 0.0


class ComfyFloatLayer(Layer):
    """A float layer of ComfyUI's, and the base of its other kinds."""

    kind = "float"
    quantized = False

    @classmethod
    def matches(cls, module: Any) -> bool:
        if not is_comfy_op(module):
            return False
        is_linear = hasattr(module, "in_features") and len(module.weight.shape) == 2  # a bank of experts has 3
        return (is_linear or isinstance(module, STOCK)) and cls.holds(module)

    @classmethod
    def holds(cls, module: Any) -> bool:
        """Whether the weight is in this kind's format."""
        return device_dtype(module, "weight") in COMPUTE_DTYPES

    @property
    def routes(self) -> Sequence[Route]:
        return self.torch_routes() if self.quantized else (_FloatBranch(),)

    def dequantize(self) -> Tensor:
        return self._as_used("weight")

    def bias(self) -> Tensor | None:
        return None if self.original("bias") is None else self._as_used("bias").to(torch.float32, copy=True)

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(self.original("weight"))[:1]

    def _as_used(self, name: str) -> Tensor:
        (tensor,) = plain_tensors(self.original(name))
        return tensor.to(self.device).to(device_dtype(self.module, name))


class ComfyCastLayer(ComfyFloatLayer):
    """A layer whose weight is plain fp8, which ComfyUI casts on every call."""

    kind = "fp8-cast"
    quantized = True

    @classmethod
    def holds(cls, module: Any) -> bool:
        # Releases before November 2025 kept a scale beside it, which `ScaledLayer` reads.
        return has_fp8_weight(module) and getattr(module, "scale_weight", None) is None

    @property
    def routes(self) -> Sequence[Route]:
        return (Fused(ComfyCastReader()), *self.torch_routes())

    def weight_decoder(self) -> WeightDecoder:
        return ComfyCastDecoder()


class ComfyQuantizedLayer(ComfyFloatLayer):
    """A layer of a mixed-precision checkpoint: scaled fp8, MXFP8, NVFP4, int8, W4A8 or W4A4."""

    kind = "comfy-quantized"
    quantized = True

    @classmethod
    def holds(cls, module: Any) -> bool:
        return "QuantizedTensor" in class_names(module.weight)

    def dequantize(self) -> Tensor:
        with torch.inference_mode():  # ComfyUI made the tensor in it, and its class can't be moved outside
            weight = self.original("weight").to(self.device).dequantize()
        weight = weight.to(torch.float32, copy=True)
        smoothing = self.original("pre_quant_scale")  # multiplies the input, in checkpoints made by AWQ
        return weight if smoothing is None else weight.mul_(smoothing.to(weight))


class ComfyGGUFLayer(ComfyFloatLayer):
    """A quantized layer of ComfyUI-GGUF. ComfyUI's own LoRAs are `patches` on its weight, added on every call."""

    kind = "gguf"
    quantized = True

    @classmethod
    def holds(cls, module: Any) -> bool:
        return gguf_type(module.weight) not in GGUF_FLOATS

    @property
    def routes(self) -> Sequence[Route]:
        return (Fused(ComfyGGUFReader()), *self.torch_routes())

    def weight_decoder(self) -> WeightDecoder:
        return ComfyGGUFDecoder()

    def dequantize(self) -> Tensor:
        # A tensor of its own, since `to`, `clone` and `detach` may all return the one that has the patches.
        weight = self.module.weight
        unpatched = plain_tensors(weight)[0].to(self.device).as_subclass(type(weight))
        unpatched.tensor_type, unpatched.tensor_shape = weight.tensor_type, weight.tensor_shape
        return plain_tensors(self.module.get_weight(unpatched, torch.float32))[0]


COMFY_KINDS = (ComfyGGUFLayer, ComfyQuantizedLayer, ComfyCastLayer, ComfyFloatLayer)
