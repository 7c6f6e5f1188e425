"""The first half of some layers' own forwards, for the in-place route. SDNQ's is in its own folder."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from loragraft.routes.in_place import DecodedWeight, WeightDecoder

FP8_MATMUL = (8, 9)
"""The first compute capability that multiplies in fp8."""


class StoredWeightDecoder(WeightDecoder):
    """For a float linear, and one in fp8 without a scale, which a hook or its own forward casts."""

    makes_copy = False

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        if module.weight.itemsize > 1:
            return DecodedWeight(module.weight, module.bias)
        return DecodedWeight(module.weight.to(x.device, x.dtype), _bias(module, x))


class ScaledFP8Decoder(WeightDecoder):
    """For an fp8 linear with one scale, or one for each row, under the attribute `scale`."""

    def __init__(self, scale: str) -> None:
        self.scale = scale

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        scale = getattr(module, self.scale).to(x.device).reshape(-1, 1)
        return DecodedWeight(module.weight.to(x.device, x.dtype).mul_(scale), _bias(module, x))

    @classmethod
    def of(cls, module: Any, device: torch.device) -> ScaledFP8Decoder | None:
        """None where the layer multiplies in fp8, as diffusers' does on a card that can and transformers' always."""
        has_fp8_matmul = device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_MATMUL
        for name in ("scale_weight",) if has_fp8_matmul else ("scale_weight", "weight_scale"):
            scale = getattr(module, name, None)
            if scale is not None and scale.numel() in (1, len(module.weight)):
                return cls(name)
        return None


class GGUFDecoder(WeightDecoder):
    """For diffusers' `GGUFLinear`, unless that has its optional CUDA kernels, which decode faster."""

    def applies(self, module: Any) -> bool:
        from diffusers.quantizers.gguf import utils

        return utils.ops is None

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

        weight = dequantize_gguf_tensor(module.weight).to(module.compute_dtype)
        return DecodedWeight(weight, _bias(module, weight))


class Bnb4BitDecoder(WeightDecoder):
    """For bitsandbytes' `Linear4bit`, if it computes in the dtype that it was quantized from."""

    def applies(self, module: Any) -> bool:
        state = getattr(module.weight, "quant_state", None)
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return False
        return module.compute_dtype in (None, state.dtype)

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        from bitsandbytes.functional import dequantize_4bit

        return DecodedWeight(
            dequantize_4bit(module.weight.data, module.weight.quant_state).to(x.dtype), _bias(module, x)
        )


def _bias(module: Any, like: Tensor) -> Tensor | None:
    return None if module.bias is None else module.bias.to(like.device, like.dtype)
