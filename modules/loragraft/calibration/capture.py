"""Choosing the inputs to sum while the model runs. It changes no result, and never waits for a device."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loragraft.calibration import schedule
from loragraft.calibration.record import layer_key
from loragraft.calibration.rota import Rota
from loragraft.calibration.sharing import MATCH_FORWARDS, SURVEY_CALLS, Survey, join_twins
from loragraft.calibration.statistic import Statistic
from loragraft.calibration.tap import Tap, view_of
from loragraft.calibration.totals import Totals
from loragraft.calibration.vectors import is_few
from loragraft.calibration.watch import input_watch, timestep_watch

if TYPE_CHECKING:
    from loragraft.layers.base import Layer
    from loragraft.layers.discovery import Model
    from loragraft.routes.base import Mount

log = logging.getLogger("loragraft")
MOST_VALUES = 2**27
"""Even a capture of every row thins a single input that is larger than this."""
SEND_FORWARDS = 8
"""While layers doze, few-row inputs go to the host this often."""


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
        self._rotas: dict[str, Rota] = {}
        self._survey, self._totals = Survey(), Totals(sketched)
        self._undo = ExitStack()
        self._lock = threading.RLock()
        self._warned = False

    def start(self) -> None:
        watched: list[Layer] = []
        mounts: dict[str, dict[Tap, Mount]] = {}
        with ExitStack() as undo:
            for layer in self._model.layers:
                if layer.component in self._fingerprints and (view := view_of(layer)) is not None:
                    key = layer_key(self._fingerprints[layer.component], layer.name)
                    self._taps.append(tap := Tap(layer, key, view.derive))
                    watched.append(layer)
                    if layer.offload_mount is not None:
                        _install(layer.offload_mount(), undo)
                    mount = input_watch(view.module, view.pick, partial(self._see, tap))
                    _install(mount, undo)
                    mounts.setdefault(layer.component, {})[tap] = mount
            for name, root in self._model.roots.items():
                if name in self._model.denoisers and name in mounts:
                    self._rotas[name] = rota = Rota(mounts[name], self._resumed)
                    if self._on_forward is not None and (timesteps := timestep_watch(root, rota.clock.note)):
                        _install(timesteps, undo)
            if self._on_forward is not None:
                self._warm_up(layer for layer in watched if layer.component in self._rotas)
            self._undo, self.running = undo.pop_all(), True

    def stop(self) -> None:
        with self._lock:
            self.running = False
            self._undo.close()
            for rota in self._rotas.values():
                rota.close()
            self._send()

    @property
    def forwards(self) -> int:
        """Those of the denoiser that has run the most, the resumed ones among them."""
        return max((rota.clock.forwards for rota in self._rotas.values()), default=0)

    @property
    def progress(self) -> float:
        done = [min(1.0, rota.clock.forwards / schedule.FORWARDS) for rota in self._rotas.values()]
        return sum(done) / max(1, len(done))

    @property
    def complete(self) -> bool:
        clocks = [rota.clock for rota in self._rotas.values()]
        return any(clock.worn for clock in clocks) or all(clock.complete for clock in clocks)

    def snapshot(self) -> Callable[[], dict[str, Statistic]]:
        """The statistics so far, as a function that does the slow part, on any thread."""
        with self._lock:
            self._send()
            keys: dict[Tap, list[str]] = {}
            for tap in self._taps:
                keys.setdefault(tap.leader or tap, []).append(tap.key)
            return self._totals.snapshot(keys)

    def _see(self, tap: Tap, x: Tensor, compiled: bool) -> None:
        automatic, rota = self._on_forward is not None, self._rotas.get(tap.component)
        with self._lock:
            if not self.running:
                return
            tap.calls += 1
            tap.compiled = compiled
            surveying = not automatic or tap.calls <= SURVEY_CALLS
            shared = self._survey.is_shared(tap, x) if surveying else tap.leader is not None
            turn = self._resumed + tap.missed + tap.calls
            if not shared and schedule.threshold(turn) < tap.share:
                self._attempt(tap, x.device, self._visit, tap, x, turn, rota is not None)
            if rota is None:
                return
            ended = tap.counted and rota.clock.tick(tap.calls)
            if self._on_forward is None:
                return
            if shared and tap.calls == SURVEY_CALLS:
                rota.retire(tap)
            if tap.counted and rota.turn:
                rota.follow(tap)
            if ended:
                self._end_forward(rota, tap)
        if ended:
            self._on_forward(self)

    def _end_forward(self, rota: Rota, last: Tap) -> None:
        calls = rota.clock.calls
        if not rota.turn or calls <= MATCH_FORWARDS or not calls % SEND_FORWARDS:
            self._send()
        if calls == MATCH_FORWARDS:
            self._attempt(None, self._totals.vectors.device, self._retire_twins)
        if not rota.turn and calls >= SURVEY_CALLS:
            rota.begin(last)

    def _retire_twins(self) -> None:
        for tap in join_twins(self._taps, self._totals.vectors.arrived()):
            self._rotas[tap.component].retire(tap)

    def _send(self) -> None:
        self._attempt(None, self._totals.vectors.device, self._totals.vectors.send)

    def _visit(self, tap: Tap, x: Tensor, turn: int, denoising: bool) -> None:
        if not x.is_floating_point() or x.is_meta:
            return
        automatic = self._on_forward is not None
        if automatic and turn > self._resumed + (schedule.LONGEST if denoising else schedule.FORWARDS):
            return
        self.accelerated = self.accelerated or not x.is_cpu
        if automatic and denoising and is_few(tap, x):
            self._totals.vectors.put(tap, x)
            if not self._totals.has_room(x.device):
                self._totals.vectors.send()
        elif not (automatic and denoising and self._totals.glance(tap, x, turn)):
            with _plain_arithmetic(x.device):
                self._look(tap, x, turn, denoising)

    def _look(self, tap: Tap, x: Tensor, turn: int, denoising: bool) -> None:
        if x.is_nested or not x.ndim or not (count := tap.reader.count(x)):
            return
        if self._on_forward is None:
            limit = max(1, MOST_VALUES // tap.width)
        elif not denoising:  # a text encoder may run only once
            limit = schedule.TOKENS // schedule.FORWARDS * 3 // 4
        else:
            tap.share, limit = schedule.pace(count, not x.is_cpu)
            if schedule.threshold(turn) >= tap.share:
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


def _install(mount: Mount, undo: ExitStack) -> None:
    mount.install()
    undo.callback(mount.remove)
