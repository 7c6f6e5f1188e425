"""The fused route: SDNQ decodes its weight on every call anyway, so one kernel decodes it and adds the terms.

With quantized matmul there is no dense weight. There the low-rank terms join the int8 product's epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from loragraft.deltas import Hadamard, LowRank, Term
from loragraft.kernels import devices, estimates
from loragraft.kernels.packing import kind_of, pack
from loragraft.layers.sdnq import layouts
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import PASS_COST
from loragraft.routes.intercept import InterceptorMount, has_foreign_forward
from loragraft.routes.stack import Stack, StackLoader, padded_rank

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer


class Fused(Route):
    name = "fused"

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        if not (terms and _runs_on(layer) and all(term.shape == layer.size for term in terms)):
            return None
        others = [term for term in terms if not isinstance(term, LowRank)]
        rank, tokens = _rank(terms), estimates.expected_tokens(layer.name)
        if layer.module.sdnq_dequantizer.use_quantized_matmul:
            if others or torch.version.hip or not layouts.multiplies_integers(layer.module):
                return None
            if tokens >= layouts.MATMUL_TOKENS:  # a branch's products, without its pass over the output
                return sum(term.flops for term in terms) / (layer.size[0] * layer.size[1]) + PASS_COST / 3
        if not layouts.decodable(layer.module) or any(kind_of(term) is None for term in others):
            return None
        work: float = estimates.weight_work(others, rank)
        if estimates.hadamards_beside(terms, tokens):
            ranks = sum(term.first.rank + term.second.rank for term in terms if isinstance(term, Hadamard))
            work = estimates.beside_work(ranks, layer.size, tokens)
        elif estimates.cheaper_beside(rank, layer.size, tokens):
            work = estimates.weight_work(others, 0) + estimates.beside_work(rank, layer.size, tokens)
        return work / (tokens + estimates.WEIGHT_PASS)

    def label(self, layer: Layer, terms: Sequence[Term]) -> str:
        """Where costly terms meet few tokens, the kernel only decodes, and the factors run beside it."""
        tokens, low_rank = estimates.expected_tokens(layer.name), all(isinstance(term, LowRank) for term in terms)
        beside = low_rank and estimates.cheaper_beside(_rank(terms), layer.size, tokens)
        return "branch" if beside or estimates.hadamards_beside(terms, tokens) else self.name

    def build(self, layer: Layer, stack: Stack) -> Mount:
        from loragraft.layers.sdnq.forward import FusedLinear

        return InterceptorMount(
            layer.module, FusedLinear(layer, StackLoader(stack, layer.device, layer.dtype, pack), stack)
        )


def _rank(terms: Sequence[Term]) -> int:
    return padded_rank(sum(term.rank for term in terms if isinstance(term, LowRank)))


def _runs_on(layer: Layer) -> bool:
    if layer.op != "linear" or layer.dtype not in layouts.DTYPES:
        return False
    return devices.runs_kernels(layer.device, layer.dtype) and not has_foreign_forward(layer.module)
