"""A look through the kernels at inputs of one layout, worked out once: on a fast card each call into torch counts."""

from __future__ import annotations

import torch
from torch import Tensor

from loragraft.calibration import schedule
from loragraft.calibration.sketch import KernelMeter
from loragraft.calibration.tap import Tap, samples_in

Layout = tuple[torch.Size, torch.dtype, torch.device, int]


def layout_of(tap: Tap, x: Tensor) -> Layout | None:
    """All that a glance depends on. None unless the rows lie end to end, as the layer reads them."""
    if not tap.shareable or type(x) is not Tensor or x.is_nested or not x.is_contiguous():
        return None
    shape = x.shape
    if len(shape) < 2 or shape[-1] != tap.width or 0 in shape:
        return None
    return shape, x.dtype, x.device, x.data_ptr() % 16  # Triton compiles for an alignment


class Glance:
    """It reads every `stride`-th row where it lies, from a start that moves with the turn."""

    def __init__(self, meter: KernelMeter, x: Tensor) -> None:
        width = x.shape[-1]
        rows = x.numel() // width
        self.share, limit = schedule.pace(rows, not x.is_cpu)
        self._stride = -(-rows // limit)
        count = rows // self._stride
        self._samples = samples_in(count, len(x))
        self._add = meter.prepared(count, self._stride * width, 1)

    def look(self, tap: Tap, x: Tensor, total: Tensor, turn: int) -> None:
        self._add(total, x, turn % self._stride)
        tap.samples += self._samples
