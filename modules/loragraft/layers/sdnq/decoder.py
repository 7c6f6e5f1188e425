"""The first half of an SDNQ linear's forward, for the in-place route."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.sdnq.codes import code_tensors
from loragraft.routes.in_place import DecodedWeight, WeightDecoder


class SDNQDecoder(WeightDecoder):
    """Gives the weight that the layer's own dequantizer would.

    Where SDNQ can't compile that, it makes two float32 copies of the weight on the way. Here plain codes are scaled
    straight into the result, which saves more than adding a LoRA takes.
    """

    def applies(self, module: Any) -> bool:
        return not module.sdnq_dequantizer.use_quantized_matmul

    def has_factors(self, module: Any) -> bool:
        """With Hadamard they belong to the rotated weight, so they are added in decoding."""
        dequantizer, up = module.sdnq_dequantizer, module.svd_up
        return up is not None and up.dtype == dequantizer.result_dtype and not dequantizer.use_hadamard

    def is_faster(self, module: Any) -> bool:
        return _scales_directly(module.sdnq_dequantizer, module.weight)

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        if self.has_factors(module):
            return DecodedWeight(_dequantized(module, None, None), module.bias, module.svd_up, module.svd_down)
        return DecodedWeight(_dequantized(module, module.svd_up, module.svd_down), module.bias)


def sdnq_compiles(dequantizer: Any) -> bool:
    """Whether SDNQ compiles its own decoding and products, which takes Triton."""
    return _sdnq_module(dequantizer.__module__, "common").check_torch_compile()


def _dequantized(module: Any, up: Tensor | None, down: Tensor | None) -> Tensor:
    dequantizer = module.sdnq_dequantizer
    if not _scales_directly(dequantizer, module.weight):
        return dequantizer(**{"zero_point": None} | code_tensors(module), svd_up=up, svd_down=down)
    weight = _scaled_codes(module, dequantizer.result_dtype if up is None else up.dtype)
    if up is not None and down is not None:
        weight = weight.addmm_(up, down).to(dequantizer.result_dtype)
    if dequantizer.use_hadamard:
        return _sdnq_module(dequantizer.__module__, "quant_utils").rotate_hadamard(
            weight, dequantizer.hadamard_group_size
        )
    return weight


def _scales_directly(dequantizer: Any, codes: Tensor) -> bool:
    """Only on devices whose elementwise operations are known to mix dtypes. sdnq 0.2.3 lacks the last three options."""
    return (
        not torch.compiler.is_compiling()
        and (codes.is_cuda or codes.is_cpu or codes.is_meta)
        and not sdnq_compiles(dequantizer)
        and dequantizer.num_bits <= 8
        and not getattr(dequantizer, "use_codebook", False)
        and getattr(dequantizer, "num_bits_scale", None) is None
        and getattr(dequantizer, "num_bits_zero_point", None) is None
    )


def _scaled_codes(module: Any, dtype: torch.dtype) -> Tensor:
    """(out, in), computed in the scales' dtype and rounded once to `dtype`."""
    dequantizer, codes, scale = module.sdnq_dequantizer, module.weight, module.scale
    if dequantizer.weights_dtype == "uint4" and dequantizer.quantized_weight_shape[-1] % 2 == 0:
        return _scaled_nibbles(module, dtype)
    if dequantizer.is_packed:
        library = _sdnq_module(dequantizer.__module__, "dequantizer")
        unpack = library.unpack_int if dequantizer.is_integer else library.unpack_float
        codes = unpack(codes, dequantizer.weights_dtype, dequantizer.quantized_weight_shape)
    if not dequantizer.is_integer:
        codes = codes.to(scale.dtype)  # torch promotes no fp8
    weight = torch.empty(codes.shape, dtype=dtype, device=codes.device)
    if dequantizer.is_unsigned:
        torch.addcmul(module.zero_point, codes, scale, out=weight)
    else:
        torch.mul(codes, scale, out=weight)
    return weight.view(module.out_features, module.in_features)


def _scaled_nibbles(module: Any, dtype: torch.dtype) -> Tensor:
    """Each half of a byte is scaled into its own columns, which spares SDNQ's pass that interleaves them."""
    pairs = module.weight.view(*module.sdnq_dequantizer.quantized_weight_shape[:-1], -1)
    weight = pairs.new_empty((*pairs.shape, 2), dtype=dtype)
    even, odd = weight.unbind(-1)
    torch.addcmul(module.zero_point, pairs & 15, module.scale, out=even)
    torch.addcmul(module.zero_point, pairs >> 4, module.scale, out=odd)
    return weight.view(module.out_features, module.in_features)


@cache
def _sdnq_module(sibling: str, name: str) -> Any:
    """From the copy of SDNQ that made the layer: SD.Next has its own."""
    return importlib.import_module(f"..{name}", sibling)
