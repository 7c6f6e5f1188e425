"""How SDNQ stores a linear's weight, described for the fused route."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from loragraft.kernels.codes import FLOATS, INTEGERS, ROTATIONS, CodeReader, StoredWeight

CODE_TENSORS = ("weight", "scale", "zero_point", "scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")
"""What the dequantizer takes besides `svd_up` and `svd_down`; sdnq 0.2.3 has the first three only."""
DECODABLE = {
    **{f"{sign}int{bits}": (bits, 0) for sign in ("", "u") for bits in range(2, 9)},
    **{
        f"float{bits}_e{exponent}m{bits - exponent - signed}fn{'' if signed else 'u'}": (bits, exponent)
        for bits in range(2, 9)
        for signed in (0, 1)
        for exponent in range(1, min(5, bits - signed) + 1)
    },
    "float8_e4m3fn_sdnq": (8, 4),
    "float8_e5m2": (8, 5),
}
"""Each `weights_dtype`'s bits, and those of its exponent."""
DECODABLE |= {f"fp{bits}": (bits, exponent) for bits, exponent in {2: 1, 3: 1, 4: 2, 5: 2, 6: 3, 7: 3, 8: 4}.items()}
PER_TENSOR = -2
"""The `group_size` of a layer with one scale in all."""
MATMUL_TOKENS = 32
"""With fewer input rows, a layer with quantized matmul dequantizes like any other."""


class SDNQReader(CodeReader):
    """Finds integer and float codes of 2 to 8 bits whose scales are plain: not quantized, and not a codebook."""

    def dtype(self, module: Any, x: Tensor) -> torch.dtype:
        return module.sdnq_dequantizer.result_dtype

    def decodable(self, module: Any) -> bool:
        dequantizer = module.sdnq_dequantizer
        if dequantizer.weights_dtype not in DECODABLE:
            return False
        bits, _ = DECODABLE[dequantizer.weights_dtype]
        group = dequantizer.group_size if dequantizer.group_size > 0 else module.in_features
        return (
            (8 % bits == 0 or group % 8 == 0)
            and (not dequantizer.use_hadamard or dequantizer.hadamard_group_size in ROTATIONS)
            and not getattr(dequantizer, "use_codebook", False)
            and getattr(dequantizer, "num_bits_scale", None) is None
            and getattr(dequantizer, "num_bits_zero_point", None) is None
        )

    def read(self, module: Any) -> StoredWeight | None:
        if not _is_row_major(module):
            return None
        dequantizer = module.sdnq_dequantizer
        svd_up, svd_down = module.svd_up, module.svd_down
        if svd_up is not None and dequantizer.use_quantized_matmul:  # it then keeps both transposed
            svd_up, svd_down = svd_up.T, svd_down.T
        _, exponent = DECODABLE[dequantizer.weights_dtype]
        codes = module.weight.view(torch.uint8) if exponent else module.weight
        return StoredWeight(
            FLOATS if exponent else INTEGERS, module.out_features, module.in_features,
            codes, module.scale, module.zero_point, svd_up, svd_down,
            exponent=exponent, rotation=dequantizer.hadamard_group_size if dequantizer.use_hadamard else 0,
        )  # fmt: skip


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
