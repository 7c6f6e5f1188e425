"""What a layer's inputs look like, as far as compression cares."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor


class Weighting:
    """A root S = [diag(root), basis] of the inputs' second moment: C ≈ S·Sᵀ = diag(root²) + basis·basisᵀ.

    root: (in,). basis: (in, k), or None for a diagonal C.
    source: what it was made from, for the report: "rms", "covariance", ...
    stored: the tensors that it holds, from which `expand` makes root and basis.
    """

    def __init__(self, root: Tensor, basis: Tensor | None = None, source: str = "rms") -> None:
        self.stored: tuple[Tensor, ...] = (root,) if basis is None else (root, basis)
        self.source = source

    @staticmethod
    def expand(*stored: Tensor) -> tuple[Tensor, Tensor | None]:
        """Root and basis, of one weighting or of a stack of them."""
        return stored[0], stored[1] if len(stored) > 1 else None

    @property
    def root(self) -> Tensor:
        return self._expanded[0]

    @property
    def basis(self) -> Tensor | None:
        return self._expanded[1]

    @property
    def channels(self) -> int:
        return len(self.stored[0])

    @property
    def basis_width(self) -> int:
        return self.stored[1].shape[1] if len(self.stored) > 1 else 0

    @cached_property
    def _expanded(self) -> tuple[Tensor, Tensor | None]:
        return self.expand(*self.stored)


class SketchWeighting(Weighting):
    """A calibration's sketch, still in 8 bits. The solver expands a whole batch of them on its own device.

    basis = diag(rms) · codes · diag(scales). The root is what that leaves of the diagonal, plus `shrinkage` medians.
    """

    def __init__(self, rms: Tensor, codes: Tensor, scales: Tensor, shrinkage: float, source: str) -> None:
        self.stored = rms, codes, scales, rms.new_tensor([shrinkage])
        self.source = source

    @staticmethod
    def expand(*stored: Tensor) -> tuple[Tensor, Tensor | None]:
        rms, codes, scales, shrinkage = stored
        unit = codes.float().mul_(scales.unsqueeze(-2))
        peak = rms.amax(-1, keepdim=True)
        squares = (rms / peak).square()
        unexplained = (1 - torch.linalg.vector_norm(unit, dim=-1).square()).clamp_min(0)
        # By sorting: on a GPU, `median` along an axis fails under `torch.use_deterministic_algorithms`.
        median = squares.sort().values[..., (rms.shape[-1] - 1) // 2, None]
        # Where most channels were silent, as after a ReLU on narrow data, the median is no floor at all.
        typical = torch.maximum(median, 0.01 * squares.mean(-1, keepdim=True))
        return (squares * unexplained + shrinkage * typical).sqrt() * peak, unit.mul_(rms.unsqueeze(-1))
