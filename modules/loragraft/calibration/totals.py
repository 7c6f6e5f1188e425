"""From each tap's rows to its statistic: the meters, the sums that they add to, and what those come to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import torch
from torch import Tensor

from loragraft.calibration import schedule, sketch
from loragraft.calibration.glance import Glance, Layout, layout_of
from loragraft.calibration.statistic import Statistic
from loragraft.calibration.sums import CPU, Sums, Transfer
from loragraft.calibration.tap import Tap
from loragraft.calibration.vectors import Vectors


class Totals:
    def __init__(self, sketched: bool) -> None:
        self.vectors = Vectors()
        self._sketched = sketched
        self._sums: Sums[Tap] = Sums()
        self._meters: dict[tuple[int, torch.device, torch.dtype, bool], sketch.Meter | sketch.KernelMeter] = {}
        self._glances: dict[Layout, Glance] = {}
        self._probes: dict[tuple[int, torch.dtype], Tensor] = {}

    def has_room(self, device: torch.device) -> bool:
        if not (room := self._sums.has_room(device)):
            self._meters = {place: meter for place, meter in self._meters.items() if place[1] != device}
            self._glances = {layout: glance for layout, glance in self._glances.items() if layout[2] != device}
        return room

    def glance(self, tap: Tap, x: Tensor, turn: int) -> bool:
        """The short way of a sampling capture, which also sets the tap's share. False if `x` can't take it."""
        if (layout := layout_of(tap, x)) is None:
            return False
        device = layout[2]
        if (glance := self._glances.get(layout)) is None:
            if not (self._sketched and sketch.suits_kernels(x) and self.has_room(device)):
                return False
            meter = self._meter(tap.width, device, x.dtype, fused=True)
            assert isinstance(meter, sketch.KernelMeter)
            glance = self._glances[layout] = Glance(meter, x)
        tap.share = glance.share
        if schedule.threshold(turn) < glance.share:
            if (total := self._sums.on(tap, device)) is None:
                total = self._sums.begin(tap, device, sketch.sums_length(tap.width, sketched=True))
            if total is None:
                return False
            glance.look(tap, x, total, turn)
        return True

    def add(self, tap: Tap, rows: Tensor, often: bool) -> None:
        total = self._sums.on(tap, rows.device)
        part = self._measure(rows, total)
        if total is None:
            self._sums.take(tap, part, often)

    def rehearse(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        """Make the kernels, streams and meters whose first use would stall a step. Call it before any `add`."""
        try:
            if self.has_room(device):
                torch.cuda.Stream(device)
                blank = torch.zeros(schedule.pace(4096, True)[1], width, device=device, dtype=dtype)
                Transfer(torch.cat([blank[0], blank[1]]))
                for rows in (blank, blank[::3]):
                    self._measure(rows, self._measure(rows, None))
        finally:  # room is asked for again when the model runs: an offloaded one isn't on its device yet
            self._sums = Sums()

    def vacate(self, device: torch.device) -> None:
        self._meters.clear()
        self._glances.clear()
        with torch.inference_mode():  # in which the sums were made
            self._sums.vacate(device)

    def snapshot(self, keys: Mapping[Tap, list[str]]) -> Callable[[], dict[str, Statistic]]:
        """Each tap's statistic under its `keys`, as a function that does the slow part, on any thread."""
        return partial(_statistics, self._sums.snapshot(), self.vectors.snapshot(), keys, self._sketched)

    def _measure(self, rows: Tensor, total: Tensor | None) -> Tensor:
        fused = self._sketched and rows.shape[0] <= sketch.KERNEL_ROWS and sketch.suits_kernels(rows)
        dtype = rows.dtype if fused else sketch.working_dtype(rows)
        meter = self._meter(rows.shape[1], rows.device, dtype, fused)
        return meter.measure(rows if rows.dtype == dtype else rows.to(dtype), total)

    def _meter(
        self, width: int, device: torch.device, dtype: torch.dtype, fused: bool
    ) -> sketch.Meter | sketch.KernelMeter:
        if (meter := self._meters.get(place := (width, device, dtype, fused))) is None:
            if self._sketched and (width, dtype) not in self._probes:
                self._probes[width, dtype] = sketch.probes(width).to(dtype)
            if fused:
                meter = sketch.KernelMeter(self._probes[width, dtype], device)
            else:
                meter = sketch.Meter(self._probes.get((width, dtype)), width, device)
            if self.has_room(device):
                self._meters[place] = meter
        return meter


def _statistics(
    totals: Iterator[tuple[Tap, Tensor]],
    vectors: Callable[[], dict[Tap, Tensor]],
    keys: Mapping[Tap, list[str]],
    sketched: bool,
) -> dict[str, Statistic]:
    statistics: dict[str, Statistic] = {}
    probes = cache(lambda width: sketch.probes(width) if sketched else None)
    rows = {tap: its for tap, its in vectors().items() if tap in keys}  # the others have since found a leader

    def note(tap: Tap, parts: list[Tensor]) -> None:
        if tap in rows:
            parts.append(sketch.Meter(probes(tap.width), tap.width, CPU).measure(rows.pop(tap)))
        statistic = sketch.summarize(sum(parts[1:], parts[0]), tap.width, tap.samples, probes(tap.width))
        if statistic is not None:
            statistics.update(dict.fromkeys(keys[tap], statistic))

    for tap, sums in totals:
        note(tap, [sums])
    for tap in list(rows):
        note(tap, [])
    return statistics
