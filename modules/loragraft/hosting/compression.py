"""Turning the terms that can't stay exact into low-rank factors, in 8 bits where that keeps more."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from loragraft.calibration import Calibration, weighting_for
from loragraft.deltas import LowRank, Term, Weighting
from loragraft.deltas.packed import PackedLowRank
from loragraft.hosting.planner import Fidelity, Planner, meta_factors
from loragraft.routes.layer import Layer
from loragraft.routes.stack import padded_rank
from loragraft.settings import Settings
from loragraft.solver import Problem, Solution, solve_stream, strongest, weighted

PACKING_NOISE = 3e-4
"""8-bit factors lose about this share of the energy, so they are no use where 16-bit ones lose less."""


@dataclass(frozen=True, eq=False)
class CompressionJob:
    """One adapter's terms on one named weight, which hosting asks `compress` to replace by factors of `rank`.

    Their columns are the layer's; their rows may be some of its rows.
    terms: to compress, summed. kept: the adapter's other terms there, which stay exact but count towards `retained`.
    weight: gives the base weight that relative terms refer to.
    prefers: whether the layer's usual route carries a term, such as 8-bit factors.
    index: the caller's number for the job, which comes back with the result.
    fidelity: what the result must keep, and what happens if it doesn't; None if any result will do.
    """

    layer: Layer
    terms: tuple[Term, ...]
    kept: tuple[Term, ...]
    weight: Callable[[], Tensor]
    rank: int
    prefers: Callable[[Term], bool]
    index: int
    fidelity: Fidelity | None = None


@dataclass(frozen=True, eq=False)
class Compressed:
    """What stands in for a job's terms. `weighting` names the statistics used, if any."""

    terms: tuple[Term, ...]
    exact: bool
    retained: float
    weighting: str | None


@dataclass(frozen=True, eq=False)
class _PendingJob:
    """What `compress` keeps of a job while the solver has it. The job itself would keep the dense weight alive.

    terms: the job's, as they came. problem: what the solver was given for them.
    share: the energy of the terms to compress, over that of the adapter's whole change.
    raised: whether this is the second try, at the highest rank that `fidelity` allows.
    """

    index: int
    rank: int
    fidelity: Fidelity | None
    terms: tuple[Term, ...]
    problem: Problem
    share: float
    raised: bool = False


def compress(
    jobs: Iterable[CompressionJob], calibration: Calibration | None, settings: Settings
) -> Iterator[tuple[int, Compressed]]:
    """Each job's index with its result, in any order. Jobs are read only as the solver has room for them."""
    first_tries = (_first_try(job, calibration, settings) for job in jobs)
    second_tries: deque[_PendingJob] = deque()
    while True:
        for pending, solution in solve_stream(_problems(first_tries, second_tries)):
            result, fidelity = _result_of(pending, solution), pending.fidelity
            if fidelity is None or pending.raised or result.retained >= fidelity.keep:
                yield pending.index, result
            elif fidelity.can_stay_exact:
                yield pending.index, Compressed(pending.terms, True, 1.0, None)
            elif fidelity.max_rank > pending.problem.rank:
                problem = replace(pending.problem, rank=fidelity.max_rank)
                second_tries.append(replace(pending, problem=problem, raised=True))
            else:
                yield pending.index, result
            del pending, solution  # or a dense change would stay alive while the next is made
        if not second_tries:  # those from the solver's last batches came too late for its stream
            return


def _problems(
    first_tries: Iterator[_PendingJob], second_tries: deque[_PendingJob]
) -> Iterator[tuple[_PendingJob, Problem]]:
    """Second tries go first, so that their dense terms don't pile up."""
    while True:
        pending = second_tries.popleft() if second_tries else next(first_tries, None)
        if pending is None:
            return
        yield pending, pending.problem
        del pending


def _first_try(job: CompressionJob, calibration: Calibration | None, settings: Settings) -> _PendingJob:
    """The problem's rank is above the job's if the factors are to be packed into 8 bits."""
    terms = tuple(term.bind(job.weight) for term in job.terms)
    # The weighting stays on the CPU: the solver moves it, and falls back to the CPU if memory runs out.
    weighting = weighting_for(job.layer, calibration, settings.calibration)
    packs = weighting is not None and weighting.basis_width > 0 and can_pack(job, settings)
    rank = max(job.rank, PackedLowRank.rank_within(job.rank, terms[0].shape)) if packs else job.rank
    share = _energy_share(terms, [term.bind(job.weight) for term in job.kept], weighting) if job.kept else 1.0
    problem = Problem(terms, weighting, rank, job.layer.device)
    return _PendingJob(job.index, job.rank, job.fidelity, job.terms, problem, share)


def can_pack(job: CompressionJob, settings: Settings) -> bool:
    """Whether 8-bit factors of twice the rank would need no slower route than 16-bit factors take."""
    layer, shape = job.layer, job.terms[0].shape
    if layer.op != "linear" or job.rank >= min(shape):
        return False
    if settings.mode == "auto" and 2 * job.rank * sum(shape) >= sum(term.flops for term in job.terms):
        return False  # slower than the terms that it was to make cheaper
    route = Planner(layer, settings).route([meta_factors(layer.size, job.rank)])
    if route is None or route.cost(layer, [_meta_packed_factors(layer.size, 2 * job.rank)]) is None:
        return False
    return job.prefers(_meta_packed_factors(shape, 2 * job.rank))


@lru_cache
def _meta_packed_factors(shape: tuple[int, int], rank: int) -> PackedLowRank:
    factors = meta_factors(shape, rank).to(dtype=torch.int8)
    return PackedLowRank(factors.up, factors.down, torch.empty(rank, device="meta"))


def _result_of(pending: _PendingJob, solution: Solution) -> Compressed:
    weighting = pending.problem.weighting
    term: Term = solution.factors
    exact, retained = solution.exact, solution.retained
    if pending.raised and pending.fidelity is not None:
        needed = 1 - (1 - pending.fidelity.keep) / pending.share
        kept = strongest(solution, needed, weighting, padded_rank)
        term, exact, retained = kept.factors, kept.exact, kept.retained
    elif solution.factors.rank > pending.rank:
        term, retained = _pack_or_truncate(solution, pending.rank, weighting)
        exact = False
    if pending.share != 1:
        retained = max(0.0, 1 - (1 - retained) * pending.share)
    return Compressed((term,), exact, retained, None if weighting is None else weighting.source)


def _pack_or_truncate(solution: Solution, rank: int, weighting: Weighting | None) -> tuple[Term, float]:
    """A solution of about twice the rank in the memory of `rank`, packed or cut, with what that retains."""
    factors = solution.factors.to(dtype=torch.float32)
    seen = weighted(factors.down, weighting)
    energies = seen.square().sum(1)  # `up` is orthonormal
    total = energies.sum()
    cut = float(energies[rank:].sum() / total)
    if cut < PACKING_NOISE:
        up, down = solution.factors.up[:, :rank].clone(), solution.factors.down[:rank].clone()
        return LowRank(up, down), solution.retained * (1 - cut)
    packed = PackedLowRank.of(factors)
    # The two factors' roundings are independent of each other and of the truncation, so their energies add.
    up_steps = factors.up.abs().amax(0) / 127
    up_noise = ((packed.up * up_steps - factors.up).square().sum(0) * energies).sum()
    unit = packed.as_low_rank()
    down_steps = unit.scale * unit.up.abs().amax(0) / (127 * up_steps)
    down_noise = (weighted(unit.down * down_steps[:, None], weighting) - seen).square().sum()
    return packed, solution.retained * (1 - float((up_noise + down_noise) / total))


def _energy_share(terms: Sequence[Term], kept: Sequence[Term], weighting: Weighting | None) -> float:
    device = next((term.device for term in (*terms, *kept) if term.device.type != "cpu"), None)
    first, *others = (term.to(device).dense() for term in terms)
    part = sum(others, first)
    whole = sum((term.to(device).dense() for term in kept), part)
    return float(weighted(part, weighting).square().sum() / weighted(whole, weighting).square().sum().clamp_min(1e-30))
