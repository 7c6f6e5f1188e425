"""SDNQ's fold: low-rank factors join the layer's own `svd_up` and `svd_down`.

They join for each call, on a stand-in for the layer that SDNQ's own forward then reads. Stored in the layer they
would be baked into saved models, and break sequential and streamed offload.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from loragraft.deltas import LowRank, Term
from loragraft.layers.sdnq.decoder import sdnq_compiles
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import PASS_COST, Branch, writable
from loragraft.routes.intercept import Interceptor, InterceptorMount, Stage, has_foreign_forward
from loragraft.routes.layer import Layer
from loragraft.routes.stack import DeviceStack, Stack, StackLoader


class SDNQFold(Route):
    """The fold route of SDNQ's linears and convolutions, for low-rank terms."""

    name = "fold"
    in_reserve = True  # on large layers the branch takes less GPU time, with quantized matmul too

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        # In matmul mode SDNQ raises on a convolution with factors, if it is grouped or its input is small.
        if layer.op != "linear" and layer.module.sdnq_dequantizer.use_quantized_matmul:
            return None
        if not all(isinstance(term, LowRank) and term.shape == layer.size for term in terms):
            return None
        return 2 * PASS_COST + sum(term.flops for term in terms) / math.prod(layer.size)

    def build(self, layer: Layer, stack: Stack) -> Mount:
        dequantizer = layer.module.sdnq_dequantizer
        prepare = partial(_rotated, dequantizer.hadamard_group_size) if dequantizer.use_hadamard else None
        loader = StackLoader(stack, layer.device, layer.dtype, prepare)
        return InterceptorMount(layer.module, _FoldedForward(loader, points=len(layer.shape) - 2))


class SDNQChannelFold(SDNQFold):
    """The fold where it beats a branch: under quantized matmul, a layer's own factors already run as one.

    It states a branch's cost, and a layer lists it just before `Branch`. So it replaces a branch, never a kernel.
    """

    in_reserve = False

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        module, dequantizer = layer.module, layer.module.sdnq_dequantizer
        if not terms or module.svd_up is None or not dequantizer.use_quantized_matmul:
            return None
        if sdnq_compiles(dequantizer) or has_foreign_forward(module):  # it would compile anew for each rank
            return None
        return None if super().cost(layer, terms) is None else Branch().cost(layer, terms)


def rotate(rows: Tensor, size: int) -> Tensor:
    """rows · H for SDNQ's block-diagonal Hadamard matrix, which is symmetric and its own inverse."""
    # For a power of 4 the block is not Sylvester's, but the Kronecker power of a regular 4×4 one.
    seed = 1 - 2 * torch.eye(4).flip(0) if size.bit_length() % 2 else torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    block = torch.ones(1, 1)
    while len(block) < size:
        block = torch.kron(block, seed)
    block = block.to(rows.device) / math.sqrt(size)
    return (rows.float().unflatten(-1, (-1, size)) @ block).flatten(-2).to(rows.dtype)


def _rotated(size: int, stack: DeviceStack) -> DeviceStack:
    return stack if stack.down is None else replace(stack, down=rotate(stack.down, size))


class _WidenedLayer:
    """What SDNQ's forward reads in place of the layer: the same, but for wider `svd_up` and `svd_down`."""

    def __init__(self, layer: Any, svd_up: Tensor, svd_down: Tensor) -> None:
        self.layer, self.svd_up, self.svd_down = layer, svd_up, svd_down

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


class _FoldedForward(Interceptor):
    """Runs SDNQ's own forward with the stack's factors joined to the layer's. `points` counts a kernel's axes."""

    stage = Stage.REPLACE

    def __init__(self, loader: StackLoader, points: int) -> None:
        self.loader, self.points = loader, points

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        stack = self.loader.on(x.device, module.sdnq_dequantizer.result_dtype)
        if stack.up is None or stack.down is None:
            y = call(x, *args, **kwargs)
        else:
            up, down, dim = (stack.up * stack.ranks).to(stack.up.dtype), stack.down, 1
            if module.sdnq_dequantizer.use_quantized_matmul:  # it then keeps both factors transposed
                up, down, dim = up.T, down.T, 0
            if module.svd_up is not None:
                up, down = torch.cat([module.svd_up, up], dim), torch.cat([module.svd_down, down], 1 - dim)
            y = module.forward_func(_WidenedLayer(module, up, down), x, *args, **kwargs)
        bias = stack.bias()
        return y if bias is None else writable(y).add_(bias.view(-1, *(1,) * self.points))
