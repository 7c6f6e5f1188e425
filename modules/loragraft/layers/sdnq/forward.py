"""The forward of an SDNQ linear on the fused route. Importing this imports Triton."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Hadamard
from loragraft.kernels import launch
from loragraft.kernels.estimates import cheaper_beside, hadamards_beside
from loragraft.kernels.packing import Kind, PackedStack
from loragraft.layers.sdnq import layouts
from loragraft.layers.sdnq.layer import CODES
from loragraft.routes.branch import LinearBranch
from loragraft.routes.intercept import Stage
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader


class FusedLinear(LinearBranch):
    """A host may move, cast or reconfigure the layer after the request. If the kernels no longer fit, it branches."""

    stage = Stage.REPLACE

    def __init__(self, layer: Layer, loader: StackLoader, stack: Stack) -> None:
        super().__init__(layer, loader, stack)
        self.size, self.device = layer.size, loader.device
        self.matmul_dtype = layer.module.sdnq_dequantizer.quantized_matmul_dtype
        # SDNQ's own code prepares the int8 operands, from whichever copy of SDNQ made the layer.
        source = sys.modules[layer.module.forward_func.__module__]
        self.operands = getattr(source, f"get_{self.matmul_dtype}_matmul_inputs", None)
        self.hadamard: Any = getattr(source, "get_hadamard", None)

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        dequantizer = module.sdnq_dequantizer
        y = None
        if x.device.type == self.device.type and dequantizer.result_dtype in layouts.DTYPES:
            stack = self.loader.on(x.device, dequantizer.result_dtype)
            with torch.no_grad():  # as in SDNQ; a graph would keep every dense weight alive
                y = self.fused(module, x, stack) if isinstance(stack, PackedStack) else None
        if y is None:
            return super().__call__(call, module, x, *args, **kwargs)
        bias = stack.bias()
        return y if bias is None else y.add_(bias)

    def fused(self, module: Any, x: Tensor, stack: PackedStack) -> Tensor | None:
        dequantizer, tokens = module.sdnq_dequantizer, x.numel() // x.shape[-1]
        if dequantizer.use_quantized_matmul and tokens >= layouts.MATMUL_TOKENS:
            ready = self.operands is not None and dequantizer.quantized_matmul_dtype == self.matmul_dtype
            return self.in_product(module, x, stack) if ready and not stack.terms else None
        if not (layouts.decodable(module) and layouts.is_row_major(module)):
            return None
        if stack.up is None and hadamards_beside(stack.terms, tokens):
            return run_hadamards(module, x, stack)
        if stack.up is None or not cheaper_beside(stack.up.shape[1], self.size, tokens):
            return functional.linear(x, adapted_weight(module, stack, low_rank=True), module.bias)
        y = functional.linear(x, adapted_weight(module, stack, low_rank=False), module.bias)
        return self.add_terms(module, x, y, replace(stack, terms=()))

    def in_product(self, module: Any, x: Tensor, stack: PackedStack) -> Tensor:
        assert self.operands is not None and stack.up is not None and stack.down is not None
        dequantizer = module.sdnq_dequantizer
        codes, scales, zeros, packed_shape = module.weight, module.scale, module.zero_point, None
        if dequantizer.re_quantize_for_matmul:
            stored = {name: getattr(module, name) for name in CODES if getattr(module, name, None) is not None}
            codes, scales, *rest = dequantizer.re_quantize_matmul(**stored)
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


def run_hadamards(module: Any, x: Tensor, stack: PackedStack) -> Tensor:
    """For a few rows, (U₁D₁ ⊙ U₂D₂) x = diag(U₁ · D₁ diag(x) D₂ᵀ · U₂ᵀ) is far less work than the whole product."""
    decoded = adapted_weight(module, replace(stack, terms=(), counts=(0,) * len(Kind)), low_rank=False)
    y = functional.linear(x, decoded, module.bias)
    for index, term in enumerate(stack.terms):
        assert isinstance(term, Hadamard)
        core = functional.linear(term.first.down * x.unsqueeze(-2), term.second.down)
        y.addcmul_((torch.matmul(term.first.up, core) * term.second.up).sum(-1), stack.weights[index])
    return y


def adapted_weight(module: Any, stack: PackedStack, low_rank: bool) -> Tensor:
    dequantizer, svd_up, svd_down = module.sdnq_dequantizer, module.svd_up, module.svd_down
    if svd_up is not None and dequantizer.use_quantized_matmul:
        svd_up, svd_down = svd_up.T, svd_down.T
    run = launch.weight_operator if torch.compiler.is_compiling() else launch.adapted_weight
    return run(
        module.weight, module.scale, module.zero_point, svd_up, svd_down,
        stack.up if low_rank else None, stack.down, stack.ranks,
        stack.pool, stack.table, stack.weights if stack.terms else None,
        stack.counts, stack.hadamard_rank, stack.kronecker_run,
        module.out_features, module.in_features, dequantizer.result_dtype,
    )  # fmt: skip
