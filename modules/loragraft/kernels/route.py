"""The fused route: a quantized layer decodes its weight on every call, so one kernel decodes it and adds the terms."""

from __future__ import annotations

from collections.abc import Sequence

from loragraft.deltas import LowRank, Term
from loragraft.kernels import devices, estimates
from loragraft.kernels.codes import DTYPES, CodeReader
from loragraft.kernels.packing import kind_of, pack
from loragraft.routes.base import Mount, Route
from loragraft.routes.intercept import Interceptor, InterceptorMount, has_foreign_forward
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack, StackLoader, padded_rank


class Fused(Route):
    """The route of any quantized linear whose codes `reader` can describe. A layer lists it among its `routes`."""

    name = "fused"

    def __init__(self, reader: CodeReader) -> None:
        self.reader = reader

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        if not (terms and self.can_launch(layer, terms) and self.reader.decodable(layer.module)):
            return None
        others = [term for term in terms if not isinstance(term, LowRank)]
        if any(kind_of(term) is None for term in others):
            return None
        rank, tokens = _joined_rank(terms), estimates.expected_tokens(layer.name)
        work: float = estimates.weight_work(others, rank)
        if tokens <= estimates.VECTOR_TOKENS:
            work = 0  # thin products, beside a kernel that saves more than they take
        elif estimates.cheaper_beside(rank, layer.size, tokens):
            work = estimates.weight_work(others, 0) + estimates.beside_work(rank, layer.size, tokens)
        return work / (tokens + estimates.WEIGHT_PASS)

    def speeds_up(self, layer: Layer) -> bool:
        return self.can_launch(layer, ()) and self.reader.decodable(layer.module)

    def can_launch(self, layer: Layer, terms: Sequence[Term]) -> bool:
        """Whether any kernel could stand in for this layer's forward, whatever the format of its codes."""
        if layer.op != "linear" or layer.dtype not in DTYPES:
            return False
        if not devices.runs_kernels(layer.device, layer.dtype) or has_foreign_forward(layer.module):
            return False
        return all(term.shape == layer.size for term in terms)

    def build(self, layer: Layer, stack: Stack) -> Mount:
        loader = StackLoader(stack, layer.device, layer.dtype, pack)
        return InterceptorMount(layer.module, self.interceptor(layer, loader, stack))

    def interceptor(self, layer: Layer, loader: StackLoader, stack: Stack) -> Interceptor:
        from loragraft.kernels.forward import FusedLinear  # it imports Triton

        return FusedLinear(layer, loader, stack, self.reader)


def _joined_rank(terms: Sequence[Term]) -> int:
    return padded_rank(sum(term.rank for term in terms if isinstance(term, LowRank)))
