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


class RowScaledDecoder(WeightDecoder):
    """For diffusers' `BFLFP8RLinear`, on a device where it doesn't multiply in fp8."""

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        return DecodedWeight(module.weight.to(x.dtype).mul_(module.weight_scale[:, None]), module.bias)


def multiplies_in_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_MATMUL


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
