"""The GPU's way: many layers at once, in bfloat16, with no eigendecomposition.

It serves a delta that needs every rank that it is given, and declines the others.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from loragraft.deltas import LowRank
from loragraft.solver.moments import Moments
from loragraft.solver.problem import Problem, Solution
from loragraft.solver.products import DenseProducts, cheapest, max_rank, scale_of
from loragraft.solver.subspace import iterate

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
    (rows, cols), rank, kind = problem.shape, problem.rank, cheapest(problem.terms)
    thin = 2 * rank * max(5 * rows, 3 * rows + 2 * cols, rows + 4 * cols) + 28 * rank * rank
    each = 2 * kind.entries(problem.terms) + thin + cols * (4 * problem.basis_width + 24)
    if kind is not DenseProducts:
        return min(MAX_BATCH, workspace // (each + kind.entries(problem.terms) // 2))
    building = rows * cols * (6 if len(problem.terms) == 1 else 16)
    return max(0, min(MAX_BATCH, workspace // each, (workspace - building) // (2 * rows * cols)))


def solve_batch(problems: Sequence[Problem], size: int) -> list[Solution | None]:
    """A solution for each problem, or None for one that needs more precision.

    The stack is always padded to `size`: libraries pick their kernels by it, and a result must not depend on company.
    """
    first, count, dtype = problems[0], len(problems), torch.bfloat16
    deltas = cheapest(first.terms)([problem.terms for problem in problems], size, dtype, first.device)
    moments = Moments(problems, deltas, size, dtype, first.device)
    up, pivots = iterate(deltas, moments, first.rank, TOLERANCE)

    projected = deltas.transposed_times(up, wide=True)
    del deltas
    down = torch.empty(projected.mT.shape, dtype=dtype, device=first.device).copy_(projected.mT)
    lengths = torch.linalg.vector_norm(up, dim=1, dtype=torch.float32).square()
    retained = (moments.energies(projected, down.mT) * (2 - lengths)).sum(1)  # `up` has unit columns only to 1e-4
    del projected
    usable = (pivots >= MIN_PIVOT) & (retained > 0) & (retained <= 1 - MIN_LOSS)  # NaN fails each
    scales = torch.tensor([scale_of(problem.terms) for problem in problems], dtype=torch.float32, device=first.device)
    ups, downs = up[:count].clone(), down[:count].mul_(scales[:, None, None])
    found = zip(ups, downs if count == size else downs.clone(), torch.where(usable, retained, 0).tolist(), strict=False)
    return [Solution(LowRank(up, down), share) if share else None for up, down, share in found]
