"""The forward of a linear on the fused route. Importing this imports Triton."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Kronecker, Relative
from loragraft.kernels import launch
from loragraft.kernels.codes import DTYPES, CodeReader, StoredWeight
from loragraft.kernels.estimates import VECTOR_TOKENS, cheaper_beside
from loragraft.kernels.packing import PackedStack, gain_sides
from loragraft.routes.branch import LinearBranch
from loragraft.routes.intercept import Stage
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader


class FusedLinear(LinearBranch):
    """What `Fused` runs in place of a layer's forward: a kernel makes the adapted weight, and torch multiplies.

    A host may move, cast or reconfigure the layer after the request. If the kernels no longer fit, it branches.
    """

    stage = Stage.REPLACE

    def __init__(self, layer: Layer, loader: StackLoader, stack: Stack, reader: CodeReader) -> None:
        super().__init__(layer, loader, stack)
        self.size, self.device, self.reader = layer.size, loader.device, reader
        self.has_column_gains = "right" in gain_sides(stack.others)

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        dtype, y = self.reader.dtype(module, x), None
        if x.device.type == self.device.type and dtype in DTYPES:
            stack = self.loader.on(x.device, dtype)
            if isinstance(stack, PackedStack) and torch.is_grad_enabled():
                with torch.no_grad():  # a graph would keep every dense weight alive
                    y = self.run_kernels(module, x, stack, dtype)
            elif isinstance(stack, PackedStack):  # as when sampling, where entering `no_grad` would only cost time
                y = self.run_kernels(module, x, stack, dtype)
        if y is None:
            return super().__call__(call, module, x, *args, **kwargs)
        bias = stack.bias()
        return y if bias is None else y.add_(bias)

    def run_kernels(self, module: Any, x: Tensor, stack: PackedStack, dtype: torch.dtype) -> Tensor | None:
        """The layer's output with the terms added, or None if the kernels can't make it."""
        if not self.reader.decodable(module):
            return None
        return self.reader.lend(module, x, partial(self.multiply, module, x, stack, dtype))

    def multiply(
        self, module: Any, x: Tensor, stack: PackedStack, dtype: torch.dtype, stored: StoredWeight, bias: Tensor | None
    ) -> Tensor:
        tokens = x.numel() // x.shape[-1]
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        if 0 < tokens <= VECTOR_TOKENS and x.dtype == dtype and not self.has_column_gains:
            return _vector_product(x.reshape(tokens, -1), stored, bias, stack).view(*x.shape[:-1], stored.rows)
        if stack.up is not None and cheaper_beside(stack.up.shape[1], self.size, tokens):
            y = functional.linear(x, _adapted_weight(stored, stack, dtype, low_rank=False), bias)
            return self.add_terms(module, x, y, replace(stack, terms=()))
        return functional.linear(x, _adapted_weight(stored, stack, dtype, low_rank=True), bias)


def summed_gains(stack: PackedStack, side: str) -> Tensor | None:
    """The stack's gains on the weight's "left" or "right", times their strengths, in float32. None without any."""
    total = None
    for index, term in enumerate(stack.terms):
        if isinstance(term, Relative) and side in gain_sides([term]):
            gains = term.tensors[0] * stack.weights[index : index + 1]
            total = gains if total is None else total + gains
    return total


def add_beside(x: Tensor, y: Tensor, stack: PackedStack) -> Tensor:
    """Add the products of the stack's Kronecker and Hadamard terms to y. Both x and y have a row for each token."""
    for index, term in enumerate(stack.terms):
        if isinstance(term, Kronecker):
            run = launch.mix_operator if torch.compiler.is_compiling() else launch.mixed_chunks
            mixed = run(x.unflatten(1, (term.w1.shape[1], -1)), term.w1, stack.weights[index]).flatten(0, 1)
            if isinstance(term.w2, Tensor):
                y.view(len(mixed), -1).addmm_(mixed, term.w2.T)
            else:
                y.view(len(mixed), -1).addmm_(functional.linear(mixed, term.w2.down).to(y.dtype), term.w2.up.T)
        elif not isinstance(term, Relative):
            y.addcmul_(term.product(x), stack.weights[index])
    return y


def _vector_product(x: Tensor, stored: StoredWeight, bias: Tensor | None, stack: PackedStack) -> Tensor:
    hidden = None if stack.down is None else functional.linear(x, stack.down)
    addend = None
    for index, term in enumerate(stack.terms):
        if not isinstance(term, Relative):
            product = term.product(x) * stack.weights[index : index + 1]
            addend = product if addend is None else addend + product
    run = launch.vector_operator if torch.compiler.is_compiling() else launch.vector_product
    return run(x, *stored, summed_gains(stack, "left"), bias, hidden, stack.up, stack.ranks, addend)


def _adapted_weight(stored: StoredWeight, stack: PackedStack, dtype: torch.dtype, low_rank: bool) -> Tensor:
    """The dense weight with the stack's terms, and with its joined low-rank product if `low_rank`."""
    run = launch.weight_operator if torch.compiler.is_compiling() else launch.adapted_weight
    return run(
        *stored,
        stack.up if low_rank else None, stack.down, stack.ranks,
        stack.factors, stack.table, stack.weights if stack.terms else None,
        stack.counts, stack.hadamard_rank, stack.kronecker_run, dtype,
    )  # fmt: skip
