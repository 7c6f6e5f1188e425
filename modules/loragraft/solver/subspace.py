"""Subspace iteration on G = D·C·Dᵀ, for a batch of problems."""

from __future__ import annotations

from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from loragraft.solver.delta_batch import DeltaBatch
from loragraft.solver.precision import bmm_float32
from loragraft.solver.second_moments import SecondMomentBatch

SEED = 0x10A6
MIN_ROUNDS, MAX_ROUNDS = 3, 16
SHIFTS = {torch.bfloat16: 2e-5, torch.float32: 1e-13}
"""Just above the rounding error of a Gram matrix, so that Cholesky succeeds on dependent columns too."""
DOMINATED = 0.93
"""A basis that keeps this share of the energy after the first rounds may be holding only outliers."""
TINY = 1e-30
GRAM_ROWS = 1536
"""About how many rows one bfloat16 product may sum over; see `_gram`."""
BATCHED_FROM = 9
"""torch solves fewer triangular systems than this one by one, which takes three times as long."""


def leading_subspaces(
    deltas: DeltaBatch, moments: SecondMomentBatch, width: int, tolerance: float, min_pivot: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Bases (size, out, width) of G's leading subspaces, and each one's smallest pivot in its last orthonormalisation.

    A pivot near the root of the shift means that the basis is not orthonormal. One that stays below `min_pivot` ends
    that problem's rounds.

    Chebyshev's recurrence damps the spectrum below the weakest direction found so far. On flat spectra that halves the
    rounds of plain iteration, and it needs no oversampling, so a caller can do without an eigendecomposition.
    Each problem stops for itself. A round gains about a third of what the one before it did.
    """

    def multiplied(basis: Tensor) -> Tensor:
        return deltas.times(moments.times(deltas.transposed_times(basis)))

    basis, first = _orthonormal(deltas.times(moments.sample(width, SEED)))
    basis, step = _orthonormal(multiplied(basis))  # a random basis can't tell where to cut the spectrum
    failed = first.failed | step.failed
    older: Tensor | None = None
    energies: Tensor | None = None
    del first
    # Launches cost more than the work in them, so the bookkeeping is done on the CPU.
    running = torch.ones(len(basis), dtype=torch.bool, device="cpu")
    pivots = torch.zeros(len(basis), device="cpu")
    for rounds in range(2, MAX_ROUNDS + 1):
        image = multiplied(basis)
        before, energies = energies, torch.bmm(basis.mT, image).diagonal(dim1=1, dim2=2).clamp(min=0)
        weakest = energies.amin(1).view(-1, 1, 1)
        image.addcmul_(basis, weakest, value=-1 / 2)
        if older is not None:
            image.baddbmm_(older, (step.change * weakest * weakest).to(basis.dtype), alpha=-1 / 16)
        older = basis
        basis, step = _orthonormal(image)
        del image
        failed |= step.failed
        if before is None:
            continue
        if not running.all():
            torch.where(running.to(basis.device)[:, None, None], basis, older, out=basis)
        now, then = torch.stack([energies, before]).float().cpu().numpy()
        pivots = torch.where(running, step.pivots(failed), pivots)
        gaining = torch.from_numpy(_still_gaining(now, then, tolerance, torch.finfo(basis.dtype).eps))
        if rounds == MIN_ROUNDS:  # early on, outliers leak into all directions and mask their gains
            running &= (gaining | torch.from_numpy(now.sum(1) > DOMINATED)) & (pivots > 0)
        else:
            running &= gaining & (pivots > min_pivot)
        if not running.any():
            break
    return basis, pivots


def _still_gaining(
    energies: NDArray[numpy.float32], before: NDArray[numpy.float32], tolerance: float, rounding: float
) -> NDArray[numpy.bool_]:
    """Whether a round added `tolerance` of the energy that is kept, or ten times that of what is lost.

    An outlier's direction counts no more than a strong ordinary one, or its rounding would hide all the others.
    Where that rounding hides what is lost, the weakest direction gives its scale.

    In numpy: torch spreads even so small a logarithm over all cores, and waiting for them can take longer than a round.
    """
    width = energies.shape[1]
    with numpy.errstate(all="ignore"):  # a failed problem's NaN compares false
        capped = numpy.minimum(energies, 32 * numpy.sort(energies)[:, (width - 1) // 2, None])
        gain = (capped * numpy.log((energies + 1e-12) / (before + 1e-12))).sum(1)
        kept = energies.sum(1)
        lost = numpy.maximum(1 - kept - rounding * energies.max(1), energies.min(1) * (width / 4))
        return numpy.greater(gain, tolerance * numpy.minimum(kept, 10 * lost) + 1e-6 * capped.sum(1))


class _CholeskyStep(NamedTuple):
    """One orthonormalisation: the triangular `change` that did it, and the Cholesky factor of the Gram matrix."""

    change: Tensor
    lower: Tensor
    failed: Tensor

    def pivots(self, failed: Tensor) -> Tensor:
        """On the CPU: the least share of its length that a column had beside the earlier ones; 0 after a failure."""
        shares = self.lower.diagonal(dim1=1, dim2=2) / torch.linalg.vector_norm(self.lower, dim=2)
        return shares.amin(1).cpu().float().masked_fill_(failed.cpu() != 0, 0)


def _orthonormal(columns: Tensor) -> tuple[Tensor, _CholeskyStep]:
    """Shifted CholeskyQR."""
    half = columns.dtype == torch.bfloat16
    exact = columns if half else columns.double()
    gram = _gram(columns) if half else exact.mT @ exact
    gram.diagonal(dim1=1, dim2=2).mul_(1 + SHIFTS[columns.dtype]).add_(TINY)
    lower, failed = torch.linalg.cholesky_ex(gram)
    step = _CholeskyStep(_inverse(lower, half).mT, lower, failed)
    if not half:
        return (exact @ step.change).float(), step
    # Rounding the change would mix strong directions into weak ones, so it is applied as two bfloat16 halves.
    high = step.change.bfloat16()
    return torch.bmm(columns, (step.change - high).bfloat16()).baddbmm_(columns, high), step


def _gram(columns: Tensor) -> Tensor:
    """In short runs. Tensor cores truncate as they add, so over 10,000 rows the error would pass the shift."""
    size, rows, width = columns.shape
    runs = next(count for count in range(-(-rows // GRAM_ROWS), 0, -1) if rows % count == 0)
    pieces = columns.view(size * runs, -1, width)
    grams = bmm_float32(pieces.mT, pieces)
    return grams if runs == 1 else grams.view(size, runs, width, width).sum(1)


def _inverse(lower: Tensor, batched: bool) -> Tensor:
    count = len(lower)
    if batched and count < BATCHED_FROM:
        lower = lower.repeat(-(-BATCHED_FROM // count), 1, 1)
    eye = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, eye, upper=False)[:count]
