"""Turning the terms that can't stay exact into low-rank factors, one bounded batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from loragraft.deltas import Term
from loragraft.layers.base import Layer
from loragraft.settings import Settings
from loragraft.solver import Problem, solve

BATCH_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Job:
    """One adapter's terms on one named weight. Their columns are the layer's; their rows may be some of its rows.

    terms: to compress, summed. kept: the adapter's other terms there, which stay exact but count towards `retained`.
    weight: gives the base weight that relative terms refer to.
    prefers: whether the layer's usual route carries a term, such as 8-bit factors.
    ticket: the caller's own, handed back untouched.
    """

    layer: Layer
    terms: tuple[Term, ...]
    kept: tuple[Term, ...]
    weight: Callable[[], Tensor]
    rank: int
    prefers: Callable[[Term], bool]
    ticket: Any


@dataclass(frozen=True, eq=False)
class Compressed:
    """What stands in for a job's terms. `weighting` names the statistics used, if any."""

    terms: tuple[Term, ...]
    bias: Tensor | None
    exact: bool
    retained: float
    weighting: str | None


def compress(jobs: Iterable[Job], calibration: Any, settings: Settings) -> Iterator[tuple[Any, Compressed]]:
    """Each job's ticket with its result, in any order."""
    for job in jobs:
        terms = tuple(term.bind(job.weight) for term in job.terms)
        (solution,) = solve([Problem(terms, None, job.rank, job.layer.device)])
        yield job.ticket, Compressed((solution.factors,), None, solution.exact, solution.retained, None)
