"""What is kept of one layer's inputs: their second moment as C ≈ diag(d) + L·Lᵀ, and the weighting made from it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from loragraft.deltas import Weighting

COLUMNS = 64
MIN_TOKENS = 32
"""A layer that saw fewer gets no weighting."""
MOST_SHRINKAGE = 8.0


@dataclass(frozen=True, eq=False)
class Statistic:
    """rms (in,) is the root of C's diagonal. L = diag(rms) · codes · diag(scales), with int8 codes (in, k).

    Divided by the RMS, every row of L has a norm of at most 1, so outlier channels cost the codes no precision.
    `samples` counts the separate inputs that the tokens came from: pictures at one timestep, or texts.
    """

    tokens: int
    samples: int
    rms: Tensor
    codes: Tensor | None = None
    scales: Tensor | None = None

    @classmethod
    def packed(cls, tokens: int, samples: int, rms: Tensor, basis: Tensor) -> Statistic:
        """From any L, of which the strongest COLUMNS directions are kept."""
        unit = basis / rms.clamp_min(1e-30)[:, None]
        unit /= torch.linalg.vector_norm(unit, dim=1, keepdim=True).clamp_min(1)
        if unit.shape[1] > (columns := min(COLUMNS, len(rms))):
            unit = unit @ torch.linalg.eigh((unit.T @ unit).double())[1][:, -columns:].float()
        scales = unit.abs().amax(0) / 127
        return cls(tokens, samples, rms, unit.div_(scales.clamp_min(1e-30)).round_().to(torch.int8), scales)

    def basis(self) -> Tensor | None:
        """L."""
        return None if self.codes is None or self.scales is None else self.codes * self.scales * self.rms[:, None]

    def merged(self, other: Statistic) -> Statistic:
        """The statistic of both one's rows and the other's. A sketch that only one has stands for both."""
        tokens, samples = self.tokens + other.tokens, self.samples + other.samples
        rms = torch.hypot(self.rms * (self.tokens / tokens) ** 0.5, other.rms * (other.tokens / tokens) ** 0.5)
        sketches = [(each.tokens, basis) for each in (self, other) if (basis := each.basis()) is not None]
        if not sketches:
            return Statistic(tokens, samples, rms)
        sketched = sum(count for count, _ in sketches)
        joined = torch.cat([basis * (count / sketched) ** 0.5 for count, basis in sketches], 1)
        return Statistic.packed(tokens, samples, rms, joined)

    @property
    def shrinkage(self) -> float:
        """How many medians of C's diagonal are added to it, so that what calibration never saw still counts.

        With fewer samples than the sketch has directions, most of those belong to one sample and mislead.
        """
        return min(MOST_SHRINKAGE, max(1.0, COLUMNS / self.samples))

    def weighting(self, kind: str, device: torch.device | None = None) -> Weighting | None:
        """S for "rms" or "covariance". The latter is the former if there is no sketch."""
        peak = float(self.rms.max())
        if self.tokens < MIN_TOKENS or not peak:
            return None
        rms = self.rms.to(device)
        if kind == "rms" or self.codes is None or self.scales is None:
            return Weighting(rms, source="rms")
        unit, squares = self.codes.to(device).float().mul_(self.scales.to(device)), (rms / peak).square()
        left = (1 - torch.linalg.vector_norm(unit, dim=1).square()).clamp_min(0)
        # Where most channels were silent, as after a ReLU on narrow data, the median is no floor at all.
        typical = torch.maximum(squares.median(), 0.01 * squares.mean())
        root = (squares * left + self.shrinkage * typical).sqrt() * peak
        return Weighting(root, unit.mul_(rms[:, None]), source="covariance")
