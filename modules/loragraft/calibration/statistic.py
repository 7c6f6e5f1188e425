"""What is kept of one layer's inputs: their second moment as C ≈ diag(d) + L·Lᵀ, and the weighting made from it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from loragraft.deltas import Weighting

COLUMNS = 64
MIN_TOKENS = 32
"""A layer that saw fewer gets no weighting."""
SHRINKAGE = 2.0
"""This many medians of C's diagonal are added to it, so that what calibration never saw still counts."""


@dataclass(frozen=True, eq=False)
class Statistic:
    """rms (in,) is the root of C's diagonal. L = diag(rms) · codes · diag(scales), with int8 codes (in, k).

    Divided by the RMS, every row of L has a norm of at most 1, so outlier channels cost the codes no precision.
    """

    tokens: int
    rms: Tensor
    codes: Tensor | None = None
    scales: Tensor | None = None

    @classmethod
    def packed(cls, tokens: int, rms: Tensor, basis: Tensor) -> Statistic:
        """From any L, of which the strongest COLUMNS directions are kept."""
        unit = basis / rms.clamp_min(1e-30)[:, None]
        unit /= torch.linalg.vector_norm(unit, dim=1, keepdim=True).clamp_min(1)
        # L is turned so that its columns are orthogonal against the diagonal: `weighting` then takes them one by one.
        relative = _relative(rms)
        against = unit * (relative / _diagonal_root(relative, unit))[:, None]
        turn = torch.linalg.eigh((against.T @ against).double())[1].flip(1)[:, : min(COLUMNS, len(rms))]
        unit = unit @ turn.float()
        scales = unit.abs().amax(0) / 127
        return cls(tokens, rms, unit.div_(scales.clamp_min(1e-30)).round_().to(torch.int8), scales)

    def basis(self) -> Tensor | None:
        """L."""
        return None if self.codes is None or self.scales is None else self.codes * self.scales * self.rms[:, None]

    def merged(self, other: Statistic) -> Statistic:
        """The statistic of both one's rows and the other's. A sketch that only one has stands for both."""
        tokens = self.tokens + other.tokens
        rms = torch.hypot(self.rms * (self.tokens / tokens) ** 0.5, other.rms * (other.tokens / tokens) ** 0.5)
        sketches = [(each.tokens, basis) for each in (self, other) if (basis := each.basis()) is not None]
        if not sketches:
            return Statistic(tokens, rms)
        sketched = sum(count for count, _ in sketches)
        return Statistic.packed(tokens, rms, torch.cat([b * (count / sketched) ** 0.5 for count, b in sketches], 1))

    def weighting(self, kind: str, device: torch.device | None = None) -> Weighting | None:
        """S for "rms" or "covariance". The latter is the former if there is no sketch."""
        peak = float(self.rms.max())
        if self.tokens < MIN_TOKENS or not peak:
            return None
        rms = self.rms.to(device)
        if kind == "rms" or self.codes is None or self.scales is None:
            return Weighting(rms, source="rms")
        unit, relative = self.codes.to(device) * self.scales.to(device), rms / peak
        root = _diagonal_root(relative, unit)
        basis = unit.mul_(relative[:, None])
        # The strongest directions are the most particular to the few pictures seen. A direction that stands e times
        # above the diagonal counts as 2(√(1 + e) − 1): weak ones stay as they are, and all keep their order.
        excess = torch.linalg.vector_norm(basis / root[:, None], dim=0).square()
        tempered = (2 / (1 + (1 + excess).sqrt())).sqrt()
        return Weighting(root * peak, basis.mul_(tempered * peak), source="covariance")


def _relative(rms: Tensor) -> Tensor:
    return rms / rms.max().clamp_min(1e-30)


def _diagonal_root(relative: Tensor, unit: Tensor) -> Tensor:
    """√(d + shrinkage), for an RMS whose largest is 1."""
    squares = relative.square()
    left = (1 - torch.linalg.vector_norm(unit, dim=1).square()).clamp_min(0)
    # Where most channels were silent, as after a ReLU on narrow data, the median is no floor at all.
    typical = torch.maximum(squares.median(), 0.01 * squares.mean()).clamp_min(1e-30)
    return (squares * left + SHRINKAGE * typical).sqrt()
