"""A batch of second moments C = diag(root²) + basis·basisᵀ."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from loragraft.deltas import Weighting
from loragraft.solver.delta_batch import DeltaBatch
from loragraft.solver.precision import bmm_float32
from loragraft.solver.problem import Problem
from loragraft.solver.upload import upload_stacked


class SecondMomentBatch:
    """The second moments of the layers' inputs, by which subspace iteration weights a `DeltaBatch`.

    Each is scaled so that ‖D·S‖² is 1. That changes no answer, and keeps products in range.
    `energy` is ‖D·S‖² before that, for an S whose largest entry is 1: 0 where the weighting sees nothing of D.
    """

    def __init__(
        self, problems: Sequence[Problem], deltas: DeltaBatch, size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        root, basis = _stacked(problems, size, dtype, device)
        peak = root.abs().amax(1) if basis is None else torch.maximum(root.abs().amax(1), basis.abs().amax((1, 2)))
        _divide(root, basis, peak)
        self.energy = (deltas.column_energies() * root.square()).sum(1)
        if basis is not None:
            self.energy += torch.linalg.vector_norm(deltas.times(basis), dim=(1, 2), dtype=torch.float32).square()
        _divide(root, basis, self.energy.sqrt())
        self._squares, self._basis = root.square(), basis
        self._diagonal = self._squares.to(dtype)[:, :, None]

    def times(self, x: Tensor) -> Tensor:
        """C·x, for x (size, in, k), which is overwritten."""
        if self._basis is None:
            return x.mul_(self._diagonal)
        along = torch.bmm(self._basis.mT, x)
        return x.mul_(self._diagonal).baddbmm_(self._basis, along)

    def sample(self, count: int, seed: int) -> Tensor:
        """Random inputs with these moments: (size, in, count). The noise is the same in every place."""
        like, width = self._diagonal, 0 if self._basis is None else self._basis.shape[2]
        generator = torch.Generator(like.device).manual_seed(seed)
        noise = torch.randn(like.shape[1] + width, count, generator=generator, dtype=like.dtype, device=like.device)
        inputs = like.sqrt() * noise[width:]
        if self._basis is not None:
            inputs.baddbmm_(self._basis, noise[:width].expand(len(inputs), -1, -1))
        return inputs

    def energies(self, x: Tensor, rounded: Tensor) -> Tensor:
        """The diagonal of xᵀ·C·x, for a float32 x, which is overwritten, and its copy in the batch's dtype."""
        energies = torch.bmm(self._squares[:, None], x.square_())[:, 0]
        if self._basis is not None:
            energies += bmm_float32(self._basis.mT, rounded).square_().sum(1)
        return energies

    def gram(self, x: Tensor) -> Tensor:
        """xᵀ·C·x in float64, which can hold the squares of all that float32 can tell apart."""
        wide = x.double()
        gram = wide.mT @ (wide * self._squares[:, :, None])
        if self._basis is not None:
            along = self._basis.double().mT @ wide
            gram += along.mT @ along
        return gram


def _stacked(
    problems: Sequence[Problem], size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """The problems' roots in float32 and their bases in `dtype`, as new tensors."""
    even = Weighting(torch.ones(problems[0].shape[1], dtype=torch.float32, device=device))
    weightings = [problem.weighting or even for problem in problems]
    columns = zip(*(weighting.stored for weighting in weightings), strict=False)  # an empty basis is as none
    root, basis = weightings[0].expand(*(upload_stacked(column, device, size) for column in columns))
    return root.float(), basis.to(dtype) if basis is not None and problems[0].basis_width else None


def _divide(root: Tensor, basis: Tensor | None, sizes: Tensor) -> None:
    sizes = torch.where(sizes == 0, 1, sizes)
    root /= sizes[:, None]
    if basis is not None:
        basis /= sizes[:, None, None]
