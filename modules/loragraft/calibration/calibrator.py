"""A model's calibration from load to unload: find it, or capture and store it."""

from __future__ import annotations

import atexit
import logging
import re
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING

from loragraft.calibration.capture import Capture
from loragraft.calibration.fingerprint import combined, component_fingerprint
from loragraft.calibration.record import Calibration, layer_key
from loragraft.calibration.run import Run
from loragraft.calibration.status import Status
from loragraft.calibration.store import Store, data_folder
from loragraft.calibration.worker import Worker
from loragraft.settings import Settings

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model

log = logging.getLogger("loragraft")
UNWATCHED = re.compile("vae|vqvae|movq|vqgan|safety_checker|vocoder")
"""Components with huge activations, which adapters leave alone."""


class Calibrator:
    """Its methods may be called from any thread. It holds the model weakly."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._lock = threading.RLock()
        self._worker = Worker()
        self._opened: Store | None = None
        self._run: Run | None = None
        self._bound: tuple[Calibration, Calibration] | None = None
        self._again = self._closed = False
        _open.add(self)
        self._settle()

    def configure(self, settings: Settings) -> None:
        with self._lock:
            if settings.data_dir != self._settings.data_dir:
                self._interrupt("automatic")
                self._worker.wait()
                self._opened = None
            self._settings = settings
            self._settle()

    def current(self) -> Calibration | None:
        """The finished calibration, for a request that is about to be planned. None while the setting is "off"."""
        if self._settings.calibration == "off":
            return None
        with self._lock:
            if self._run is None:
                self._worker.wait()
            self._settle()
            if self._opened is None or (stored := self._opened.calibration) is None:
                return None
            if self._bound is None or self._bound[0] is not stored:
                self._bound = stored, stored.bound(self._fingerprints)
            return self._bound[1]

    @contextmanager
    def calibrating(self, task: str = "", add: bool = False) -> Iterator[Run]:
        """Capture every row; on exit the result replaces the stored calibration, or with `add` is merged into it.

        After an exception the sums are kept, and the next block with the same `task` resumes from them.
        """
        with self._lock:
            if self._run is not None and self._run.slot == "manual":
                raise RuntimeError("this model is being calibrated already")
            if (store := self._store()) is None:
                raise ValueError("a model on the meta device can't be calibrated")
            self._interrupt("automatic")
            run = self._start(store, "manual", task)
        try:
            yield run
            with self._lock:
                if self._run is run:
                    self._finish(run, add)
        finally:
            with self._lock:
                self._interrupt("manual")
                self._worker.wait()
                self._settle()

    def checkpoint(self, run: Run) -> None:
        """Save an unfinished capture, so that it resumes even after a kill."""
        result = run.result()
        run.saved_forwards, run.saved_at = run.capture.forwards, time.monotonic()

        def save() -> None:
            if (calibration := result()).statistics:
                run.store.save_partial(run.slot, calibration)

        self._worker.submit(save, wait=not run.capture.accelerated)

    @property
    def fingerprint(self) -> str | None:
        """The checkpoint's, or None on the meta device."""
        with self._lock:
            return None if (store := self._store()) is None else store.checkpoint

    def merge(self, others: Sequence[Calibration]) -> None:
        """Add other calibrations of this checkpoint to the stored one. One that is given twice counts once."""
        with self._lock:
            self._worker.wait()
            if (store := self._store()) is None or any(other.checkpoint != store.checkpoint for other in others):
                raise ValueError("only calibrations of this checkpoint can be merged into it")
            store.refresh()
            distinct = {each.id: each for each in (store.calibration, *others) if each is not None}
            store.save(reduce(Calibration.merged, distinct.values()))
            self._settle()

    def restart(self) -> None:
        """Capture afresh in the next generations. The stored calibration stays in use until then."""
        with self._lock:
            self._discard()
            self._again = True
            self._settle()

    def delete(self) -> None:
        """Remove the stored calibration. Raises OSError if the folder won't let it go."""
        with self._lock:
            self._discard()
            try:
                if (store := self._store()) is not None:
                    store.delete()
            finally:
                self._settle()

    def status(self) -> Status:
        """It waits for nothing, so a page can poll it during a generation."""
        run, store = self._run, self._opened
        status = Status("none") if store is None else Status.of(store)
        if run is not None:
            return replace(status, state="capturing", progress=run.capture.progress, forwards=run.capture.forwards)
        if self._worker.busy:
            return replace(status, state="storing", progress=1.0)
        return replace(status, state="off") if self._settings.calibration == "off" else status

    def close(self) -> None:
        """Leave the model. An unfinished capture is saved, to be resumed."""
        with self._lock:
            self._closed = True
            self._worker.close()
            self._interrupt("automatic")
            self._interrupt("manual")

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        """Of the components to watch; none if a denoiser has no weights."""
        model = self._model
        names = [name for name in model.roots if not UNWATCHED.search(name)]
        found = {n: component_fingerprint([layer for layer in model.layers if layer.component == n]) for n in names}
        if any(found.get(name, "") is None for name in model.denoisers):
            return {}
        return {name: fingerprint for name, fingerprint in found.items() if fingerprint is not None}

    @property
    def _denoisers(self) -> list[str]:
        return [self._fingerprints[name] for name in self._model.denoisers if name in self._fingerprints]

    def _store(self) -> Store | None:
        if self._opened is None and self._denoisers:
            checkpoint = combined(fingerprint.encode() for fingerprint in self._denoisers)
            self._opened = Store(data_folder(self._settings.data_dir), checkpoint)
        return self._opened

    def _settle(self) -> None:
        """Start or stop the automatic capture, as the settings and the folder now ask."""
        settings, run = self._settings, self._run
        if self._closed or (run is not None and run.slot == "manual"):
            return
        if settings.calibration == "off" or (store := self._store()) is None:
            self._interrupt("automatic")
            return
        if run is None and self._worker.busy:  # a finished capture is being stored
            return
        store.refresh()
        stored, sketched = store.calibration, settings.calibration == "covariance"
        lacking = stored is None or (sketched and stored.kind == "rms")
        if not (lacking or self._again) or (run is not None and sketched and not run.capture.sketched):
            self._discard()
        if not (self._again or (lacking and settings.capture)):
            self._interrupt("automatic")
        elif self._run is None:
            self._start(store, "automatic", "")

    def _start(self, store: Store, slot: str, task: str) -> Run:
        self._worker.wait()
        sketched = self._settings.calibration != "rms"
        earlier = store.partial(slot)
        if earlier is None or earlier.task != task or (sketched and earlier.kind == "rms"):
            earlier = Calibration(store.checkpoint, {}, task=task)
        on_forward = self._on_forward if slot == "automatic" else None
        capture = Capture(self._model, self._fingerprints, sketched, on_forward, earlier.forwards)
        capture.start()
        self._run = Run(capture, store, slot, earlier, earlier.position, capture.forwards, time.monotonic())
        return self._run

    def _on_forward(self, capture: Capture) -> None:
        with self._lock:
            if (run := self._run) is None or run.capture is not capture:
                return
            if capture.complete:
                self._finish(run)
                if not capture.accelerated:
                    self._settle()
            elif run.is_due() and not self._worker.busy:
                self.checkpoint(run)

    def _finish(self, run: Run, add: bool = False) -> None:
        """On a GPU the model goes on while the sums are fetched, factored and written."""
        run.capture.stop()
        result, store, denoisers = run.result(), run.store, self._denoisers
        yields, self._again = run.slot == "automatic" and not self._again, False

        def save() -> None:
            calibration = replace(result(), task="", position=0)
            store.drop_partial(run.slot)
            prefixes = tuple(layer_key(fingerprint, "") for fingerprint in denoisers)
            if not any(key.startswith(prefixes) for key in calibration.statistics):
                store.tell("empty", "the denoiser was given no finite input, so nothing is stored.")
                return
            if store.refresh() and yields and store.calibration and store.calibration.kind == "covariance":
                return  # another process finished first, and its images already carry that id
            store.save(store.calibration.merged(calibration) if add and store.calibration else calibration)
            log.info("Calibration: %d layers, from %d forwards", len(calibration.statistics), calibration.forwards)

        self._worker.submit(save, wait=not run.capture.accelerated)
        self._run = None

    def _interrupt(self, slot: str) -> None:
        if (run := self._run) is not None and run.slot == slot:
            run.capture.stop()
            if run.capture.forwards > run.saved_forwards:
                self.checkpoint(run)
            self._worker.wait()
            self._run = None

    def _discard(self) -> None:
        if (run := self._run) is not None and run.slot == "automatic":
            run.capture.stop()
            self._worker.wait()
            self._run = None
            run.store.drop_partial("automatic")
        self._worker.wait()


_open: weakref.WeakSet[Calibrator] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for calibrator in list(_open):
        calibrator.close()
