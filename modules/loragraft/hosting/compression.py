"""Turning the terms that can't stay exact into low-rank factors, in 8 bits where that keeps more."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loragraft.calibration import Calibration, weighting_for
from loragraft.deltas import LowRank, Term, Weighting
from loragraft.deltas.packed import PackedLowRank
from loragraft.hosting.planner import Planner, meta_factors
from loragraft.routes.layer import Layer
from loragraft.settings import Settings
from loragraft.solver import Problem, Solution, solve_stream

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
    """

    layer: Layer
    terms: tuple[Term, ...]
    kept: tuple[Term, ...]
    weight: Callable[[], Tensor]
    rank: int
    prefers: Callable[[Term], bool]
    index: int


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

    share: the energy of the terms to compress, over that of the adapter's whole change.
    """

    index: int
    rank: int
    weighting: Weighting | None
    share: float


def compress(
    jobs: Iterable[CompressionJob], calibration: Calibration | None, settings: Settings
) -> Iterator[tuple[int, Compressed]]:
    """Each job's index with its result, in any order. Jobs are read only as the solver has room for them."""
    problems = (_problem_for(job, calibration, settings) for job in jobs)
    for pending, solution in solve_stream(problems):
        yield pending.index, _result_of(pending, solution)


def _problem_for(
    job: CompressionJob, calibration: Calibration | None, settings: Settings
) -> tuple[_PendingJob, Problem]:
    """The problem's rank is above the job's if the factors are to be packed into 8 bits."""
    terms = tuple(term.bind(job.weight) for term in job.terms)
    # The weighting stays on the CPU: the solver moves it, and falls back to the CPU if memory runs out.
    weighting = weighting_for(job.layer, calibration, settings.calibration)
    packs = weighting is not None and weighting.basis is not None and can_pack(job, settings)
    rank = max(job.rank, PackedLowRank.rank_within(job.rank, terms[0].shape)) if packs else job.rank
    share = _energy_share(terms, [term.bind(job.weight) for term in job.kept], weighting) if job.kept else 1.0
    return _PendingJob(job.index, job.rank, weighting, share), Problem(terms, weighting, rank, job.layer.device)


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


def _meta_packed_factors(shape: tuple[int, int], rank: int) -> PackedLowRank:
    factors = meta_factors(shape, rank).to(dtype=torch.int8)
    return PackedLowRank(factors.up, factors.down, torch.empty(rank, device="meta"))


def _result_of(pending: _PendingJob, solution: Solution) -> Compressed:
    weighting = pending.weighting
    term: Term = solution.factors
    exact, retained = solution.exact, solution.retained
    if solution.factors.rank > pending.rank:
        term, retained = _pack_or_truncate(solution, pending.rank, weighting)
        exact = False
    if pending.share != 1:
        retained = max(0.0, 1 - (1 - retained) * pending.share)
    return Compressed((term,), exact, retained, None if weighting is None else weighting.source)


def _pack_or_truncate(solution: Solution, rank: int, weighting: Weighting | None) -> tuple[Term, float]:
    """A solution of about twice the rank in the memory of `rank`, packed or cut, with what that retains."""
    factors = solution.factors.to(dtype=torch.float32)
    seen = _weighted(factors.down, weighting)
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
    down_noise = (_weighted(unit.down * down_steps[:, None], weighting) - seen).square().sum()
    return packed, solution.retained * (1 - float((up_noise + down_noise) / total))


def _weighted(matrix: Tensor, weighting: Weighting | None) -> Tensor:
    """matrix · S, for an S whose largest root is 1."""
    if weighting is None:
        return matrix
    peak = weighting.root.max()
    scaled = matrix * (weighting.root / peak).to(matrix.device)
    if weighting.basis is None:
        return scaled
    return torch.cat([scaled, matrix @ (weighting.basis / peak).to(matrix.device)], 1)


def _energy_share(terms: Sequence[Term], kept: Sequence[Term], weighting: Weighting | None) -> float:
    device = next((term.device for term in (*terms, *kept) if term.device.type != "cpu"), None)
    first, *others = (term.to(device).dense() for term in terms)
    part = sum(others, first)
    whole = sum((term.to(device).dense() for term in kept), part)
    return float(
        _weighted(part, weighting).square().sum() / _weighted(whole, weighting).square().sum().clamp_min(1e-30)
    )
