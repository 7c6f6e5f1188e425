"""Solving one layer at a time, in float32 with float64 for the small matrices. It is right on any spectrum."""

from __future__ import annotations

import torch
from torch import Tensor

from loragraft.deltas import Dense, LowRank
from loragraft.solver.delta_batch import DeltaBatch, FactorBatch, cheapest_form, scale_of, summed
from loragraft.solver.problem import Problem, Solution
from loragraft.solver.second_moments import SecondMomentBatch
from loragraft.solver.subspace import leading_subspaces

TOLERANCE = 0.012
NOISE = 1e-12
"""A direction with a smaller share of the energy can't be told from float32's rounding."""
NEGLIGIBLE = 1e-8
"""An error with this share of the energy is 1e-4 of the norm: less than 16-bit factors add."""
NEARLY_ALL = 1 - 1e-4
DIRECT_SIZE = 256


def workspace(problem: Problem) -> int:
    """An upper estimate, in bytes: three matrices, or one and the thin ones."""
    rows, cols = problem.shape
    width = min(rows, cols, _direct_size(problem.rank))
    return max(12 * rows * cols, 4 * rows * cols + 24 * width * max(rows, cols)) + 8 * problem.rank * (rows + cols)


def solve_one(problem: Problem) -> Solution:
    up, down, energies = _leading_directions(problem)
    retained = float(energies.sum())
    if len(energies) and retained < NEARLY_ALL:
        return Solution(LowRank(up, down), retained)

    # All that the weighting sees may be kept, and yet not all of the delta. Only the difference itself can tell.
    rest = summed(problem.terms, problem.device)
    total = _energy(rest)
    rest.addmm_(up, down, alpha=-1)
    if len(energies) < problem.rank and _energy(rest) > NEGLIGIBLE * total:
        # Spare ranks go to what lay in dead channels, or was drowned by outliers.
        more, across, _ = _leading_directions(
            Problem([Dense(rest)], None, problem.rank - len(energies), problem.device)
        )
        rest.addmm_(more, across, alpha=-1)
        up, down = torch.cat([up, more], 1), torch.cat([down, across])
        energies = torch.cat([energies, energies.new_zeros(len(across))])
    if total == 0:
        return Solution(LowRank(up[:, :0], down[:0]), 1.0, True)

    left, lost = _energy(rest) / total, _weighted_share(rest, down, problem)
    plain = torch.linalg.vector_norm(down, dim=1).double().square() / total
    rank = max(_rank_needed(plain, left), _rank_needed(energies, lost))
    exact = max(left, lost) <= NEGLIGIBLE
    factors = LowRank(up[:, :rank].contiguous(), down[:rank].clone())
    return Solution(factors, 1.0 if exact else 1 - lost - float(energies[rank:].sum()), exact)


def _leading_directions(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The strongest directions that stand above rounding noise: up, down, and each one's share of the energy."""
    deltas = cheapest_form(problem)([problem.terms], 1, torch.float32, problem.device)
    moments = SecondMomentBatch([problem], deltas, 1, torch.float32, problem.device)
    if not torch.isfinite(moments.energy).all():
        raise ValueError("a delta or its weighting holds NaN or infinity, or overflows float32")
    basis = _basis(problem, deltas, moments)
    projected = deltas.transposed_times(basis[None])
    del deltas
    energies, turn = torch.linalg.eigh(moments.gram(projected)[0])
    rank = min(problem.rank, int((energies > NOISE).sum()))
    turn = turn.flip(1)[:, :rank].float()
    return basis @ turn, (turn.T @ projected[0].T).mul_(scale_of(problem.terms)), energies.flip(0)[:rank]


def _basis(problem: Problem, deltas: DeltaBatch, moments: SecondMomentBatch) -> Tensor:
    """Orthonormal columns that span the leading subspace; all of the delta's range, if that is small."""
    (rows, cols), small = problem.shape, _direct_size(problem.rank)
    if isinstance(deltas, FactorBatch) and problem.max_rank <= small:
        columns = deltas.up[0]
    elif rows <= min(small, cols):
        return torch.eye(rows, dtype=torch.float32, device=problem.device)
    elif cols <= small:
        columns = summed(problem.terms, problem.device)
    else:
        columns = leading_subspaces(deltas, moments, _width(problem.rank), TOLERANCE)[0][0]
    return torch.linalg.qr(columns).Q


def _width(rank: int) -> int:
    return rank + 8 + rank // 16


def _direct_size(rank: int) -> int:
    """Up to this size one eigendecomposition is about as quick as iterating."""
    return max(DIRECT_SIZE, 2 * _width(rank))


def _energy(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix, dim=-1).double().square().sum())


def _weighted_share(rest: Tensor, down: Tensor, problem: Problem) -> float:
    """‖rest·S‖² / ‖D·S‖², where D = up·down + rest. Subtracting what is kept from 1 would cancel every digit."""

    def weighted(matrix: Tensor) -> float:
        if problem.weighting is None:
            return _energy(matrix)
        root, basis = problem.weighting.root, problem.weighting.basis
        energy = (torch.linalg.vector_norm(matrix, dim=0).double() * root.to(matrix.device)).square().sum()
        return float(energy) + (0.0 if basis is None else _energy(matrix @ basis.to(matrix)))

    lost = weighted(rest)
    return lost / (lost + weighted(down)) if lost else 0.0


def _rank_needed(shares: Tensor, lost: float) -> int:
    """How many leading directions it takes for the others' shares, with what is already `lost`, to be negligible."""
    tails = shares.flip(0).cumsum(0)
    return int((tails + (lost if lost <= NEGLIGIBLE else 0) > NEGLIGIBLE).sum())
