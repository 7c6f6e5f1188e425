"""The forward of a linear on the fused route. Importing this imports Triton."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Hadamard
from loragraft.kernels import launch
from loragraft.kernels.codes import DTYPES, CodeReader, StoredWeight
from loragraft.kernels.estimates import cheaper_beside, hadamards_beside
from loragraft.kernels.packing import PackedStack, TermKind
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

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        dtype, y = self.reader.dtype(module), None
        if x.device.type == self.device.type and dtype in DTYPES:
            stack = self.loader.on(x.device, dtype)
            with torch.no_grad():  # a graph would keep every dense weight alive
                y = self.run_kernels(module, x, stack) if isinstance(stack, PackedStack) else None
        if y is None:
            return super().__call__(call, module, x, *args, **kwargs)
        bias = stack.bias()
        return y if bias is None else y.add_(bias)

    def run_kernels(self, module: Any, x: Tensor, stack: PackedStack) -> Tensor | None:
        """The layer's output with the terms added, or None if the kernels can't make it."""
        stored = self.reader.read(module) if self.reader.decodable(module) else None
        if stored is None:
            return None
        dtype, tokens = self.reader.dtype(module), x.numel() // x.shape[-1]
        if stack.up is None and hadamards_beside(stack.terms, tokens):
            no_terms = replace(stack, terms=(), counts=(0,) * len(TermKind))
            y = functional.linear(x, _adapted_weight(stored, no_terms, dtype, low_rank=False), module.bias)
            return _add_hadamards(x, y, stack)
        if stack.up is not None and cheaper_beside(stack.up.shape[1], self.size, tokens):
            y = functional.linear(x, _adapted_weight(stored, stack, dtype, low_rank=False), module.bias)
            return self.add_terms(module, x, y, replace(stack, terms=()))
        return functional.linear(x, _adapted_weight(stored, stack, dtype, low_rank=True), module.bias)


def _add_hadamards(x: Tensor, y: Tensor, stack: PackedStack) -> Tensor:
    """For a few rows, (U₁D₁ ⊙ U₂D₂) x = diag(U₁ · D₁ diag(x) D₂ᵀ · U₂ᵀ) is far less work than the whole product."""
    for index, term in enumerate(stack.terms):
        assert isinstance(term, Hadamard)
        core = functional.linear(term.first.down * x.unsqueeze(-2), term.second.down)
        y.addcmul_((torch.matmul(term.first.up, core) * term.second.up).sum(-1), stack.weights[index])
    return y


def _adapted_weight(stored: StoredWeight, stack: PackedStack, dtype: torch.dtype, low_rank: bool) -> Tensor:
    """The dense weight with the stack's terms, and with its joined low-rank product if `low_rank`."""
    run = launch.weight_operator if torch.compiler.is_compiling() else launch.adapted_weight
    return run(
        *stored,
        stack.up if low_rank else None, stack.down, stack.ranks,
        stack.factors, stack.table, stack.weights if stack.terms else None,
        stack.counts, stack.hadamard_rank, stack.kronecker_run, dtype,
    )  # fmt: skip
