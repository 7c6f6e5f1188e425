"""The solver's entry point: which problems are solved together, where, and what happens when memory runs out."""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Generic, TypeVar

import torch

from loragraft.deltas import LowRank
from loragraft.solver import batched, single
from loragraft.solver.free_memory import free_bytes
from loragraft.solver.precision import no_autocast, no_tf32
from loragraft.solver.problem import Problem, Solution

log = logging.getLogger("loragraft")

Key = TypeVar("Key")

WORKSPACE = 960_000_000
"""The most bytes on a GPU, besides the problems and their solutions. The rest of 1 GB is for the libraries."""
WAITING_BYTES = 384 << 20
"""For the terms and weightings that wait for their batch to fill. DoRA's and OFT's terms are dense by then."""
CPU = torch.device("cpu")


@dataclass(eq=False)
class _Batch(Generic[Key]):
    """Problems that the driver holds back to solve together. `capacity` is 0 for one that can't be batched."""

    capacity: int
    keys: list[Key] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    nbytes: int = 0


def solve_stream(
    problems: Iterable[tuple[Key, Problem]], waiting_bytes: float | None = None
) -> Iterator[tuple[Key, Solution]]:
    """Each problem's solution, with the key that came with it, in any order.

    A GPU solves a full batch in the time of one problem, so a problem waits for others of its form. The stream is read
    only until a batch is full, or until more than `waiting_bytes` wait (by default `WAITING_BYTES`, or less where
    memory is short); then the largest batch is solved. A problem that can't be batched, as on a CPU, is solved before
    the next is read.

    Terms wait where they are, and factors stay where they were solved. A solution depends on its problem alone, not on
    the others or on any random state.
    """
    limit = waiting_bytes
    waiting: dict[Hashable, _Batch[Key]] = {}
    for key, problem in problems:
        form = _enqueue(waiting, key, _simplified(problem))
        if limit is None:
            limit = WAITING_BYTES * _workspace(problem.device) / WORKSPACE
        del problem  # or its dense delta would stay alive while the caller builds the next
        if len(waiting[form].problems) >= waiting[form].capacity:
            yield from _solve_batch(waiting.pop(form))
        while sum(batch.nbytes for batch in waiting.values()) > limit:
            largest = max(waiting, key=lambda form: waiting[form].nbytes)
            yield from _solve_batch(waiting.pop(largest))
    while waiting:
        yield from _solve_batch(waiting.popitem()[1])


def solve(problems: Sequence[Problem]) -> list[Solution]:
    """The solutions, in order, of problems that are all in memory already."""
    solutions = dict(solve_stream(enumerate(problems), waiting_bytes=math.inf))
    return [solutions[index] for index in range(len(problems))]


def _workspace(device: torch.device) -> int:
    """`WORKSPACE`, halved until it leaves room for the waiting problems and the libraries.

    Waiting for an error won't do: Windows' driver raises none, and moves memory to the host, the model's included.
    Coarse steps keep a batch's size, and so its bits, from following every change in what is free.
    """
    size, free = WORKSPACE, free_bytes(device)
    while size and 1.5 * size > free:
        size //= 2
    return size


def _simplified(problem: Problem) -> Problem:
    """The problem, checked, without its terms of scale 0."""
    if not problem.terms or any(term.shape != problem.shape for term in problem.terms[1:]):
        raise ValueError("a problem needs at least one term, and terms of one shape")
    if problem.rank < 1:
        raise ValueError(f"rank must be at least 1, not {problem.rank}")
    if problem.weighting is not None and problem.weighting.channels != problem.shape[1]:
        raise ValueError(f"a weighting of {problem.weighting.channels} channels can't weight a {problem.shape} delta")
    if all(term.scale for term in problem.terms):
        return problem
    return replace(problem, terms=[term for term in problem.terms if term.scale] or [_rank_zero(problem)])


def _enqueue(waiting: dict[Hashable, _Batch[Key]], key: Key, problem: Problem) -> Hashable:
    """Add the problem to the batch of its form, and return that form: None if it can't be batched."""
    can_batch = _has_bfloat16(problem.device) and batched.accepts(problem)
    form = batched.signature(problem) if can_batch else None
    if form not in waiting:
        waiting[form] = _Batch(batched.batch_size(problem, _workspace(problem.device)) if can_batch else 0)
    batch = waiting[form]
    batch.keys.append(key)
    batch.problems.append(problem)
    batch.nbytes += problem.nbytes()
    return form


def _solve_batch(batch: _Batch[Key]) -> list[tuple[Key, Solution]]:
    """A list, since a generator would leave torch's modes changed while the caller's code runs."""
    with torch.no_grad(), no_autocast(), no_tf32():
        attempts = _solve_together(batch.problems, batch.capacity)
        return [
            (key, solution or _solve_alone(problem))
            for key, problem, solution in zip(batch.keys, batch.problems, attempts, strict=True)
        ]


def _solve_together(problems: Sequence[Problem], size: int) -> list[Solution | None]:
    """None for each problem that bfloat16 can't solve. When memory runs out, it goes on with half the size."""
    solutions: list[Solution | None] = []
    while size and len(solutions) < len(problems):
        start = len(solutions)
        try:
            solutions += batched.solve_batch(problems[start : start + size], size)
        except torch.OutOfMemoryError:
            size //= 2
            log.debug("the solver ran out of memory; trying batches of %d", size)
    return solutions + [None] * (len(problems) - len(solutions))


def _solve_alone(problem: Problem) -> Solution:
    """Accelerators other than CUDA and ROCm often lack float64, so their problems go to the CPU too."""
    if not problem.max_rank:
        return Solution(_rank_zero(problem), 1.0, True)
    if problem.device.type == "cuda" and single.workspace(problem) <= _workspace(problem.device):
        try:
            return single.solve_one(problem)
        except torch.OutOfMemoryError:
            log.debug("the solver ran out of memory; solving a %s delta on the CPU", problem.shape)
    return single.solve_one(replace(problem, device=CPU))


def _rank_zero(problem: Problem) -> LowRank:
    rows, cols = problem.shape
    empty = torch.zeros(0, dtype=torch.float32, device=problem.device)
    return LowRank(empty.view(rows, 0), empty.view(0, cols))


@cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)
