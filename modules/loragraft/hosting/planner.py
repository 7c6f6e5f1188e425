"""Which terms stay exact, and which route carries a layer. It looks at shapes only, never at a clock."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from loragraft.deltas import Delta, Dense, Index, LowRank, Relative, Site, Term
from loragraft.routes.base import Route
from loragraft.routes.layer import Layer
from loragraft.settings import Settings

DENSE_BYTES = 512 << 20
"""A file's dense diffs are held as they are if they come to no more than this in 16 bits."""
DENSE_RANKS = 4
"""A larger file's diffs get at most this many times `Settings.rank`."""
CARD_SHARE = 1 / 3
"""Ranks are raised only as far as one file's factors fit this share of the card's memory."""


@dataclass(frozen=True)
class Fidelity:
    """What the planner asks of a compression under `mode="auto"`, and what `compress` does if it keeps less.

    Then the terms stay exact if `can_stay_exact`. If not, they get the rank that `keep` needs, up to `max_rank`.
    """

    keep: float
    can_stay_exact: bool
    max_rank: int


class FileBudget:
    """The memory that one file may take, which the planner needs for a dense diff and before it raises a rank.

    outline: gives the file's terms without values. Most files raise neither question, and then it is never called.
    max_rank: the caller's limit for this file, if any.
    """

    def __init__(self, outline: Callable[[], Iterable[tuple[Site, Delta]]], max_rank: int | None) -> None:
        self._outline, self._max_rank = outline, max_rank

    @cached_property
    def holds_dense(self) -> bool:
        return sum(term.nbytes(torch.float16) for term in self._full_terms if isinstance(term, Dense)) <= DENSE_BYTES

    def limited(self, rank: int, device: torch.device) -> int:
        """`rank`, or less if the file can't have that much on all the layers that may be compressed."""
        rank = min(rank, self._max_rank or rank)
        memory = card_memory(device)
        if memory is None or not self._bytes_per_rank:
            return rank
        return min(rank, int(CARD_SHARE * memory / self._bytes_per_rank) // 64 * 64)

    @cached_property
    def _bytes_per_rank(self) -> int:
        return 2 * sum(sum(term.shape) for term in self._full_terms)

    @cached_property
    def _full_terms(self) -> list[Term]:
        return [term for _, delta in self._outline() for term in delta.terms if is_full(term)]


class Planner:
    """Tells preparation, compression and the request's plan what one layer can carry, and by which route.

    rows: the layer's output rows that the terms in question change, if it fuses several weights.
    """

    def __init__(self, layer: Layer, settings: Settings, rows: Index = None) -> None:
        self.layer, self.mode, self.keep, self.rows = layer, settings.mode, settings.keep, rows
        self.routes = layer.routes
        asked = [route for route in self.routes if route.name == settings.route]
        usable = asked and self._cheapest(asked, [meta_factors(layer.size, 1)])
        self.preferred = asked if usable else [route for route in self.routes if not route.in_reserve]
        # Whoever asks for an SVD or a fold has chosen speed or memory, and gets `rank` whatever that keeps.
        self.follows_keep = self.mode == "auto" and not (usable and settings.route == "fold")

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

    def keeps(self, term: Term, rank: int, budget: FileBudget) -> bool:
        """Whether the term is hosted as it is. If not, it goes to the solver, to be compressed to `rank`."""
        if isinstance(term, LowRank):
            return (self.mode != "svd" or term.rank <= rank) and self.carries(term)
        if self.mode == "exact" or not is_full(term):
            return self.carries(term)
        return self.mode == "auto" and self.prefers(term) and _can_hold(term, rank, budget)

    def fidelity(self, terms: Sequence[Term], rank: int, budget: FileBudget) -> Fidelity | None:
        """What a compression of these terms to `rank` must achieve; None if any result will do."""
        if not self.follows_keep or not self.keep:
            return None
        fold_limit = self.max_rank()
        carried = all(self.carries(term) for term in terms)
        if carried and all(_can_hold(term, rank, budget) for term in terms):
            return Fidelity(self.keep, True, rank)
        limit = fold_limit or DENSE_RANKS * rank
        if carried:  # only the size of a dense diff stands in the way
            limit = min(limit, DENSE_RANKS * rank)
        limit = budget.limited(limit, self.layer.device)
        return Fidelity(self.keep, carried and all(_can_hold(term, limit, budget) for term in terms), limit)

    def accelerator(self) -> Route | None:
        """The route that runs the layer faster than its own forward does, even with no adapter."""
        return next((route for route in self.routes if route.speeds_up(self.layer)), None)

    def max_rank(self) -> int | None:
        return max(filter(None, (route.max_rank(self.layer) for route in self.routes)), default=None)

    def _placed(self, term: Term) -> Term:
        return term.place(self.layer.size, self.rows)

    def _cheapest(self, routes: Iterable[Route], terms: Sequence[Term]) -> tuple[float, Route] | None:
        costs = [(cost, route) for route in routes if (cost := route.cost(self.layer, terms)) is not None]
        return min(costs, key=lambda pair: pair[0], default=None)


@lru_cache
def meta_factors(shape: tuple[int, int], rank: int) -> LowRank:
    """Factors without values, to ask a route what they would cost."""
    return LowRank(torch.empty(shape[0], rank, device="meta"), torch.empty(rank, shape[1], device="meta"))


def is_full(term: Term) -> bool:
    """Whether it is neither low-rank factors nor a gain, so that a fold takes it only in compressed form."""
    return not isinstance(term, LowRank) and not (isinstance(term, Relative) and term.is_gain)


def card_memory(device: torch.device) -> int | None:
    """All of it, not what is free: a request must give the same image each time."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _can_hold(term: Term, rank: int, budget: FileBudget) -> bool:
    """All but a dense diff that is larger than factors of `rank`, in a file that has many such."""
    return not isinstance(term, Dense) or term.flops <= rank * sum(term.shape) or budget.holds_dense
