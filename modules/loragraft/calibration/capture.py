"""Choosing the inputs to sum while the model runs. It changes no result, and never waits for a device."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loragraft.calibration import schedule
from loragraft.calibration.backlog import Backlog, can_wait
from loragraft.calibration.record import layer_key
from loragraft.calibration.sharing import MATCH_FORWARDS, SURVEY_CALLS, Survey, join_twins
from loragraft.calibration.statistic import Statistic
from loragraft.calibration.tap import Tap, view_of
from loragraft.calibration.totals import Totals
from loragraft.calibration.vectors import is_few
from loragraft.calibration.watch import watch_input, watch_timestep

if TYPE_CHECKING:
    from loragraft.layers.base import Layer
    from loragraft.layers.discovery import Model

log = logging.getLogger("loragraft")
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
        self._survey, self._totals, self._backlog = Survey(), Totals(sketched), Backlog()
        self._unwatch: dict[Tap, Callable[[], None]] = {}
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
                    self._unwatch[tap] = watch_input(view.module, view.pick, partial(self._see, tap))
                    undo.callback(self._unwatch[tap])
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
        self._unwatch.clear()  # they lead back here, and a cycle would keep the sums on the GPU
        self._catch_up()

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
            self._catch_up()
            keys: dict[Tap, list[str]] = {}
            for tap in self._taps:
                keys.setdefault(tap.leader or tap, []).append(tap.key)
            return self._totals.snapshot(keys)

    def _see(self, tap: Tap, x: Tensor, compiled: bool) -> None:
        """It runs on every call of every layer, and most calls are only counted."""
        if not self.running:
            return
        tap.calls += 1
        tap.compiled = compiled
        clock = self._clocks.get(tap.component)
        if self._on_forward is None or tap.calls <= SURVEY_CALLS:
            shared = self._survey.is_shared(tap, x)
        else:
            shared = tap.leader is not None
        if not shared and schedule.is_visit(tap.calls + self._resumed + tap.number, tap.share):
            with self._lock:
                self._accept(tap, x, clock)
        if clock is None:
            return
        ended = clock.tick(tap.calls)
        if self._on_forward is None:
            return
        if shared and tap.calls == SURVEY_CALLS:
            self._retire(tap)
        if ended:
            self._catch_up()
            if clock.calls == MATCH_FORWARDS:
                self._attempt(None, self._totals.vectors.device, self._retire_twins)
            self._on_forward(self)

    def _retire(self, tap: Tap) -> None:
        """The calls of a tap with a leader tell nothing more. Leaving a compiled graph would compile it again."""
        if not tap.compiled and (unwatch := self._unwatch.get(tap)):
            unwatch()
            self._clocks[tap.component].retire(tap.calls)

    def _retire_twins(self) -> None:
        with self._lock:
            for tap in join_twins(self._taps, self._totals.vectors.arrived()):
                self._retire(tap)

    def _accept(self, tap: Tap, x: Tensor, clock: schedule.Clock | None) -> None:
        """An automatic capture of a denoiser puts its looks off, at most until the forward's end."""
        if not x.is_floating_point() or x.is_meta:
            return
        if self._on_forward is not None and tap.calls > (schedule.FORWARDS if clock is None else schedule.LONGEST):
            return
        self.accelerated = self.accelerated or not x.is_cpu
        device, paced = x.device, self._on_forward is not None and clock is not None
        room = paced and self._totals.has_room(device)
        stable = room and can_wait(tap, x)
        if paced and is_few(tap, x):
            self._attempt(tap, device, self._totals.vectors.put, tap, x, stable)
            if not room:
                self._attempt(tap, device, self._totals.vectors.send)
        else:
            self._backlog.put(tap, x)
            if not (stable and self._backlog.has_space(x)):
                self._look()

    def _catch_up(self) -> None:
        with self._lock:
            self._look()
            self._attempt(None, self._totals.vectors.device, self._totals.vectors.send)

    def _look(self) -> None:
        for device, looks in groupby(self._backlog.take(), lambda look: look[2].device):
            with _plain_arithmetic(device):
                for tap, call, x in looks:
                    self._attempt(tap, device, self._visit, tap, x, call + self._resumed + tap.number)

    def _visit(self, tap: Tap, x: Tensor, turn: int) -> None:
        if x.is_nested or not x.ndim or not (count := tap.reader.count(x)):
            return
        denoising = tap.component in self._clocks
        if self._on_forward is None:
            limit = max(1, MOST_VALUES // tap.width)
        elif not denoising:  # a text encoder may run only once
            limit = schedule.TOKENS // schedule.FORWARDS * 3 // 4
        else:
            tap.share, limit = schedule.pace(count, not x.is_cpu)
            if not schedule.is_visit(turn, tap.share):
                return
        self._totals.add(tap, tap.rows(x, -(-count // limit), turn), often=denoising)

    def _warm_up(self, layers: Iterable[Layer]) -> None:
        for width, layer in {layer.size[1]: layer for layer in layers}.items():
            if (device := layer.device).type == "cuda":
                with _plain_arithmetic(device):
                    self._attempt(None, device, self._totals.rehearse, width, device, layer.dtype)

    def _attempt(self, tap: Tap | None, device: torch.device, work: Callable[..., None], *args: object) -> None:
        """No failure of ours ends a generation."""
        try:
            work(*args)
        except torch.OutOfMemoryError:
            self._totals.vacate(device)
        except Exception as error:
            if tap is not None:
                tap.share = 0.0
            if not self._warned:
                self._warned = True
                name = "a layer" if tap is None else tap.key.partition("/")[2]
                log.warning("Calibration: the input of %s can't be measured: %s", name, error)


@contextmanager
def _plain_arithmetic(device: torch.device) -> Iterator[None]:
    """The same, whatever mode the caller is in."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with torch.inference_mode(), torch.autocast(device.type, enabled=False) if casting else nullcontext():
        yield


def _note(clock: schedule.Clock, timestep: Tensor, compiled: bool) -> None:
    if not timestep.is_meta:
        clock.note(timestep.detach())
