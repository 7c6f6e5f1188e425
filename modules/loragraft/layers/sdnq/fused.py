"""SDNQ's fused route: the general one, and for quantized matmul, where there is no dense weight, the int8 product's."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from loragraft.deltas import LowRank, Term
from loragraft.kernels import estimates
from loragraft.kernels.route import Fused
from loragraft.layers.sdnq.codes import MATMUL_TOKENS, SDNQReader, multiplies_integers
from loragraft.routes.branch import PASS_COST
from loragraft.routes.intercept import Interceptor
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader


class SDNQFused(Fused):
    """The fused route of SDNQ's linears. With quantized matmul it carries low-rank terms only."""

    def __init__(self) -> None:
        super().__init__(SDNQReader())

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        if not layer.module.sdnq_dequantizer.use_quantized_matmul:
            return super().cost(layer, terms)
        if not self.can_launch(layer, terms) or torch.version.hip or not multiplies_integers(layer.module):
            return None
        if not all(isinstance(term, LowRank) for term in terms):
            return None
        if estimates.expected_tokens(layer.name) < MATMUL_TOKENS:
            return super().cost(layer, terms)
        # A branch's products, without its pass over the output.
        return sum(term.flops for term in terms) / (layer.size[0] * layer.size[1]) + PASS_COST / 3

    def interceptor(self, layer: Layer, loader: StackLoader, stack: Stack) -> Interceptor:
        from loragraft.layers.sdnq.matmul import SDNQFusedLinear  # it imports Triton

        return SDNQFusedLinear(layer, loader, stack, self.reader)
