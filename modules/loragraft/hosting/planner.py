"""Which terms stay exact, and which route carries a layer. It looks at shapes only, never at a clock."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from loragraft.deltas import Dense, Index, LowRank, Relative, Term
from loragraft.routes.base import Route
from loragraft.routes.layer import Layer
from loragraft.settings import Settings

AFFORDABLE = 0.25
"""The share of a layer's time that an exact term may add."""


class Planner:
    """Tells preparation, compression and the request's plan what one layer can carry, and by which route.

    rows: the layer's output rows that the terms in question change, if it fuses several weights.
    """

    def __init__(self, layer: Layer, settings: Settings, rows: Index = None) -> None:
        self.layer, self.mode, self.rows = layer, settings.mode, rows
        self.routes = layer.routes
        asked = [route for route in self.routes if route.name == settings.route]
        usable = asked and self._cheapest(asked, [meta_factors(layer.size, 1)])
        self.preferred = asked if usable else [route for route in self.routes if not route.in_reserve]

    def route(self, terms: Sequence[Term]) -> Route | None:
        """The route for the layer's whole stack, whose terms are already in the layer's layout."""
        found = self._cheapest(self.preferred, terms) or self._cheapest(self.routes, terms)
        return None if found is None else found[1]

    def carries(self, term: Term) -> bool:
        placed = [self._placed(term)]  # the routes that are quickest to ask come last
        return any(route.cost(self.layer, placed) is not None for route in reversed(self.routes))

    def prefers(self, term: Term) -> bool:
        """Whether the route that a compressed adapter would take also carries this term."""
        return self._cheapest(self.preferred, [self._placed(term)]) is not None

    def keeps(self, term: Term, rank: int) -> bool:
        """Whether the term is hosted as it is, rather than compressed to `rank`."""
        if self.mode == "exact" or (isinstance(term, Relative) and term.is_gain):
            return self.carries(term)
        if isinstance(term, LowRank):
            return (self.mode == "auto" or term.rank <= rank) and self.carries(term)
        compressed = meta_factors(term.shape, min(rank, *term.shape))
        if self.mode == "svd" or (isinstance(term, Dense) and term.flops > compressed.flops):
            return False
        if (exact := self._cheapest(self.preferred, [self._placed(term)])) is None:
            return False
        # Compression that saves no time is no use.
        saved = self._cheapest(self.preferred, [meta_factors(self.layer.size, compressed.rank)])
        return exact[0] <= AFFORDABLE or (saved is not None and exact[0] <= saved[0])

    def max_rank(self) -> int | None:
        return max(filter(None, (route.max_rank(self.layer) for route in self.routes)), default=None)

    def _placed(self, term: Term) -> Term:
        return term.place(self.layer.size, self.rows)

    def _cheapest(self, routes: Iterable[Route], terms: Sequence[Term]) -> tuple[float, Route] | None:
        costs = [(cost, route) for route in routes if (cost := route.cost(self.layer, terms)) is not None]
        return min(costs, key=lambda pair: pair[0], default=None)


def meta_factors(shape: tuple[int, int], rank: int) -> LowRank:
    """Factors without values, to ask a route what they would cost."""
    return LowRank(torch.empty(shape[0], rank, device="meta"), torch.empty(rank, shape[1], device="meta"))
