"""The fused forward of an SDNQ linear, with its quantized matmul. Importing this imports Triton."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.kernels import launch
from loragraft.kernels.codes import CodeReader
from loragraft.kernels.forward import FusedLinear, add_beside, summed_gains
from loragraft.kernels.packing import PackedStack
from loragraft.layers.sdnq.codes import MATMUL_TOKENS, code_tensors
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader


class SDNQFusedLinear(FusedLinear):
    """`SDNQFused`'s forward. Where SDNQ would multiply in int8, so does it, if `keeps_int8`.

    Low-rank terms and row gains then join that product's epilogue, and other terms run beside it.
    It chooses on each call, as SDNQ does: by the number of tokens, and by an option that a host may switch.
    """

    def __init__(self, layer: Layer, loader: StackLoader, stack: Stack, reader: CodeReader, keeps_int8: bool) -> None:
        super().__init__(layer, loader, stack, reader)
        self.keeps_int8 = keeps_int8
        self.matmul_dtype = layer.module.sdnq_dequantizer.quantized_matmul_dtype
        # SDNQ's own code prepares the int8 operands, from whichever copy of SDNQ made the layer.
        source = sys.modules[layer.module.forward_func.__module__]
        self.operands = getattr(source, f"get_{self.matmul_dtype}_matmul_inputs", None)
        self.hadamard: Any = getattr(source, "get_hadamard", None)

    def run_kernels(self, module: Any, x: Tensor, stack: PackedStack, dtype: torch.dtype) -> Tensor | None:
        dequantizer, tokens = module.sdnq_dequantizer, x.numel() // x.shape[-1]
        if not (dequantizer.use_quantized_matmul and self.keeps_int8) or tokens < MATMUL_TOKENS:
            return super().run_kernels(module, x, stack, dtype)
        if self.operands is None or dequantizer.quantized_matmul_dtype != self.matmul_dtype:
            return None
        y = self.run_product(module, x.flatten(0, -2), stack, dtype)
        return y.view(*x.shape[:-1], y.shape[1]).to(x.dtype)

    def run_product(self, module: Any, x: Tensor, stack: PackedStack, dtype: torch.dtype) -> Tensor:
        column_gains = summed_gains(stack, "right")
        # SDNQ would write its factors' product out, and read it back. They can share the adapters' pass over x
        # instead, unless they are to see it rotated or scaled.
        joins_svd = module.svd_up is not None and column_gains is None and not module.sdnq_dequantizer.use_hadamard
        downs = ([] if stack.down is None else [stack.down]) + ([module.svd_down.T.to(dtype)] if joins_svd else [])
        hidden = None
        if downs:  # first, while the layer before has left x in the cache
            down = torch.cat(downs) if len(downs) > 1 else downs[0]
            hidden = functional.linear(x.to(dtype), down).to(dtype)  # autocast may have chosen another
        scaled = x if column_gains is None else torch.addcmul(x, x, column_gains.to(x.dtype))
        run = launch.product_operator if torch.compiler.is_compiling() else launch.adapted_product
        y = run(
            *self.int8_operands(module, scaled, with_svd=not joins_svd),
            hidden, module.svd_up.T.to(dtype) if joins_svd else None,
            summed_gains(stack, "left"), module.bias, stack.up, stack.ranks, dtype,
        )  # fmt: skip
        return add_beside(x.to(dtype), y, stack)

    def int8_operands(self, module: Any, x: Tensor, with_svd: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, Any]:
        """The input's codes and scales, the weight's, and what zero points and any SVD factors add to their product."""
        assert self.operands is not None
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
        svd_up, svd_down = (module.svd_up, module.svd_down) if with_svd else (None, None)
        x_codes, codes, x_scales, scales, offsets, *_ = self.operands(
            x, codes, scales, bias=None, svd_up=svd_up, svd_down=svd_down, zero_point=zeros,
            hadamard=hadamard, quantized_weight_shape=packed_shape, weights_dtype=dequantizer.weights_dtype,
        )  # fmt: skip
        return x_codes, x_scales, codes, scales, offsets
