"""SDNQ's fused route: the general one, and for quantized matmul, where there is no dense weight, the int8 product's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from loragraft.deltas import LowRank, Term
from loragraft.kernels import devices, estimates
from loragraft.kernels.packing import gain_sides, kind_of
from loragraft.kernels.route import Fused
from loragraft.layers.sdnq.codes import MATMUL_TOKENS, SDNQReader, multiplies_integers
from loragraft.routes.branch import PASS_COST
from loragraft.routes.intercept import Interceptor
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader

BESIDE_SHARE = 0.6
"""The share of a 16-bit product that terms may take beside an int8 one, before one 16-bit product of the adapted weight
is faster than both. On a consumer card the int8 product takes a quarter, and its passes over the activations more."""
BESIDE_SHARE_AT_FULL_RATE = 0.0
"""Where int8 is only twice as fast, quantizing the input already uses up what it saves."""


class SDNQFused(Fused):
    """The fused route of SDNQ's linears, with or without quantized matmul."""

    def __init__(self) -> None:
        super().__init__(SDNQReader())

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        if not layer.module.sdnq_dequantizer.use_quantized_matmul:
            return super().cost(layer, terms)
        if not terms or not self._can_multiply(layer, terms):
            return None
        if estimates.expected_tokens(layer.name) < MATMUL_TOKENS or not self._keeps_int8(layer, terms):
            return super().cost(layer, terms)
        if any(kind_of(term) is None for term in terms if not isinstance(term, LowRank)):
            return None
        # A branch's products, without its passes over the output.
        return sum(term.flops for term in terms) / math.prod(layer.size) + PASS_COST / 3

    def speeds_up(self, layer: Layer) -> bool:
        in_int8 = layer.module.sdnq_dequantizer.use_quantized_matmul
        return self._can_multiply(layer, ()) if in_int8 else super().speeds_up(layer)

    def interceptor(self, layer: Layer, loader: StackLoader, stack: Stack) -> Interceptor:
        from loragraft.layers.sdnq.matmul import SDNQFusedLinear  # it imports Triton

        return SDNQFusedLinear(layer, loader, stack, self.reader, self._keeps_int8(layer, stack.others))

    def _can_multiply(self, layer: Layer, terms: Sequence[Term]) -> bool:
        return self.can_launch(layer, terms) and not torch.version.hip and multiplies_integers(layer.module)

    def _keeps_int8(self, layer: Layer, terms: Sequence[Term]) -> bool:
        """Whether, under quantized matmul, the terms run in and beside the int8 product, and not in a dense weight."""
        if len(gain_sides(terms)) == 2:  # they add up, so they can't scale the input and the output in turn
            return False
        beside = [term for term in terms if not isinstance(term, LowRank) and not gain_sides([term])]
        limit = BESIDE_SHARE_AT_FULL_RATE if devices.has_full_rate_floats(layer.device) else BESIDE_SHARE
        is_cheap = sum(term.flops for term in beside) <= limit * math.prod(layer.size)
        return is_cheap or not self.reader.decodable(layer.module)
