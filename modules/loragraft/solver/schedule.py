"""Which problems are solved together, where, and what happens when memory runs out."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch

from loragraft.deltas import LowRank
from loragraft.solver import fast, precise
from loragraft.solver.precision import no_autocast, no_tf32
from loragraft.solver.problem import Problem, Solution

log = logging.getLogger("loragraft")

WORKSPACE = 960_000_000
"""Bytes on a GPU, besides the problems and their solutions. The rest of 1 GB is for the libraries."""
CPU = torch.device("cpu")


def solve(problems: Sequence[Problem]) -> list[Solution]:
    """A solution for each problem. It depends on that problem alone, not on the others or on any random state."""
    solutions: dict[int, Solution] = {}
    live: dict[int, Problem] = {}
    for index, problem in enumerate(problems):
        _check(problem)
        if not all(term.scale for term in problem.terms):
            problem = replace(problem, terms=[term for term in problem.terms if term.scale] or [_nothing(problem)])
        if problem.max_rank:
            live[index] = problem
        else:
            solutions[index] = Solution(_nothing(problem), 1.0, True)
    with torch.no_grad(), no_autocast(), no_tf32():
        for group in _groups(live):
            solutions.update(_in_batches(group, live))
        for index in sorted(live.keys() - solutions.keys()):
            solutions[index] = _alone(live[index])
    return [solutions[index] for index in range(len(problems))]


def batch_size(problem: Problem) -> int:
    """How many problems like this one to hand over at once. Fewer take as long, since a batch is padded."""
    batched = _has_bfloat16(problem.device) and fast.suits(problem)
    return max(1, fast.batch_size(problem, WORKSPACE)) if batched else 1


def _check(problem: Problem) -> None:
    if not problem.terms or any(term.shape != problem.shape for term in problem.terms[1:]):
        raise ValueError("a problem needs at least one term, and terms of one shape")
    if problem.rank < 1:
        raise ValueError(f"rank must be at least 1, not {problem.rank}")
    if problem.weighting is not None and problem.weighting.root.shape != problem.shape[1:]:
        raise ValueError(f"a weighting of {len(problem.weighting.root)} channels can't weight a {problem.shape} delta")


def _nothing(problem: Problem) -> LowRank:
    rows, cols = problem.shape
    empty = torch.zeros(0, dtype=torch.float32, device=problem.device)
    return LowRank(empty.view(rows, 0), empty.view(0, cols))


def _groups(problems: dict[int, Problem]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, problem in problems.items():
        if _has_bfloat16(problem.device) and fast.suits(problem):
            groups.setdefault(fast.signature(problem), []).append(index)
    return list(groups.values())


@cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def _in_batches(group: list[int], problems: dict[int, Problem]) -> Iterator[tuple[int, Solution]]:
    """The solutions that the fast way finds. When memory runs out it goes on with half the batch, or gives up."""
    size = fast.batch_size(problems[group[0]], WORKSPACE)
    while group and size:
        try:
            found = fast.solve_batch([problems[index] for index in group[:size]], size)
        except torch.OutOfMemoryError:
            size //= 2
            log.debug("the solver ran out of memory; trying batches of %d", size)
            continue
        yield from ((index, each) for index, each in zip(group, found, strict=False) if each is not None)
        group = group[size:]


def _alone(problem: Problem) -> Solution:
    """Accelerators other than CUDA and ROCm often lack float64, so their problems go to the CPU too."""
    if problem.device.type == "cuda" and precise.workspace(problem) <= WORKSPACE:
        try:
            return precise.solve_one(problem)
        except torch.OutOfMemoryError:
            log.debug("the solver ran out of memory; solving a %s delta on the CPU", problem.shape)
    return precise.solve_one(replace(problem, device=CPU))
