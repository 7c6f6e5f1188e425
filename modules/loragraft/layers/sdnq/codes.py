"""How SDNQ stores a linear's weight, described for the fused route."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from loragraft.kernels.codes import GROUPED_INTEGERS, CodeReader, StoredWeight

CODE_TENSORS = ("weight", "scale", "zero_point", "scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")
"""What the dequantizer takes besides `svd_up` and `svd_down`; sdnq 0.2.3 has the first three only."""
DECODABLE = ("uint4", "int4", "uint8", "int8")
PER_TENSOR = -2
"""The `group_size` of a layer with one scale in all."""
MATMUL_TOKENS = 32
"""With fewer input rows, a layer with quantized matmul dequantizes like any other."""


class SDNQReader(CodeReader):
    """Finds 4-bit and 8-bit integer codes that have no rotation, and plain scales per row or group."""

    def dtype(self, module: Any) -> torch.dtype:
        return module.sdnq_dequantizer.result_dtype

    def decodable(self, module: Any) -> bool:
        dequantizer = module.sdnq_dequantizer
        return (
            dequantizer.weights_dtype in DECODABLE
            and dequantizer.group_size != PER_TENSOR
            and not dequantizer.use_hadamard
            and not getattr(dequantizer, "use_codebook", False)
            and getattr(dequantizer, "num_bits_scale", None) is None
            and getattr(dequantizer, "num_bits_zero_point", None) is None
        )

    def read(self, module: Any) -> StoredWeight | None:
        if not _is_row_major(module):
            return None
        svd_up, svd_down = module.svd_up, module.svd_down
        if svd_up is not None and module.sdnq_dequantizer.use_quantized_matmul:  # it then keeps both transposed
            svd_up, svd_down = svd_up.T, svd_down.T
        size = module.out_features, module.in_features
        return StoredWeight(GROUPED_INTEGERS, *size, module.weight, module.scale, module.zero_point, svd_up, svd_down)


def code_tensors(module: Any) -> dict[str, Tensor]:
    """Those that this layer has, by the names of the dequantizer's arguments."""
    return {name: getattr(module, name) for name in CODE_TENSORS if getattr(module, name, None) is not None}


def multiplies_integers(module: Any) -> bool:
    """Whether the layer's quantized matmul is one that the product kernel can stand in for."""
    dequantizer = module.sdnq_dequantizer
    return dequantizer.quantized_matmul_dtype in ("int8", "uint8") and dequantizer.group_size != PER_TENSOR


def _is_row_major(module: Any) -> bool:
    """For quantized matmul SDNQ transposes 8-bit codes: on NVIDIA only as a view, elsewhere in memory too."""
    dequantizer = module.sdnq_dequantizer
    transposed = dequantizer.use_quantized_matmul and not (dequantizer.re_quantize_for_matmul or dequantizer.is_packed)
    return bool((module.weight.T if transposed else module.weight).is_contiguous())
