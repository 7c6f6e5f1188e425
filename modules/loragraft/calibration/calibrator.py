"""A model's calibration from load to unload: find it, or capture and store it."""

from __future__ import annotations

import atexit
import logging
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.calibration.background import BackgroundJobs
from loragraft.calibration.capture import Capture
from loragraft.calibration.fingerprint import combined, component_fingerprint
from loragraft.calibration.statistics import Calibration, layer_key
from loragraft.calibration.store import Store, data_folder
from loragraft.settings import Settings

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model

log = logging.getLogger("loragraft")
UNCAPTURED = re.compile("vae|vqvae|movq|vqgan|safety_checker|vocoder")
"""Components with huge activations, which adapters leave alone."""
CHECKPOINT_FORWARDS, CHECKPOINT_SECONDS = 16, 10.0
"""An automatic capture is saved this often; on a GPU, where that is slow beside a step, only if both have passed."""


@dataclass(frozen=True)
class Status:
    """What a host shows of a model's calibration.

    state: "off", "none", "capturing", "storing" or "stored". `id` to `bytes` report of the calibration in use.
    """

    state: str
    progress: float = 0.0
    forwards: int = 0
    id: str | None = None
    kind: str | None = None
    layers: int = 0
    tokens: int = 0
    path: Path | None = None
    bytes: int = 0
    problem: str | None = None

    @classmethod
    def of(cls, store: Store) -> Status:
        stored = store.calibration
        if stored is None:
            return cls("none", problem=store.problem)
        tokens = max(statistic.tokens for _, statistic in stored.groups)
        status = cls("stored", 1.0, stored.forwards, stored.id, stored.kind, len(stored.statistics), tokens)
        with suppress(OSError):
            status = replace(status, path=store.path, bytes=store.path.stat().st_size)
        return replace(status, problem=store.problem)


@dataclass(eq=False)
class CaptureSession:
    """A capture under way, with where it is saved and what an interrupted one had found. `calibrating` yields it.

    slot: "automatic" or "manual"; each has its own file to resume from.
    position: the caller's own count, such as of prompts done, which is saved with it.
    """

    capture: Capture
    store: Store
    slot: str
    earlier: Calibration
    position: int
    saved_forwards: int
    saved_at: float

    def checkpoint_due(self) -> bool:
        too_soon = self.capture.accelerated and time.monotonic() < self.saved_at + CHECKPOINT_SECONDS
        return self.capture.forwards >= self.saved_forwards + CHECKPOINT_FORWARDS and not too_soon

    def result(self) -> Callable[[], Calibration]:
        """All that was found so far, as a function that does the slow part, on any thread."""
        statistics, earlier = self.capture.snapshot(), self.earlier
        forwards, position = self.capture.forwards, self.position
        return lambda: replace(
            earlier.merged(Calibration(earlier.checkpoint, statistics())), forwards=forwards, position=position
        )


class Calibrator:
    """Finds, captures and stores one model's calibration, for the graft that owns it and for the shells.

    Its methods may be called from any thread. It holds the model weakly.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._lock = threading.RLock()
        self._jobs = BackgroundJobs()
        self._opened: Store | None = None
        self._session: CaptureSession | None = None
        self._bound: tuple[Calibration, Calibration] | None = None
        self._restart_asked = self._closed = False
        _open.add(self)
        self._update_capture()

    def configure(self, settings: Settings) -> None:
        with self._lock:
            if settings.data_dir != self._settings.data_dir:
                self._interrupt("automatic")
                self._jobs.wait()
                self._opened = None
            self._settings = settings
            self._update_capture()

    def current(self) -> Calibration | None:
        """The finished calibration, for a request that is about to be planned. None while the setting is "off"."""
        if self._settings.calibration == "off":
            return None
        with self._lock:
            if self._session is None:
                self._jobs.wait()
            self._update_capture()
            stored = None if self._opened is None else self._opened.calibration
            if stored is None:
                return None
            if self._bound is None or self._bound[0] is not stored:
                self._bound = stored, stored.bound(self._fingerprints)
            return self._bound[1]

    @contextmanager
    def calibrating(self, task: str = "", add: bool = False) -> Iterator[CaptureSession]:
        """Capture every row; on exit the result replaces the stored calibration, or with `add` is merged into it.

        After an exception the sums are kept, and the next block with the same `task` resumes from them.
        """
        with self._lock:
            if self._session is not None and self._session.slot == "manual":
                raise RuntimeError("this model is being calibrated already")
            store = self._store()
            if store is None:
                raise ValueError("a model on the meta device can't be calibrated")
            self._interrupt("automatic")
            session = self._start(store, "manual", task)
        try:
            yield session
            with self._lock:
                if self._session is session:
                    self._finish(session, add)
        finally:
            with self._lock:
                self._interrupt("manual")
                self._jobs.wait()
                self._update_capture()

    def checkpoint(self, session: CaptureSession) -> None:
        """Save an unfinished capture, so that it resumes even after a kill."""
        result = session.result()
        session.saved_forwards, session.saved_at = session.capture.forwards, time.monotonic()

        def save() -> None:
            calibration = result()
            if calibration.statistics:
                session.store.save_partial(session.slot, calibration)

        self._jobs.submit(save, wait=not session.capture.accelerated)

    @property
    def fingerprint(self) -> str | None:
        """The checkpoint's, or None on the meta device."""
        with self._lock:
            store = self._store()
            return None if store is None else store.checkpoint

    def merge(self, others: Sequence[Calibration]) -> None:
        """Add other calibrations of this checkpoint to the stored one. One that is given twice counts once."""
        with self._lock:
            self._jobs.wait()
            store = self._store()
            if store is None or any(other.checkpoint != store.checkpoint for other in others):
                raise ValueError("only calibrations of this checkpoint can be merged into it")
            store.refresh()
            distinct = {each.id: each for each in (store.calibration, *others) if each is not None}
            store.save(reduce(Calibration.merged, distinct.values()))
            self._update_capture()

    def restart(self) -> None:
        """Capture afresh in the next generations. The stored calibration stays in use until then."""
        with self._lock:
            self._discard()
            self._restart_asked = True
            self._update_capture()

    def delete(self) -> None:
        """Remove the stored calibration. Raises OSError if the folder won't let it go."""
        with self._lock:
            self._discard()
            try:
                store = self._store()
                if store is not None:
                    store.delete()
            finally:
                self._update_capture()

    def status(self) -> Status:
        """It waits for nothing, so a page can poll it during a generation."""
        session, store = self._session, self._opened
        status = Status("none") if store is None else Status.of(store)
        if session is not None:
            capture = session.capture
            return replace(status, state="capturing", progress=capture.progress, forwards=capture.forwards)
        if self._jobs.busy:
            return replace(status, state="storing", progress=1.0)
        return replace(status, state="off") if self._settings.calibration == "off" else status

    def close(self) -> None:
        """Leave the model. An unfinished capture is saved, to be resumed."""
        with self._lock:
            self._closed = True
            self._jobs.close()
            self._interrupt("automatic")
            self._interrupt("manual")

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        """Of the components to capture; none if a denoiser has no weights."""
        model = self._model
        names = [name for name in model.roots if not UNCAPTURED.search(name)]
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

    def _update_capture(self) -> None:
        """Start or stop the automatic capture, as the settings and the folder now ask."""
        settings, session = self._settings, self._session
        if self._closed or (session is not None and session.slot == "manual"):
            return
        store = None if settings.calibration == "off" else self._store()
        if store is None:
            self._interrupt("automatic")
            return
        if session is None and self._jobs.busy:  # a finished capture is being stored
            return
        store.refresh()
        stored = store.calibration
        sketched = settings.calibration == "covariance"
        lacking = stored is None or (sketched and stored.kind == "rms")
        captures_too_little = session is not None and sketched and not session.capture.sketched
        if not (lacking or self._restart_asked) or captures_too_little:
            self._discard()
        if not (self._restart_asked or (lacking and settings.capture)):
            self._interrupt("automatic")
        elif self._session is None:
            self._start(store, "automatic", "")

    def _start(self, store: Store, slot: str, task: str) -> CaptureSession:
        self._jobs.wait()
        sketched = self._settings.calibration != "rms"
        earlier = store.partial(slot)
        if earlier is None or earlier.task != task or (sketched and earlier.kind == "rms"):
            earlier = Calibration(store.checkpoint, {}, task=task)
        on_forward = self._on_forward if slot == "automatic" else None
        capture = Capture(self._model, self._fingerprints, sketched, on_forward, earlier.forwards)
        capture.start()
        now = time.monotonic()
        self._session = CaptureSession(capture, store, slot, earlier, earlier.position, capture.forwards, now)
        return self._session

    def _on_forward(self, capture: Capture) -> None:
        with self._lock:
            session = self._session
            if session is None or session.capture is not capture:
                return
            if capture.complete:
                self._finish(session)
                if not capture.accelerated:
                    self._update_capture()
            elif session.checkpoint_due() and not self._jobs.busy:
                self.checkpoint(session)

    def _finish(self, session: CaptureSession, add: bool = False) -> None:
        """End a capture and store it. On a GPU the model goes on while the sums are fetched, factored and written."""
        session.capture.stop()
        result, store, denoisers = session.result(), session.store, self._denoisers
        prefer_stored = session.slot == "automatic" and not self._restart_asked
        self._restart_asked = False

        def save() -> None:
            calibration = replace(result(), task="", position=0)
            store.drop_partial(session.slot)
            prefixes = tuple(layer_key(fingerprint, "") for fingerprint in denoisers)
            if not any(key.startswith(prefixes) for key in calibration.statistics):
                store.report("empty", "the denoiser was given no finite input, so nothing is stored.")
                return
            if store.refresh() and prefer_stored and store.calibration and store.calibration.kind == "covariance":
                return  # another process finished first, and its images already carry that id
            store.save(store.calibration.merged(calibration) if add and store.calibration else calibration)
            log.info("Calibration: %d layers, from %d forwards", len(calibration.statistics), calibration.forwards)

        self._jobs.submit(save, wait=not session.capture.accelerated)
        self._session = None

    def _interrupt(self, slot: str) -> None:
        """Stop the capture in this slot, if one runs, and save it to be resumed."""
        session = self._session
        if session is not None and session.slot == slot:
            session.capture.stop()
            if session.capture.forwards > session.saved_forwards:
                self.checkpoint(session)
            self._jobs.wait()
            self._session = None

    def _discard(self) -> None:
        """Stop the automatic capture, if one runs, and drop what it has found."""
        session = self._session
        if session is not None and session.slot == "automatic":
            session.capture.stop()
            self._jobs.wait()
            self._session = None
            session.store.drop_partial("automatic")
        self._jobs.wait()


_open: weakref.WeakSet[Calibrator] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for calibrator in list(_open):
        calibrator.close()
