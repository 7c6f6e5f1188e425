"""The one-pass sums of a layer's input rows x, and the statistic that they come to.

Sums are one flat float32 vector, so that adding two is one kernel: Σ (xΩ)ᵀx as (columns, width), then Σ x², then the
number of rows. Ω is fixed, so sums from any devices add.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from loragraft.calibration.statistics import COLUMNS, Statistic
from loragraft.kernels import devices
from loragraft.solver.precision import supports_out_dtype

KERNEL_ROWS = 2048
"""An automatic capture takes no more from one call. Beyond, the products outweigh their launches."""


def projection(width: int) -> Tensor:
    """Ω (width, COLUMNS): signs from a hash, which touches no RNG, and small enough that xΩ can't overflow float16."""
    bits = numpy.frombuffer(hashlib.shake_128(b"loragraft sketch").digest(width * COLUMNS // 8), numpy.uint8)
    signs = torch.from_numpy(numpy.unpackbits(bits)).view(width, COLUMNS).float().mul_(2).sub_(1)
    return signs.mul_(2.0 ** -(width - 1).bit_length())


def sums_length(width: int, sketched: bool) -> int:
    return width * (COLUMNS * sketched + 1) + 1


def working_dtype(rows: Tensor) -> torch.dtype:
    """16-bit rows stay so where their product can come out in float32: no copy is made, and tensor cores do it."""
    halved = rows.is_cuda and rows.dtype in (torch.bfloat16, torch.float16)
    return rows.dtype if halved and supports_out_dtype(rows.device, rows.dtype) else torch.float32


def suits_kernels(x: Tensor) -> bool:
    return x.dtype in (torch.bfloat16, torch.float16) and devices.runs_kernels(x.device, x.dtype)


class TorchSummer:
    """Computes the sums with torch, for an accumulator's rows of one width, device and working dtype.

    Its scratch buffers are made once, since each call into torch holds up a step.
    """

    def __init__(self, omega: Tensor | None, width: int, device: torch.device) -> None:
        self._omega = None if omega is None else omega.to(device, non_blocking=device.type == "cuda")
        self._sums = torch.empty(sums_length(width, omega is not None), dtype=torch.float32, device=device)
        self._sketch = self._sums[: -width - 1].view(-1, width)
        self._squares, self._count = self._sums[-width - 1 : -1], self._sums[-1]
        self._zero = self._sums.new_zeros(())
        self._counted = -1

    def add(self, rows: Tensor, into: Tensor | None = None) -> Tensor:
        """The sums of `rows` (n, width), added to `into` if it is given; zeros if any is NaN or Inf.

        Nothing here waits for the device.
        """
        if self._counted != rows.shape[0]:
            self._count.fill_(rows.shape[0])
            self._counted = rows.shape[0]
        torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32, out=self._squares).square_()
        if self._omega is not None:
            projected = torch.mm(rows, self._omega).T
            if rows.dtype == torch.float32:
                torch.mm(projected, rows, out=self._sketch)
            else:
                torch.mm(projected, rows, out_dtype=torch.float32, out=self._sketch)
        # Ω is so small that the sketch is finite wherever the squares' total is. NaN compares false.
        sums = torch.where(self._squares.sum() < math.inf, self._sums, self._zero)
        return sums if into is None else into.add_(sums)


class KernelSummer:
    """Computes the same sums as `TorchSummer` with two Triton kernels, for up to KERNEL_ROWS 16-bit rows."""

    def __init__(self, omega: Tensor, device: torch.device) -> None:
        from loragraft.kernels import launch, sketch

        self._sketching = launch.Sketching
        self._omega = omega.to(device, non_blocking=device.type == "cuda")
        self._projected = self._omega.new_empty((KERNEL_ROWS, COLUMNS))
        self._sizes = self._omega.new_empty(sketch.BLOCKS.value, dtype=torch.float32)

    def add(self, rows: Tensor, into: Tensor | None = None) -> Tensor:
        if into is None:
            into = self._sizes.new_zeros(sums_length(rows.shape[1], sketched=True))
        self.prepared(len(rows), *rows.stride())(into, rows, 0)
        return into

    def prepared(self, count: int, row_stride: int, channel_stride: int) -> Callable[[Tensor, Tensor, int], None]:
        """A quicker `add` for many inputs of one layout; see `launch.Sketching`."""
        return self._sketching(self._omega, self._projected, self._sizes, count, (row_stride, channel_stride))


def summarize(sums: Tensor, width: int, samples: int, omega: Tensor | None) -> Statistic | None:
    """The statistic of sums on the CPU; None if they hold no row, or have overflowed."""
    tokens = float(sums[-1])
    if not tokens or not math.isfinite(sums.sum(dtype=torch.float64)):
        return None
    rms = (sums[-width - 1 : -1] / tokens).sqrt()
    if omega is None:
        return Statistic(round(tokens), samples, rms)
    basis = _nystrom(sums[: -width - 1].view(COLUMNS, width) / tokens, omega)
    return Statistic.packed(round(tokens), samples, rms, basis)


def _nystrom(sketch: Tensor, omega: Tensor) -> Tensor:
    """L (width, COLUMNS) with L·Lᵀ = Y (ΩᵀY)⁺ Yᵀ ≈ C, from Yᵀ = (CΩ)ᵀ."""
    core = (sketch @ omega).double()
    values, vectors = torch.linalg.eigh((core + core.T) / 2)
    # The core is symmetric but for rounding, so its asymmetry tells how much there was, whatever the dtype or device.
    noise = max(float((core - core.T).norm()) / 4, 1e-6 * float(values[-1]), 1e-70)
    inverse_root = torch.where(values > noise, (values + noise).rsqrt(), 0.0)
    return sketch.T @ (vectors * inverse_root).float()
