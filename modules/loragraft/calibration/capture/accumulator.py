"""From a call's rows to its layer's running sums, and from those to the statistics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from loragraft.calibration.capture import schedule, sketch
from loragraft.calibration.capture.buffers import CPU, HostCopy, SumBuffers
from loragraft.calibration.capture.inputs import LayerInput, samples_in, version_of
from loragraft.calibration.statistics import Statistic

SMALL_ROWS = 4
"""An input of up to this many rows is small."""
Layout = tuple[torch.Size, torch.dtype, torch.device, int]
SentBatch = tuple[list[LayerInput], list[int], HostCopy]
"""Many small inputs end to end, with the layer and the size of each."""


class Accumulator:
    """Adds a capture's rows to each layer's running sums, with the summer that suits them, and gives the statistics."""

    def __init__(self, sketched: bool) -> None:
        self.small_inputs = SmallInputs()
        self._sketched = sketched
        self._buffers: SumBuffers[LayerInput] = SumBuffers()
        self._summers: dict[tuple[int, torch.device, torch.dtype, bool], sketch.TorchSummer | sketch.KernelSummer] = {}
        self._strided: dict[Layout, StridedSummer] = {}
        self._projections: dict[tuple[int, torch.dtype], Tensor] = {}

    def has_room(self, device: torch.device) -> bool:
        """Whether the device may hold sums. If not, the summers' scratch buffers there are let go too."""
        room = self._buffers.has_room(device)
        if not room:
            self._summers = {place: summer for place, summer in self._summers.items() if place[1] != device}
            self._strided = {layout: strided for layout, strided in self._strided.items() if layout[2] != device}
        return room

    def add_strided(self, source: LayerInput, x: Tensor, call: int) -> bool:
        """An automatic capture's fast path, which also sets the layer's rate. False if `x` has to go through `add`."""
        layout = layout_of(source, x)
        if layout is None:
            return False
        device = layout[2]
        strided = self._strided.get(layout)
        if strided is None:
            if not (self._sketched and sketch.suits_kernels(x)):
                return False
            summer = self._summer(source.width, device, x.dtype, kernels=True)
            assert isinstance(summer, sketch.KernelSummer)
            strided = StridedSummer(summer, x)
            if self.has_room(device):
                self._strided[layout] = strided
        source.rate = strided.rate
        if schedule.threshold(call) < strided.rate:
            length = sketch.sums_length(source.width, sketched=True)
            buffer = self._buffers.get(source, device)
            if buffer is None:
                buffer = self._buffers.allocate(source, device, length)
            if buffer is not None:
                strided.add(source, x, buffer, call)
                return True
            with torch.inference_mode():  # the same rows and kernels, so that offloading changes no statistic
                part = torch.zeros(length, dtype=torch.float32, device=device)
                strided.add(source, x, part, call)
                self._buffers.adopt(source, part, often=False)
        return True

    def add(self, source: LayerInput, rows: Tensor, often: bool) -> None:
        buffer = self._buffers.get(source, rows.device)
        part = self._sum_rows(rows, buffer)
        if buffer is None:
            self._buffers.adopt(source, part, often)

    def warm_up(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        """Make the kernels, streams and summers whose first use would stall a step. Call it before any `add`."""
        try:
            if self.has_room(device):
                torch.cuda.Stream(device)
                blank = torch.zeros(schedule.sampling_plan(4096, True)[1], width, device=device, dtype=dtype)
                HostCopy(torch.cat([blank[0], blank[1]]))
                for rows in (blank, blank[::3]):
                    self._sum_rows(rows, self._sum_rows(rows, None))
        finally:  # room is asked for again when the model runs: an offloaded one isn't on its device yet
            self._buffers = SumBuffers()

    def evict(self, device: torch.device) -> None:
        self._summers.clear()
        self._strided.clear()
        with torch.inference_mode():  # in which the sums were made
            self._buffers.evict(device)

    def snapshot(self, keys: Mapping[LayerInput, list[str]]) -> Callable[[], dict[str, Statistic]]:
        """Each layer's statistic under its `keys`, as a function that does the slow part, on any thread."""
        return partial(_statistics, self._buffers.snapshot(), self.small_inputs.snapshot(), keys, self._sketched)

    def _sum_rows(self, rows: Tensor, buffer: Tensor | None) -> Tensor:
        kernels = self._sketched and rows.shape[0] <= sketch.KERNEL_ROWS and sketch.suits_kernels(rows)
        dtype = rows.dtype if kernels else sketch.working_dtype(rows)
        summer = self._summer(rows.shape[1], rows.device, dtype, kernels)
        return summer.add(rows if rows.dtype == dtype else rows.to(dtype), buffer)

    def _summer(
        self, width: int, device: torch.device, dtype: torch.dtype, kernels: bool
    ) -> sketch.TorchSummer | sketch.KernelSummer:
        place = (width, device, dtype, kernels)
        summer = self._summers.get(place)
        if summer is None:
            if self._sketched and (width, dtype) not in self._projections:
                self._projections[width, dtype] = sketch.projection(width).to(dtype)
            if kernels:
                summer = sketch.KernelSummer(self._projections[width, dtype], device)
            else:
                summer = sketch.TorchSummer(self._projections.get((width, dtype)), width, device)
            if self.has_room(device):
                self._summers[place] = summer
        return summer


def _statistics(
    all_sums: Iterator[tuple[LayerInput, Tensor]],
    small_inputs: Callable[[], dict[LayerInput, Tensor]],
    keys: Mapping[LayerInput, list[str]],
    sketched: bool,
) -> dict[str, Statistic]:
    statistics: dict[str, Statistic] = {}
    omega = cache(lambda width: sketch.projection(width) if sketched else None)
    # A layer that is not in `keys` has since been found to share another's input.
    rows = {source: its for source, its in small_inputs().items() if source in keys}

    def summarize(source: LayerInput, parts: list[Tensor]) -> None:
        if source in rows:
            parts.append(sketch.TorchSummer(omega(source.width), source.width, CPU).add(rows.pop(source)))
        statistic = sketch.summarize(sum(parts[1:], parts[0]), source.width, source.samples, omega(source.width))
        if statistic is not None:
            statistics.update(dict.fromkeys(keys[source], statistic))

    for source, sums in all_sums:
        summarize(source, [sums])
    for source in list(rows):
        summarize(source, [])
    return statistics


def layout_of(source: LayerInput, x: Tensor) -> Layout | None:
    """All that a `StridedSummer` depends on. None unless the rows lie end to end, as the layer reads them."""
    if not source.shareable or type(x) is not Tensor or x.is_nested or not x.is_contiguous():
        return None
    shape = x.shape
    if len(shape) < 2 or shape[-1] != source.width or 0 in shape:
        return None
    return shape, x.dtype, x.device, x.data_ptr() % 16  # Triton compiles for an alignment


class StridedSummer:
    """A kernel launch that an accumulator prepares once for all inputs of one layout.

    It reads every `stride`-th row in place, from a start that moves with the call. That spares the calls into torch
    that slicing would take.
    """

    def __init__(self, summer: sketch.KernelSummer, x: Tensor) -> None:
        width = x.shape[-1]
        rows = x.numel() // width
        self.rate, limit = schedule.sampling_plan(rows, not x.is_cpu)
        self._stride = -(-rows // limit)
        count = rows // self._stride
        self._samples = samples_in(count, len(x))
        self._add = summer.prepared(count, self._stride * width, 1)

    def add(self, source: LayerInput, x: Tensor, into: Tensor, call: int) -> None:
        self._add(into, x, call % self._stride)
        source.samples += self._samples


def is_small(source: LayerInput, x: Tensor) -> bool:
    return (
        source.shareable
        and not x.is_nested
        and 0 < x.numel() <= SMALL_ROWS * source.width
        and x.shape[-1:] == (source.width,)
    )


def _can_keep_uncopied(source: LayerInput, x: Tensor) -> bool:
    """An inference tensor or a graph's buffer would not show a change in place, and a view may keep much alive."""
    plain = type(x) is Tensor and x._base is None and not (x.is_inference() or x.requires_grad)
    return plain and not (source.compiled or source.overwritten)


class SmallInputs:
    """An accumulator's inputs of a few rows, as to modulation layers.

    Every call is needed, and a kernel launch for each would cost too much. So they are copied to the host in batches,
    and summed there at the end.
    """

    def __init__(self) -> None:
        self.device = CPU  # of the latest input
        self._waiting: list[tuple[LayerInput, Tensor, int]] = []
        self._sent: list[SentBatch] = []

    def put(self, source: LayerInput, x: Tensor) -> None:
        """Until the next `send`, `x` itself is kept where it can be."""
        self.device = x.device
        kept = x if _can_keep_uncopied(source, x) else x.detach().clone()
        self._waiting.append((source, kept, version_of(kept)))

    def send(self) -> None:
        """Start them on their way to the host, in one copy for each device and dtype.

        An input that has been changed in place since is dropped, and that layer's later ones are copied at once.
        """
        waiting, self._waiting = self._waiting, []
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[LayerInput, Tensor]]] = defaultdict(list)
        for source, x, version in waiting:
            if version_of(x) == version:
                groups[x.device, x.dtype].append((source, x))
            else:
                source.overwritten = True
        for group in groups.values():
            if self._sent:
                self._sent[-1][2].unpin()
            transfer = HostCopy(torch.cat([x.reshape(-1) for _, x in group]))
            self._sent.append(([source for source, _ in group], [x.numel() for _, x in group], transfer))
            for source, x in group:
                source.samples += source.reader.items(x)

    def arrived(self) -> dict[LayerInput, list[bytes]]:
        """The bytes of each layer's calls, without waiting: those still on their way are empty."""
        calls: dict[LayerInput, list[bytes]] = defaultdict(list)
        for sources, sizes, transfer in self._sent:
            raw = [b""] * len(sources)
            if transfer.arrived():
                raw = [call.view(torch.uint8).numpy().tobytes() for call in transfer.wait().split(sizes)]
            for source, call in zip(sources, raw, strict=True):
                calls[source].append(call)
        return calls

    def snapshot(self) -> Callable[[], dict[LayerInput, Tensor]]:
        """Each layer's rows from its finite calls, as a function that does the slow part, on any thread."""
        return partial(_rows, tuple(self._sent))


def _rows(batches: Sequence[SentBatch]) -> dict[LayerInput, Tensor]:
    calls: dict[LayerInput, list[Tensor]] = defaultdict(list)
    for sources, sizes, transfer in batches:
        values = transfer.wait().float()
        finite = bool(values.square().sum().isfinite())
        for source, call in zip(sources, values.split(sizes), strict=True):
            if finite or call.square().sum().isfinite():
                calls[source].append(call)
    return {source: torch.cat(values).view(-1, source.width) for source, values in calls.items()}
