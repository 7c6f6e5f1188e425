"""Solving many layers at once on a GPU, in bfloat16, with no eigendecomposition.

It serves a delta that needs every rank that it is given, and leaves the others to `single.py`: those that lose
under `MIN_LOSS` of their energy, or whose basis doesn't stay orthonormal. That covers zero, rank-deficient and
ill-conditioned deltas, and channels some hundred times louder than the rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from loragraft.deltas import LowRank, SketchWeighting
from loragraft.solver.delta_batch import DeltaBatch, DenseBatch, KroneckerBatch, cheapest_form, scale_of
from loragraft.solver.problem import Problem, Solution
from loragraft.solver.second_moments import SecondMomentBatch
from loragraft.solver.subspace import GRAM_ROWS, SEED, leading_subspaces

MAX_BATCH = 72
TOLERANCE = 0.02
MIN_PIVOT = 0.05
MIN_LOSS = 1e-3
"""bfloat16 itself loses about 2e-5 of the energy. A loss near that deserves float32."""
SMALL_LOSS, PROBES = 0.03, 64
"""What is kept can be measured to 1e-3 only. That says too little of a smaller loss than this, which is probed."""


def accepts(problem: Problem) -> bool:
    return 2 * problem.rank <= min(problem.shape) and problem.rank < problem.max_rank


def signature(problem: Problem) -> Hashable:
    """Problems that agree in this can share a batch."""
    kind = cheapest_form(problem)
    single = len(problem.terms) == 1
    basis = problem.basis_width, problem.basis_width and isinstance(problem.weighting, SketchWeighting)
    return problem.device, problem.shape, problem.rank, basis, single, kind, kind.form(problem.terms)


def batch_size(problem: Problem, workspace: int) -> int:
    """How many problems of its signature fit the workspace; 0 if not even one does."""
    (rows, cols), width, kind = problem.shape, _width(problem.rank), cheapest_form(problem)
    between = rows if kind is KroneckerBatch else 0
    thin = 2 * width * (max(3 * rows + cols, rows + 3 * cols) + between)
    small = 4 * width * width * (8 + rows // GRAM_ROWS)
    each = 2 * kind.entries(problem) + thin + small + cols * (2 * problem.basis_width + 24)
    if kind is not DenseBatch:
        return min(MAX_BATCH, workspace // each)
    building = rows * cols * (6 if len(problem.terms) == 1 else 16)
    return max(0, min(MAX_BATCH, workspace // each, (workspace - building) // (2 * rows * cols)))


def solve_batch(problems: Sequence[Problem], size: int) -> list[Solution | None]:
    """A solution for each problem, or None for one that needs more precision.

    The batch is always padded to `size`: libraries pick their kernels by it, and a result must not depend on the rest.
    """
    up, down, shares = _factors(problems, size)
    scales = torch.tensor([scale_of(problem.terms) for problem in problems], dtype=torch.float32, device=up.device)
    # Copies, since a view would keep the padding alive, and be an inference tensor.
    ups, downs = up[: len(problems)].clone(), down[: len(problems)].clone().mul_(scales[:, None, None])
    found = zip(ups, downs, shares, strict=False)
    return [Solution(LowRank(*pair), share) if 0 < share <= 1 - MIN_LOSS else None for *pair, share in found]


@torch.inference_mode()  # it makes each of some 300 calls cheaper
def _factors(problems: Sequence[Problem], size: int) -> tuple[Tensor, Tensor, list[float]]:
    """The batch's factors, and the share of the energy that each pair keeps: 0 or NaN if it is of no use."""
    first, dtype = problems[0], torch.bfloat16
    deltas = cheapest_form(first)([problem.terms for problem in problems], size, dtype, first.device)
    moments = SecondMomentBatch(problems, deltas, size, dtype, first.device)
    up, pivots = leading_subspaces(deltas, moments, _width(first.rank), TOLERANCE, MIN_PIVOT / 4)
    down, retained = _projection(deltas, moments, up, first.rank)
    up, down = up[:, :, : first.rank], down[:, : first.rank]
    shares = torch.where(pivots >= MIN_PIVOT, retained.cpu(), 0)
    if (doubtful := shares > 1 - SMALL_LOSS).any():
        shares = torch.where(doubtful, 1 - _probed_losses(deltas, moments, up, down).cpu(), shares)
    return up, down, shares.tolist()


def _projection(deltas: DeltaBatch, moments: SecondMomentBatch, up: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """upᵀ·D, and the share of the energy in its first `rank` rows."""
    projected = deltas.transposed_times(up, wide=True)
    down = torch.empty(projected.mT.shape, dtype=up.dtype, device=up.device).copy_(projected.mT)
    lengths = torch.linalg.vector_norm(up, dim=1, dtype=torch.float32).square()
    energies = moments.energies(projected, down.mT) * (2 - lengths)  # `up` has unit columns only to 1e-4
    return down, energies[:, :rank].sum(1)


def _probed_losses(deltas: DeltaBatch, moments: SecondMomentBatch, up: Tensor, down: Tensor) -> Tensor:
    """The share of the energy that is lost, to about 1% of itself, from the error on random inputs."""
    inputs = moments.sample(PROBES, SEED + 1)
    error = deltas.times(inputs).baddbmm_(up, torch.bmm(down, inputs), alpha=-1)
    return torch.linalg.vector_norm(error, dim=(1, 2), dtype=torch.float32).square() / PROBES


def _width(rank: int) -> int:
    """Tensor cores want multiples of 8."""
    return -(-rank // 8) * 8
