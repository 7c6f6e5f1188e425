"""Subspace iteration on G = D·C·Dᵀ, for a stack of problems."""

from __future__ import annotations

import torch
from torch import Tensor

from loragraft.solver.moments import Moments
from loragraft.solver.products import Products
from loragraft.solver.tensors import wide_product

SEED = 0x10A6
MIN_ROUNDS, MAX_ROUNDS = 3, 16
SHIFTS = {torch.bfloat16: 2e-5, torch.float32: 1e-13}
"""Just above the rounding error of a Gram matrix, so that Cholesky succeeds on dependent columns too."""
RUN = 1536
BATCHED_FROM = 9
"""torch solves fewer triangular systems than this one by one, which takes three times as long."""


def iterate(deltas: Products, moments: Moments, width: int, tolerance: float) -> tuple[Tensor, Tensor]:
    """Bases (size, out, width) of G's leading subspaces, and each one's smallest pivot in its last orthonormalisation.

    A pivot near the root of the shift means that the basis is not orthonormal.

    Chebyshev's recurrence damps the spectrum below the weakest direction found so far. On flat spectra that halves the
    rounds of plain iteration, and it needs no oversampling, so a caller can do without an eigendecomposition.
    Each problem stops for itself. A round gains about a third of what the one before it did.
    """
    basis, _, pivots = _orthonormal(deltas.times(_noise(moments.spread(), width)))
    older = change = before = None
    running = torch.ones(len(basis), dtype=torch.bool, device=basis.device)
    for done in range(MAX_ROUNDS):
        image, energies = _multiply(deltas, moments, basis)
        centre = energies.amin(1)[:, None, None] / 2
        if done:  # a random basis says too little of where the spectrum is to be cut
            image.addcmul_(basis, centre.to(basis.dtype), value=-1)
        if older is not None and change is not None and done > 1:
            image.baddbmm_(older, (change * (centre / 2) * (centre / 2)).to(basis.dtype), alpha=-1)
        older = basis
        basis, change, latest = _orthonormal(image)
        del image
        if done >= MIN_ROUNDS:
            basis = torch.where(running[:, None, None], basis, older)
        pivots = torch.where(running, latest, pivots)
        running &= latest > 0
        if before is not None and done + 1 >= MIN_ROUNDS:
            running &= _still_gaining(energies, before, tolerance)
            if not running.any():
                break
        before = energies
    return basis, pivots


def _noise(spread: Tensor, width: int) -> Tensor:
    """The same noise for every problem, so that its place in a stack doesn't matter."""
    generator = torch.Generator(spread.device).manual_seed(SEED)
    return spread * torch.randn(spread.shape[1], width, generator=generator, dtype=spread.dtype, device=spread.device)


def _multiply(deltas: Products, moments: Moments, basis: Tensor) -> tuple[Tensor, Tensor]:
    """G·basis, and the energy that each column of the basis keeps."""
    image = deltas.times(moments.times(deltas.transposed_times(basis)))
    return image, torch.bmm(basis.mT, image).diagonal(dim1=1, dim2=2).float().clamp(min=0)


def _still_gaining(energies: Tensor, before: Tensor, tolerance: float) -> Tensor:
    """Whether a round added `tolerance` of the energy that is kept, or five times that of what is lost.

    An outlier's direction counts no more than a strong ordinary one, or its rounding would hide all the others.
    """
    capped = torch.minimum(energies, 32 * energies.median(1, keepdim=True).values)
    gain = (capped * ((energies + 1e-12) / (before + 1e-12)).log()).sum(1)
    kept = energies.sum(1)
    lost = torch.maximum(1 - kept, energies.amin(1) * (energies.shape[1] / 4))  # the difference may be all rounding
    return gain > tolerance * torch.minimum(kept, 5 * lost) + 1e-6 * capped.sum(1)


def _orthonormal(columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Shifted CholeskyQR: columns·change, the triangular `change`, and the smallest pivot."""
    half = columns.dtype == torch.bfloat16
    exact = columns if half else columns.double()
    gram = _gram(columns) if half else exact.mT @ exact
    diagonal = gram.diagonal(dim1=1, dim2=2)
    scales = torch.where(diagonal > 0, diagonal, 1).rsqrt()
    gram *= scales[:, :, None] * scales[:, None]
    diagonal += SHIFTS[columns.dtype]
    lower, failed = torch.linalg.cholesky_ex(gram)
    pivots = lower.diagonal(dim1=1, dim2=2).amin(1) * (failed == 0)
    change = _solved(lower, torch.diag_embed(scales), half).mT
    if not half:
        return (exact @ change).float(), change, pivots
    # Rounding `change` would mix strong directions into weak ones, so it is applied as two bfloat16 halves.
    high = change.bfloat16()
    return torch.bmm(columns, (change - high).bfloat16()).baddbmm_(columns, high), change, pivots


def _gram(columns: Tensor) -> Tensor:
    """In short runs. Tensor cores truncate as they add, so over 10,000 rows the error would pass the shift."""
    size, rows, width = columns.shape
    runs = next(count for count in range(-(-rows // RUN), 0, -1) if rows % count == 0)
    pieces = columns.view(size * runs, -1, width)
    grams = wide_product(pieces.mT, pieces)
    return grams if runs == 1 else grams.view(size, runs, width, width).sum(1)


def _solved(lower: Tensor, right: Tensor, batched: bool) -> Tensor:
    count = len(lower)
    if batched and count < BATCHED_FROM:
        lower, right = (each.repeat(-(-BATCHED_FROM // count), 1, 1) for each in (lower, right))
    return torch.linalg.solve_triangular(lower, right, upper=False)[:count]
