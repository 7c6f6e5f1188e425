"""Hooking a model's layers, and deciding what to do with each call. The package's docstring has the scheme."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loragraft.calibration.capture import schedule
from loragraft.calibration.capture.accumulator import Accumulator, is_small
from loragraft.calibration.capture.hooks import input_hook, timestep_hook
from loragraft.calibration.capture.inputs import (
    SAME_TENSOR_CALLS,
    SAME_VALUE_FORWARDS,
    LayerInput,
    SharedTensorFinder,
    share_equal_inputs,
    view_of,
)
from loragraft.calibration.capture.replay import ReplayedLayers
from loragraft.calibration.capture.schedule import HookScheduler
from loragraft.calibration.statistics import Statistic, layer_key
from loragraft.routes.placement import DepartureWatch, Placement
from loragraft.solver.precision import no_autocast

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model
    from loragraft.routes.base import Mount
    from loragraft.routes.layer import InputReplay, Layer, ReplayedInputs

log = logging.getLogger("loragraft")
MAX_VALUES = 2**27
"""Even a capture of every row thins a single input that is larger than this."""
SEND_FORWARDS = 8
"""Once hooks are being switched on and off, small inputs go to the host every this many forwards."""


class Capture:
    """Measures the layers of the components in `fingerprints`, from `start` to `stop`, for a calibrator.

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
        self.accelerated = False  # whether any input was on a device other than the CPU
        self._model, self._fingerprints, self._on_forward, self._resumed = model, fingerprints, on_forward, resumed
        self._sources: list[LayerInput] = []
        self._schedulers: dict[str, HookScheduler] = {}
        self._shared_tensors = SharedTensorFinder()
        self._accumulator = Accumulator(sketched)
        self._placements: dict[LayerInput, Placement] = {}  # of the denoisers' layers, until their first call
        self._watches: dict[torch.device, DepartureWatch] = {}
        self._undo = ExitStack()
        self._lock = threading.RLock()
        self._warned = False

    def start(self) -> None:
        """Install the hooks: all of them, or after an error none."""
        hooked: list[Layer] = []
        hooks: dict[str, dict[LayerInput, Mount]] = {}
        with ExitStack() as undo:
            for layer in self._model.layers:
                view = view_of(layer) if layer.component in self._fingerprints else None
                if view is None:
                    continue
                key = layer_key(self._fingerprints[layer.component], layer.name)
                source = LayerInput(layer, key, view.derive)
                self._sources.append(source)
                hooked.append(layer)
                if layer.component in self._model.denoisers:
                    self._placements[source] = Placement(layer, self._model.host)
                if layer.offload_mount is not None:
                    _install(layer.offload_mount(), undo)
                hook = input_hook(view.module, view.pick, partial(self._on_input, source))
                _install(hook, undo)
                hooks.setdefault(layer.component, {})[source] = hook
            self._watch_replays(undo)
            for name, root in self._model.roots.items():
                if name in self._model.denoisers and name in hooks:
                    self._schedulers[name] = HookScheduler(hooks[name], self._resumed)
                    on_timestep = self._schedulers[name].counter.note_timestep
                    timesteps = None if self._on_forward is None else timestep_hook(root, on_timestep)
                    if timesteps is not None:
                        _install(timesteps, undo)
            if self._on_forward is not None:
                self._warm_up(layer for layer in hooked if layer.component in self._schedulers)
            self._undo = undo.pop_all()
            self.running = True

    def stop(self) -> None:
        with self._lock:
            self.running = False
            self._watches.clear()
            self._undo.close()
            for scheduler in self._schedulers.values():
                scheduler.close()
            self._send_small_inputs()

    @property
    def forwards(self) -> int:
        """Those of the denoiser that has run the most, the resumed ones among them."""
        return max((scheduler.counter.forwards for scheduler in self._schedulers.values()), default=0)

    @property
    def progress(self) -> float:
        done = [min(1.0, scheduler.counter.forwards / schedule.FORWARDS) for scheduler in self._schedulers.values()]
        return sum(done) / max(1, len(done))

    @property
    def complete(self) -> bool:
        counters = [scheduler.counter for scheduler in self._schedulers.values()]
        return any(counter.at_limit for counter in counters) or all(counter.complete for counter in counters)

    def snapshot(self) -> Callable[[], dict[str, Statistic]]:
        """The statistics so far, as a function that does the slow part, on any thread."""
        with self._lock:
            self._send_small_inputs()
            keys: dict[LayerInput, list[str]] = {}
            for source in self._sources:
                keys.setdefault(source.shares_with or source, []).append(source.key)
            return self._accumulator.snapshot(keys)

    def _watch_replays(self, undo: ExitStack) -> None:
        replays: dict[InputReplay, list[Layer]] = {}
        for layer in self._model.layers:
            if layer.input_replay is not None and layer.component in self._fingerprints:
                replays.setdefault(layer.input_replay, []).append(layer)
        for replay, layers in replays.items():
            replayed = ReplayedLayers(layers, self._fingerprints[layers[0].component], self._resumed)
            self._sources += replayed.sources.values()
            for mount in replay.watch(partial(self._on_replay, replayed, layers[0].device)):
                _install(mount, undo)

    def _on_replay(self, layers: ReplayedLayers, device: torch.device, inputs: ReplayedInputs) -> None:
        def add_all() -> None:
            for source, rows in layers.rows(inputs):
                self._accumulator.add(source, rows, often=False)

        with self._lock, torch.inference_mode(), no_autocast():
            if self.running:
                self._attempt(None, device, add_all)

    def _on_input(self, source: LayerInput, x: Tensor, compiled: bool) -> None:
        """Runs on every call of a hooked layer: sample it if it is due, and count it towards a forward."""
        automatic = self._on_forward is not None
        scheduler = self._schedulers.get(source.component)  # only denoisers have one
        with self._lock:
            if not self.running:
                return
            source.calls += 1
            source.compiled = compiled
            if source.calls == 1 and scheduler is not None:
                self._attempt(None, x.device, self._follow_weights, self._placements.pop(source), x.device)
            comparing = not automatic or source.calls <= SAME_TENSOR_CALLS
            shared = self._shared_tensors.is_shared(source, x) if comparing else source.shares_with is not None
            call = self._resumed + source.missed + source.calls
            if not shared and schedule.threshold(call) < source.rate:
                self._attempt(source, x.device, self._sample, source, x, call, scheduler is not None)
            if scheduler is None:
                return
            ended = source.counted and scheduler.counter.count_call(source.calls)
            if self._on_forward is None:
                return
            if shared and source.calls == SAME_TENSOR_CALLS:
                scheduler.unhook(source)
            if source.counted and scheduler.forward:
                scheduler.advance(source)
            if ended:
                self._end_forward(scheduler, source)
        if ended:
            self._on_forward(self)

    def _follow_weights(self, placement: Placement, device: torch.device) -> None:
        """A denoiser that is offloaded, now or later, leaves no room for sums on its device."""
        if placement.is_offloaded(device):
            self._accumulator.evict(device)
        elif device not in self._watches:
            self._watches[device] = placement.watch(device, self._on_weights_leaving)

    def _on_weights_leaving(self) -> None:
        with self._lock:
            for device in self._watches:
                self._attempt(None, device, self._accumulator.evict, device)

    def _end_forward(self, scheduler: HookScheduler, last: LayerInput) -> None:
        calls = scheduler.counter.calls
        if not scheduler.forward or calls <= SAME_VALUE_FORWARDS or not calls % SEND_FORWARDS:
            self._send_small_inputs()
        if calls == SAME_VALUE_FORWARDS:
            self._attempt(None, self._accumulator.small_inputs.device, self._unhook_equal_inputs)
        if not scheduler.forward and calls >= SAME_TENSOR_CALLS:
            scheduler.begin(last)

    def _unhook_equal_inputs(self) -> None:
        for source in share_equal_inputs(self._sources, self._accumulator.small_inputs.arrived()):
            self._schedulers[source.component].unhook(source)

    def _send_small_inputs(self) -> None:
        self._attempt(None, self._accumulator.small_inputs.device, self._accumulator.small_inputs.send)

    def _sample(self, source: LayerInput, x: Tensor, call: int, denoising: bool) -> None:
        """Measure one call in the cheapest way that suits its input. `call` counts missed and resumed ones too."""
        if not x.is_floating_point() or x.is_meta:
            return
        automatic = self._on_forward is not None
        if automatic and call > self._resumed + (schedule.MAX_FORWARDS if denoising else schedule.FORWARDS):
            return
        self.accelerated = self.accelerated or not x.is_cpu
        if automatic and denoising and is_small(source, x):
            self._accumulator.small_inputs.put(source, x)
            if not self._accumulator.has_room(x.device):
                self._accumulator.small_inputs.send()
        elif not (automatic and denoising and self._accumulator.add_strided(source, x, call)):
            with torch.inference_mode(), no_autocast():
                self._add_rows(source, x, call, denoising)

    def _add_rows(self, source: LayerInput, x: Tensor, call: int, denoising: bool) -> None:
        """The general way, for any input: slice rows out of it, and sum those."""
        count = 0 if x.is_nested or not x.ndim else source.reader.count(x)
        if not count:
            return
        if self._on_forward is None:
            limit = max(1, MAX_VALUES // source.width)
        elif not denoising:  # a text encoder may run only once
            limit = schedule.TOKENS // schedule.FORWARDS * 3 // 4
        else:
            source.rate, limit = schedule.sampling_plan(count, not x.is_cpu)
            if schedule.threshold(call) >= source.rate:
                return
        stride = -(-count // limit)
        self._accumulator.add(source, source.rows(x, stride, call), often=denoising)

    def _warm_up(self, layers: Iterable[Layer]) -> None:
        for width, layer in {layer.size[1]: layer for layer in layers}.items():
            device = layer.device
            if device.type == "cuda":
                with torch.inference_mode(), no_autocast():
                    self._attempt(None, device, self._accumulator.warm_up, width, device, layer.dtype)

    def _attempt(
        self, source: LayerInput | None, device: torch.device, work: Callable[..., None], *args: object
    ) -> None:
        """Run `work` so that no failure of ours ends a generation. A layer that fails is sampled no more."""
        try:
            work(*args)
        except torch.OutOfMemoryError:
            self._accumulator.evict(device)
        except Exception as error:
            if source is not None:
                source.rate = 0.0
            if not self._warned:
                self._warned = True
                name = "a layer" if source is None else source.key.partition("/")[2]
                log.warning("Calibration: the input of %s can't be measured: %s", name, error)


def _install(mount: Mount, undo: ExitStack) -> None:
    mount.install()
    undo.callback(mount.remove)
