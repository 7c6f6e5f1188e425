"""What the solver is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from loragraft.deltas import LowRank, Term, Weighting


@dataclass(frozen=True, eq=False)
class Problem:
    """One layer's delta for the solver: approximate Σ terms at `rank` or less, working on `device`.

    The terms must not refer to the base weight (see `Term.bind`), and may be on any device. Without a weighting this
    is a plain SVD.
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
        return 0 if self.weighting is None else self.weighting.basis_width

    def nbytes(self) -> int:
        """The memory that its terms and its weighting hold."""
        weighting = () if self.weighting is None else self.weighting.stored
        return sum(tensor.nbytes for tensor in weighting) + sum(term.nbytes() for term in self.terms)


@dataclass(frozen=True, eq=False)
class Solution:
    """The solver's answer to one `Problem`.

    factors: with scale 1 and an orthonormal `up`, strongest first (roughly so, if they are bfloat16). They are on
        the problem's device, or on the CPU if they had to be made there. A zero delta has rank 0.
    retained: the share of ‖D·S‖² that they keep.
    exact: whether they are D itself, to within 1e-4 of its norm with and without the weighting.
    """

    factors: LowRank
    retained: float
    exact: bool = False
