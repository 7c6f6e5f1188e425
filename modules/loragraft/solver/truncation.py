"""Cutting a solution down to a rank, or to the ranks that a share of the energy needs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from loragraft.deltas import LowRank, Weighting
from loragraft.solver.problem import Solution


def strongest(
    solution: Solution, needed: float, weighting: Weighting | None, rounded_up: Callable[[int], int] = int
) -> Solution:
    """The fewest of a solution's ranks that retain `needed`. `rounded_up` adds those that would cost nothing."""
    factors = solution.factors
    if solution.retained <= needed:
        return solution
    energies = weighted(factors.down.float(), weighting).square().sum(1)  # `up` is orthonormal
    energies, order = energies.sort(descending=True, stable=True)
    retained = energies.cumsum(0) * (solution.retained / energies.sum())
    rank = rounded_up(int((retained < needed).sum()) + 1)
    if rank >= factors.rank:
        return solution
    return Solution(LowRank(factors.up[:, order[:rank]], factors.down[order[:rank]]), float(retained[rank - 1]))


def leading(solution: Solution, rank: int, weighting: Weighting | None) -> Solution:
    """The best `rank` directions within a solution. A GPU's are only roughly sorted, so its first are not those."""
    if solution.factors.rank <= rank:
        return solution
    up, down = solution.factors.up.float(), solution.factors.down.float()
    seen = weighted(down, weighting).double()
    energies, turn = torch.linalg.eigh(seen @ seen.T)
    turn = turn.flip(1)[:, :rank].float()
    share = float(energies[-rank:].sum() / energies.sum())
    return Solution(LowRank(up @ turn, turn.T @ down), solution.retained * share)


def weighted(matrix: Tensor, weighting: Weighting | None) -> Tensor:
    """matrix · S, for an S whose largest root is 1."""
    if weighting is None:
        return matrix
    root, basis = weighting.expand(*(tensor.to(matrix.device) for tensor in weighting.stored))
    peak = root.max()
    scaled = matrix * (root / peak)
    return scaled if basis is None else torch.cat([scaled, matrix @ (basis / peak)], 1)
