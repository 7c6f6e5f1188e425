"""Summing the layers' inputs while the model runs. It changes no result, and never waits for a device."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loragraft.calibration import schedule, sketch
from loragraft.calibration.record import layer_key
from loragraft.calibration.statistic import Statistic
from loragraft.calibration.sums import CPU, Sums, Transfer
from loragraft.calibration.tap import Tap, view_of
from loragraft.calibration.watch import watch_input, watch_timestep

if TYPE_CHECKING:
    from loragraft.layers.base import Layer
    from loragraft.layers.discovery import Model

log = logging.getLogger("loragraft")
FEW_ROWS, HELD_ROWS = 4, 48
"""Inputs of a few rows, as to modulation layers, are all needed. They are only copied, and summed on the host."""
SURVEY_CALLS = 2
"""An automatic capture finds out in so many calls which layers share an input."""
MOST_VALUES = 2**27
"""Even a capture of every row thins a single input that is larger than this."""


class Capture:
    """Watches the components in `fingerprints` from `start` to `stop`.

    With `on_forward`, called as each denoiser forward ends, it is automatic: it samples, and keeps to the quota.
    Without, it takes every row. `resumed` is the number of forwards that an earlier capture has made.
    """

    def __init__(
        self,
        model: Model,
        fingerprints: Mapping[str, str],
        sketched: bool,
        on_forward: Callable[[Capture], None] | None = None,
        resumed: int = 0,
    ) -> None:
        self.sketched = sketched
        self.running = False
        self.accelerated = False
        self._model, self._fingerprints, self._on_forward, self._resumed = model, fingerprints, on_forward, resumed
        self._taps: list[Tap] = []
        self._clocks: dict[str, schedule.Clock] = {}
        self._first_readers: dict[int, Tap] = {}
        self._sums: Sums[Tap] = Sums()
        self._meters: dict[tuple[int, torch.device, torch.dtype, bool], sketch.Meter | sketch.KernelMeter] = {}
        self._probes: dict[tuple[int, torch.dtype], Tensor] = {}
        self._undo = ExitStack()
        self._lock = threading.RLock()
        self._warned = False

    def start(self) -> None:
        watched = []
        with ExitStack() as undo:
            for layer in self._model.layers:
                if layer.component in self._fingerprints and (view := view_of(layer)) is not None:
                    key = layer_key(self._fingerprints[layer.component], layer.name)
                    self._taps.append(tap := Tap(layer, key, view.derive, len(self._taps)))
                    watched.append(layer)
                    if layer.escort is not None:
                        (escort := layer.escort()).install()
                        undo.callback(escort.remove)
                    undo.callback(watch_input(view.module, view.pick, partial(self._see, tap)))
            for name, root in self._model.roots.items():
                if name in self._model.denoisers and (layers := sum(tap.component == name for tap in self._taps)):
                    self._clocks[name] = clock = schedule.Clock(layers, self._resumed)
                    if self._on_forward is not None:
                        undo.callback(watch_timestep(root, partial(_note, clock)))
            if self._on_forward is not None:
                self._warm_up(layer for layer in watched if layer.component in self._clocks)
            self._undo, self.running = undo.pop_all(), True

    def stop(self) -> None:
        self.running = False
        self._undo.close()

    @property
    def forwards(self) -> int:
        """Those of the denoiser that has run the most, the resumed ones among them."""
        return max((clock.forwards for clock in self._clocks.values()), default=0)

    @property
    def progress(self) -> float:
        done = [min(1.0, clock.forwards / schedule.FORWARDS) for clock in self._clocks.values()]
        return sum(done) / max(1, len(done))

    @property
    def complete(self) -> bool:
        clocks = self._clocks.values()
        return any(clock.worn for clock in clocks) or all(clock.complete for clock in clocks)

    def snapshot(self) -> Callable[[], dict[str, Statistic]]:
        """The statistics so far, as a function that does the slow part, on any thread."""
        with self._lock:
            keys: dict[Tap, list[str]] = {}
            for tap in self._taps:
                keys.setdefault(tap.leader or tap, []).append(tap.key)
                if tap.held:
                    with self._guarded(tap, tap.held[0].device):
                        tap.send()
            totals, sent = self._sums.snapshot(), {tap: tuple(tap.sent) for tap in self._taps if tap.sent}
        return partial(_statistics, totals, sent, keys, self.sketched)

    def _see(self, tap: Tap, x: Tensor, compiled: bool) -> None:
        """It runs on every call of every layer, and most calls are only counted."""
        if not self.running:
            return
        tap.calls += 1
        clock, turn = self._clocks.get(tap.component), tap.calls + self._resumed + tap.number
        if self._on_forward is None or tap.calls <= SURVEY_CALLS:
            shared = self._is_shared(tap, x, compiled)
        else:
            shared = tap.leader is not None
        if not shared and schedule.is_visit(turn, tap.share):
            with self._lock:
                self._visit(tap, x, clock, turn)
        if clock is not None and clock.tick(tap.calls) and self._on_forward is not None:
            self._on_forward(self)

    def _is_shared(self, tap: Tap, x: Tensor, compiled: bool) -> bool:
        if compiled or not tap.shareable:  # a compiled graph reuses its buffers, so identity means nothing there
            tap.leader = None
            return False
        if tap.calls == 1 and (first := self._first_readers.get(id(x))) and first.component == tap.component:
            tap.leader = first
        if tap.leader is not None and tap.follows(tap.leader, x):
            return True
        tap.leader = None
        tap.remember(x)
        if tap.calls == 1:
            self._first_readers[id(x)] = tap
        return False

    def _visit(self, tap: Tap, x: Tensor, clock: schedule.Clock | None, turn: int) -> None:
        if not x.is_floating_point() or x.is_meta or x.is_nested or not x.ndim or not (count := tap.reader.count(x)):
            return
        self.accelerated |= not x.is_cpu
        if self._on_forward is None:
            limit = max(1, MOST_VALUES // tap.width)
        elif tap.calls > (schedule.FORWARDS if clock is None else schedule.LONGEST):
            return
        elif clock is None:  # a text encoder may run only once
            limit = schedule.TOKENS // schedule.FORWARDS * 3 // 4
        elif count <= FEW_ROWS and tap.shareable and x.shape[-1] == tap.width:
            self._hold(tap, x, count)
            return
        else:
            tap.share, limit = schedule.pace(count, not x.is_cpu)
            if not schedule.is_visit(turn, tap.share):
                return
        with self._guarded(tap, x.device):
            rows = tap.rows(x.detach() if x.requires_grad else x, -(-count // limit), turn)
            total = self._sums.on(tap, rows.device)
            part = self._measure(rows, total)
            if total is None:
                self._sums.take(tap, part, often=clock is not None)

    def _hold(self, tap: Tap, x: Tensor, count: int) -> None:
        try:
            if tap.held and _layout(tap.held[0]) != _layout(x):
                tap.send()
            tap.hold(x)
            if len(tap.held) * count >= HELD_ROWS or not self._sums.has_room(x.device):
                tap.send()
        except torch.OutOfMemoryError:
            self._vacate(x.device)

    def _measure(self, rows: Tensor, total: Tensor | None) -> Tensor:
        fused = self.sketched and sketch.suits_kernels(rows)
        width, device, dtype = rows.shape[1], rows.device, rows.dtype if fused else sketch.working_dtype(rows)
        if (meter := self._meters.get(place := (width, device, dtype, fused))) is None:
            if self.sketched and (width, dtype) not in self._probes:
                self._probes[width, dtype] = sketch.probes(width).to(dtype)
            omega = self._probes.get((width, dtype))
            meter = (
                sketch.KernelMeter(omega, device) if fused and omega is not None else sketch.Meter(omega, width, device)
            )
            if self._sums.has_room(device):
                self._meters[place] = meter
        return meter.measure(rows if rows.dtype == dtype else rows.to(dtype), total)

    def _warm_up(self, layers: Iterable[Layer]) -> None:
        """CUDA loads each kernel on its first use, which would stall the first step for a quarter of a second."""
        for layer in {layer.size[1]: layer for layer in layers}.values():
            if (device := layer.device).type == "cuda" and self._sums.has_room(device):
                tap = Tap(layer, layer.key, None, 0)
                with self._guarded(tap, device):
                    blank = torch.zeros(schedule.pace(4096, True)[1], tap.width, device=device, dtype=layer.dtype)
                    tap.held = [blank[:1].clone()] * HELD_ROWS
                    tap.send()
                    for rows in (blank, blank[::3]):
                        self._measure(rows, self._measure(rows, None))
        # Room is asked for again when the model runs: an offloaded one isn't on its device yet.
        self._sums, self._meters = Sums(), {}

    def _vacate(self, device: torch.device) -> None:
        for tap in self._taps:
            tap.held = []
        self._meters.clear()
        self._sums.vacate(device)

    @contextmanager
    def _guarded(self, tap: Tap, device: torch.device) -> Iterator[None]:
        """The same arithmetic whatever mode the caller is in, and no failure of ours ends a generation."""
        casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        with torch.inference_mode(), torch.autocast(device.type, enabled=False) if casting else nullcontext():
            try:
                yield
            except torch.OutOfMemoryError:
                self._vacate(device)
            except Exception as error:
                tap.share, tap.held = 0.0, []
                if not self._warned:
                    self._warned = True
                    log.warning("Calibration: the input of %s can't be measured: %s", tap.key.partition("/")[2], error)


def _note(clock: schedule.Clock, timestep: Tensor, compiled: bool) -> None:
    if not timestep.is_meta:
        clock.note(timestep.detach())


def _layout(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, x.device


def _statistics(
    totals: Iterator[tuple[Tap, Tensor]],
    sent: dict[Tap, tuple[Transfer, ...]],
    keys: Mapping[Tap, list[str]],
    sketched: bool,
) -> dict[str, Statistic]:
    statistics: dict[str, Statistic] = {}
    probes = cache(lambda width: sketch.probes(width) if sketched else None)

    def note(tap: Tap, parts: list[Tensor]) -> None:
        if tap in sent:
            meter = sketch.Meter(probes(tap.width), tap.width, CPU)
            parts += [meter.measure(_finite_rows(transfer.wait())) for transfer in sent.pop(tap)]
        statistic = sketch.summarize(sum(parts[1:], parts[0]), tap.width, tap.samples, probes(tap.width))
        if statistic is not None:
            statistics.update(dict.fromkeys(keys[tap], statistic))

    for tap, sums in totals:
        note(tap, [sums])
    for tap in list(sent):
        note(tap, [])
    return statistics


def _finite_rows(calls: Tensor) -> Tensor:
    calls = calls.float()
    return calls[calls.square().sum((1, 2)).isfinite()].flatten(0, 1)
