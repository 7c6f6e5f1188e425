"""What the solver is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from loragraft.deltas import LowRank, Term, Weighting


@dataclass(frozen=True, eq=False)
class Problem:
    """Approximate Σ terms at `rank` or less. The terms are bound, and may rest on any device.

    Without a weighting this is a plain SVD.
    """

    terms: Sequence[Term]
    weighting: Weighting | None
    rank: int
    device: torch.device

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.terms[0].shape

    @cached_property
    def max_rank(self) -> int:
        """The rank of the terms' factors, side by side."""
        return sum(term.max_rank for term in self.terms)

    @property
    def basis_width(self) -> int:
        return 0 if self.weighting is None or self.weighting.basis is None else self.weighting.basis.shape[1]


@dataclass(frozen=True, eq=False)
class Solution:
    """factors: with scale 1 and an orthonormal `up`, strongest first (roughly so, if they are bfloat16). They are on
        the problem's device, or on the CPU if they had to be made there. A zero delta has rank 0.
    retained: the share of ‖D·S‖² that they keep.
    exact: whether they are D itself, to within 1e-4 of its norm with and without the weighting.
    """

    factors: LowRank
    retained: float
    exact: bool = False
