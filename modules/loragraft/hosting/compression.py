"""Turning the terms that can't stay exact into low-rank factors, one bounded batch at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loragraft.calibration import Calibration, weighting_for
from loragraft.deltas import LowRank, Term, Weighting
from loragraft.deltas.packed import PackedLowRank
from loragraft.hosting.planner import Planner, meta_factors
from loragraft.routes.layer import Layer
from loragraft.settings import Settings
from loragraft.solver import Problem, Solution, batch_size, solve

BATCH_BYTES = 384 << 20
"""For the terms that wait for a batch to fill, and their weightings."""
PACKING_NOISE = 3e-4
"""8-bit factors lose about this share of the energy, so they are no use where 16-bit ones lose less."""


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
    exact: bool
    retained: float
    weighting: str | None


@dataclass(frozen=True, eq=False)
class _Waiting:
    """A job without its hold on the dense weight. The problem's rank is above `rank` if the result is to be packed.

    share: the energy of the terms to compress, over that of the adapter's whole change.
    """

    problem: Problem
    rank: int
    share: float
    ticket: Any

    @property
    def nbytes(self) -> int:
        problem = self.problem
        return 4 * problem.basis_width * problem.shape[1] + sum(term.nbytes() for term in problem.terms)


def compress(
    jobs: Iterable[Job], calibration: Calibration | None, settings: Settings
) -> Iterator[tuple[Any, Compressed]]:
    """Each job's ticket with its result, in any order."""
    batches: dict[Hashable, list[_Waiting]] = {}
    sizes: Counter[Hashable] = Counter()
    for waiting in (_posed(job, calibration, settings) for job in jobs):
        problem = waiting.problem
        kind: Hashable = problem.shape, problem.rank, problem.basis_width, tuple(map(type, problem.terms))
        batches.setdefault(kind, []).append(waiting)
        sizes[kind] += waiting.nbytes
        if len(batches[kind]) < batch_size(problem):  # on a GPU a full batch takes no longer than one problem
            if sizes.total() <= BATCH_BYTES:
                continue
            kind = sizes.most_common(1)[0][0]
        del sizes[kind]
        yield from _solved(batches.pop(kind))
    while batches:
        yield from _solved(batches.popitem()[1])


def _posed(job: Job, calibration: Calibration | None, settings: Settings) -> _Waiting:
    terms = tuple(term.bind(job.weight) for term in job.terms)
    # It rests on the CPU like the terms: the solver moves both, and falls back to the CPU if memory runs out.
    weighting = weighting_for(job.layer, calibration, settings.calibration)
    packs = weighting is not None and weighting.basis is not None and can_pack(job, settings)
    rank = max(job.rank, PackedLowRank.rank_within(job.rank, terms[0].shape)) if packs else job.rank
    share = _share(terms, [term.bind(job.weight) for term in job.kept], weighting) if job.kept else 1.0
    return _Waiting(Problem(terms, weighting, rank, job.layer.device), job.rank, share, job.ticket)


def can_pack(job: Job, settings: Settings) -> bool:
    """Only where it needs no slower route than 16-bit factors would take."""
    layer, shape = job.layer, job.terms[0].shape
    if layer.op != "linear" or job.rank >= min(shape):
        return False
    if settings.mode == "auto" and 2 * job.rank * sum(shape) >= sum(term.flops for term in job.terms):
        return False  # slower than the terms that it was to make cheaper
    route = Planner(layer, settings).route([meta_factors(layer.size, job.rank)])
    if route is None or route.cost(layer, [_packed_stand_in(layer.size, 2 * job.rank)]) is None:
        return False
    return job.prefers(_packed_stand_in(shape, 2 * job.rank))


def _packed_stand_in(shape: tuple[int, int], rank: int) -> PackedLowRank:
    factors = meta_factors(shape, rank).to(dtype=torch.int8)
    return PackedLowRank(factors.up, factors.down, torch.empty(rank, device="meta"))


def _solved(batch: Sequence[_Waiting]) -> Iterator[tuple[Any, Compressed]]:
    for waiting, solution in zip(batch, solve([waiting.problem for waiting in batch]), strict=True):
        weighting = waiting.problem.weighting
        term: Term = solution.factors
        exact, retained = solution.exact, solution.retained
        if solution.factors.rank > waiting.rank:
            exact, (term, retained) = False, _fitted(solution, waiting.rank, weighting)
        if waiting.share != 1:
            retained = max(0.0, 1 - (1 - retained) * waiting.share)
        yield (
            waiting.ticket,
            Compressed((term,), exact, retained, None if weighting is None else weighting.source),
        )


def _fitted(solution: Solution, rank: int, weighting: Weighting | None) -> tuple[Term, float]:
    """A solution of about twice the rank in the memory of `rank`, packed or cut, with what that retains."""
    factors = solution.factors.to(dtype=torch.float32)
    seen = _weighted(factors.down, weighting)
    energies = seen.square().sum(1)  # `up` is orthonormal
    total = energies.sum()
    if (cut := float(energies[rank:].sum() / total)) < PACKING_NOISE:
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


def _share(terms: Sequence[Term], kept: Sequence[Term], weighting: Weighting | None) -> float:
    device = next((term.device for term in (*terms, *kept) if term.device.type != "cpu"), None)
    first, *others = (term.to(device).dense() for term in terms)
    part = sum(others, first)
    whole = sum((term.to(device).dense() for term in kept), part)
    return float(
        _weighted(part, weighting).square().sum() / _weighted(whole, weighting).square().sum().clamp_min(1e-30)
    )
