"""The GPU's way: many layers at once, in bfloat16, with no eigendecomposition.

It serves a delta that needs every rank that it is given, and declines the others.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from loragraft.deltas import LowRank
from loragraft.solver.moments import Moments
from loragraft.solver.problem import Problem, Solution
from loragraft.solver.products import DenseProducts, KroneckerProducts, cheapest, max_rank, scale_of
from loragraft.solver.subspace import RUN, iterate

MAX_BATCH = 48
TOLERANCE = 0.02
MIN_PIVOT = 0.05
MIN_LOSS = 1e-3
"""bfloat16 itself loses about 2e-5 of the energy, and measures it to 1e-4. A smaller loss deserves float32."""


def suits(problem: Problem) -> bool:
    return 2 * problem.rank <= min(problem.shape) and problem.rank < max_rank(problem.terms)


def signature(problem: Problem) -> Hashable:
    """Problems that agree in this can share a batch."""
    kind = cheapest(problem.terms)
    single = len(problem.terms) == 1
    return problem.device, problem.shape, problem.rank, problem.basis_width, single, kind, kind.form(problem.terms)


def batch_size(problem: Problem, workspace: int) -> int:
    """How many problems of its signature fit the workspace; 0 if not even one does."""
    (rows, cols), width, kind = problem.shape, _width(problem.rank), cheapest(problem.terms)
    between = rows if kind is KroneckerProducts else 0
    thin = 2 * width * (max(3 * rows + cols, 2 * rows + 2 * cols, rows + 3 * cols) + between)
    small = 4 * width * width * (7 + rows // RUN)
    each = 2 * kind.entries(problem.terms) + thin + small + cols * (2 * problem.basis_width + 24)
    if kind is not DenseProducts:
        return min(MAX_BATCH, workspace // each)
    building = rows * cols * (6 if len(problem.terms) == 1 else 16)
    return max(0, min(MAX_BATCH, workspace // each, (workspace - building) // (2 * rows * cols)))


def solve_batch(problems: Sequence[Problem], size: int) -> list[Solution | None]:
    """A solution for each problem, or None for one that needs more precision.

    The stack is always padded to `size`: libraries pick their kernels by it, and a result must not depend on company.
    """
    first, count, dtype = problems[0], len(problems), torch.bfloat16
    deltas = cheapest(first.terms)([problem.terms for problem in problems], size, dtype, first.device)
    moments = Moments(problems, deltas, size, dtype, first.device)
    up, pivots = iterate(deltas, moments, _width(first.rank), TOLERANCE)

    projected = deltas.transposed_times(up, wide=True)
    del deltas
    down = torch.empty(projected.mT.shape, dtype=dtype, device=first.device).copy_(projected.mT)
    lengths = torch.linalg.vector_norm(up, dim=1, dtype=torch.float32).square()
    energies = moments.energies(projected, down.mT) * (2 - lengths)  # `up` has unit columns only to 1e-4
    retained = energies[:, : first.rank].sum(1)
    del projected
    usable = (pivots >= MIN_PIVOT) & (retained > 0) & (retained <= 1 - MIN_LOSS)  # NaN fails each
    scales = torch.tensor([scale_of(problem.terms) for problem in problems], dtype=torch.float32, device=first.device)
    if count < size or first.rank < up.shape[2]:  # a view would keep the padding alive
        up, down = up[:count, :, : first.rank].clone(), down[:count, : first.rank].clone()
    found = zip(up, down.mul_(scales[:, None, None]), torch.where(usable, retained, 0).tolist(), strict=False)
    return [Solution(LowRank(up, down), share) if share else None for up, down, share in found]


def _width(rank: int) -> int:
    """Tensor cores want multiples of 8."""
    return -(-rank // 8) * 8
