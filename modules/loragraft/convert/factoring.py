"""From each layer's change to its factors: as they are where they fit, else by the solver, to a rank or a share."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from loragraft.convert.changes import SummedChange
from loragraft.deltas import LowRank, Term, Weighting
from loragraft.solver import Problem, Solution, leading, solve_stream, strongest

FIRST_RANK, GROWTH = 64, 4
"""For a share to keep, a dense change is solved at this rank, and then at so many times the last until it is met."""

Setting = Callable[[SummedChange], tuple[Weighting | None, torch.device]]
"""How a change is weighted, and where it is solved."""


@dataclass(frozen=True, eq=False)
class _Attempt:
    """A change that the solver has. `limit` is the highest rank that it may be tried at."""

    change: SummedChange
    problem: Problem
    limit: int


def factorize(
    changes: Iterable[SummedChange],
    rank: int | None,
    keep: float | None,
    setting: Setting,
    finish: Callable[[SummedChange, Solution | None, Weighting | None], None],
) -> None:
    """Call `finish` for each change, in any order: with None if it has no terms, or if they cancel.

    A layer gets at most `rank`, and with `keep` no more than it needs to keep that share of its energy.
    """

    def first_attempts() -> Iterator[_Attempt]:
        for change in changes:
            terms = change.terms
            if not terms:
                finish(change, None, None)
                continue
            own, full = sum(term.max_rank for term in terms), min(terms[0].shape)
            limit = min(each for each in (rank, change.max_rank, own, full) if each)
            if keep is None and own <= min(limit, full - 1):  # a full rank may be spare
                finish(change, Solution(_side_by_side(terms), 1.0, True), None)
                continue
            weighting, device = setting(change)
            start = limit if keep is None or limit <= 2 * FIRST_RANK else FIRST_RANK
            if device.type == "cuda":  # it solves for a multiple of 8 anyway, and `leading` cuts that down better
                start = min(-(-start // 8) * 8, own, full)
            yield _Attempt(change, Problem(terms, weighting, start, device), limit)

    firsts, retries = first_attempts(), deque[_Attempt]()
    while True:
        for attempt, solution in solve_stream(_problems(firsts, retries)):
            problem = attempt.problem
            if keep is not None and not solution.exact and solution.retained < keep and problem.rank < attempt.limit:
                higher = replace(problem, rank=min(GROWTH * problem.rank, attempt.limit))
                retries.append(replace(attempt, problem=higher))
            elif not solution.factors.rank:
                finish(attempt.change, None, None)
            else:
                kept = leading(solution, attempt.limit, problem.weighting)
                kept = kept if keep is None else strongest(kept, keep, problem.weighting)
                finish(attempt.change, kept, problem.weighting)
            del attempt, problem, solution  # or a dense change would stay alive while the next is made
        if not retries:  # those from the solver's last batches came too late for its stream
            return


def _problems(firsts: Iterator[_Attempt], retries: deque[_Attempt]) -> Iterator[tuple[_Attempt, Problem]]:
    """Retries go first, so that their dense terms don't pile up."""
    while attempt := retries.popleft() if retries else next(firsts, None):
        yield attempt, attempt.problem
        del attempt


def _side_by_side(terms: Sequence[Term]) -> LowRank:
    parts = [term.to("cpu").as_low_rank() for term in terms]
    ups, downs = [part.up.float() for part in parts], [part.down.float() * part.scale for part in parts]
    return LowRank(torch.cat(ups, 1), torch.cat(downs))
