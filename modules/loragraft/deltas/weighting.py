"""What a layer's inputs look like, as far as compression cares."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Weighting:
    """A root S = [diag(root), basis] of the inputs' second moment: C ≈ S·Sᵀ = diag(root²) + basis·basisᵀ.

    root: (in,). basis: (in, k), or None for a diagonal C.
    source: what it was made from, for the report: "rms", "covariance", ...
    """

    root: Tensor
    basis: Tensor | None = None
    source: str = "rms"
