"""The fused forward of an SDNQ linear, with its quantized matmul. Importing this imports Triton."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.kernels import launch
from loragraft.kernels.codes import CodeReader
from loragraft.kernels.forward import FusedLinear
from loragraft.kernels.packing import PackedStack
from loragraft.layers.sdnq.codes import MATMUL_TOKENS, code_tensors
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader


class SDNQFusedLinear(FusedLinear):
    """`SDNQFused`'s forward. Where SDNQ would multiply in int8, the low-rank terms join that product's epilogue.

    It chooses on each call, as SDNQ does: by the number of tokens, and by an option that a host may switch.
    """

    def __init__(self, layer: Layer, loader: StackLoader, stack: Stack, reader: CodeReader) -> None:
        super().__init__(layer, loader, stack, reader)
        self.matmul_dtype = layer.module.sdnq_dequantizer.quantized_matmul_dtype
        # SDNQ's own code prepares the int8 operands, from whichever copy of SDNQ made the layer.
        source = sys.modules[layer.module.forward_func.__module__]
        self.operands = getattr(source, f"get_{self.matmul_dtype}_matmul_inputs", None)
        self.hadamard: Any = getattr(source, "get_hadamard", None)

    def run_kernels(self, module: Any, x: Tensor, stack: PackedStack) -> Tensor | None:
        dequantizer, tokens = module.sdnq_dequantizer, x.numel() // x.shape[-1]
        if not dequantizer.use_quantized_matmul or tokens < MATMUL_TOKENS:
            return super().run_kernels(module, x, stack)
        ready = self.operands is not None and dequantizer.quantized_matmul_dtype == self.matmul_dtype
        return self.run_product(module, x, stack) if ready and not stack.terms else None

    def run_product(self, module: Any, x: Tensor, stack: PackedStack) -> Tensor:
        assert self.operands is not None and stack.up is not None and stack.down is not None
        dequantizer = module.sdnq_dequantizer
        codes, scales, zeros, packed_shape = module.weight, module.scale, module.zero_point, None
        if dequantizer.re_quantize_for_matmul:
            codes, scales, *rest = dequantizer.re_quantize_matmul(**code_tensors(module))
            zeros = rest[0] if rest else None
        elif dequantizer.is_packed:
            packed_shape = dequantizer.quantized_weight_shape
        hadamard = None
        if dequantizer.use_hadamard:
            hadamard = self.hadamard(dequantizer.hadamard_group_size, dtype=x.dtype, device=x.device)
        # First, while the layer before has left x in the cache.
        hidden = functional.linear(x.flatten(0, -2).to(stack.down.dtype), stack.down)
        x_codes, codes, x_scales, scales, bias, dtype, shape = self.operands(
            x, codes, scales, bias=module.bias, svd_up=module.svd_up, svd_down=module.svd_down, zero_point=zeros,
            hadamard=hadamard, quantized_weight_shape=packed_shape, weights_dtype=dequantizer.weights_dtype,
        )  # fmt: skip
        run = launch.product_operator if torch.compiler.is_compiling() else launch.adapted_product
        hidden = hidden.to(stack.up.dtype)  # autocast may have chosen another
        return run(x_codes, x_scales, codes, scales, bias, hidden, stack.up, stack.ranks).view(shape).to(dtype)
