"""Which of SDNQ's layers the kernels can run. It reads only attributes, so it is cheap enough for every call."""

from __future__ import annotations

from typing import Any

import torch

DTYPES = (torch.bfloat16, torch.float16)
DECODED = ("uint4", "int4", "uint8", "int8")
PER_TENSOR = -2
MATMUL_TOKENS = 32
"""With fewer input rows, a layer with quantized matmul dequantizes like any other."""


def decodable(module: Any) -> bool:
    """Whether the layer has 4-bit or 8-bit integer codes, with no rotation and plain scales per row or group."""
    dequantizer = module.sdnq_dequantizer
    return (
        dequantizer.weights_dtype in DECODED
        and dequantizer.group_size != PER_TENSOR
        and not dequantizer.use_hadamard
        and not getattr(dequantizer, "use_codebook", False)
        and getattr(dequantizer, "num_bits_scale", None) is None
        and getattr(dequantizer, "num_bits_zero_point", None) is None
    )


def is_row_major(module: Any) -> bool:
    """For quantized matmul SDNQ transposes 8-bit codes: on NVIDIA only as a view, elsewhere in memory too."""
    dequantizer = module.sdnq_dequantizer
    transposed = dequantizer.use_quantized_matmul and not (dequantizer.re_quantize_for_matmul or dequantizer.is_packed)
    return bool((module.weight.T if transposed else module.weight).is_contiguous())


def multiplies_integers(module: Any) -> bool:
    """Whether the layer's quantized matmul is one that the product kernel can stand in for."""
    dequantizer = module.sdnq_dequantizer
    return dequantizer.quantized_matmul_dtype in ("int8", "uint8") and dequantizer.group_size != PER_TENSOR
