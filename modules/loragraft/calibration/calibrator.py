"""A model's calibration from load to unload: find it, or capture and store it."""

from __future__ import annotations

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.calibration.background import BackgroundJobs
from loragraft.calibration.capture import Capture
from loragraft.calibration.capture.schedule import FORWARDS
from loragraft.calibration.file import PassingReadError
from loragraft.calibration.fingerprint import Identity, identity_of
from loragraft.calibration.statistics import Calibration, layer_key
from loragraft.calibration.store import IMPROVING_SLOTS, SLOTS, Store, data_folder
from loragraft.settings import Settings

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model

log = logging.getLogger("loragraft")
SETTLED_FORWARDS = 3 * FORWARDS
"""A provisional calibration of so many forwards takes in no further adapters."""
CHECKPOINT_FORWARDS, CHECKPOINT_SECONDS = 16, 10.0
"""An automatic capture is saved this often; on a GPU, where that is slow beside a step, only if both have passed."""


@dataclass(frozen=True)
class Status:
    """What a host shows of a model's calibration.

    state: "off", "none", "capturing", "storing" or "stored". `id` to `bytes` report of the calibration in use,
    as do `provisional` and `adapters`, those that were on during its capture.
    fingerprint: the one that `list_stored` has for it. stopped_forwards: those of a manual capture that can resume.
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
    provisional: bool = False
    adapters: tuple[str, ...] = ()
    fingerprint: str | None = None
    stopped_forwards: int = 0

    @classmethod
    def of(cls, store: Store) -> Status:
        stored, source = store.calibration, store.source
        stem = store.stem if source is None else source.name.partition(".")[0]
        status = cls("none", problem=store.problem, fingerprint=stem, stopped_forwards=store.partial_forwards("manual"))
        if stored is None:
            return status
        status = replace(
            status,
            state="stored",
            progress=1.0,
            forwards=stored.forwards,
            id=stored.id,
            kind=stored.kind,
            layers=len(stored.statistics),
            tokens=max(statistic.tokens for _, statistic in stored.groups),
            provisional=stored.provisional,
            adapters=tuple(sorted(stored.adapters)),
        )
        with suppress(OSError):
            status = status if source is None else replace(status, path=source, bytes=source.stat().st_size)
        return status


@dataclass(eq=False)
class CaptureSession:
    """A capture under way, with where it is saved and what an interrupted one had found. `calibrating` yields it.

    slot: one of the store's `SLOTS`; each has its own file to resume from.
    replaces: the id of the calibration that was stored when it began.
    adapters: those that were on for any of its forwards up to `noted_forwards`.
    position: the caller's own count, such as of prompts done, which is saved with it.
    """

    capture: Capture
    store: Store
    slot: str
    earlier: Calibration
    position: int
    saved_forwards: int
    saved_at: float
    replaces: str | None
    adapters: frozenset[str]
    noted_forwards: int

    def note(self, adapters: frozenset[str]) -> None:
        """These have been on since the last note."""
        if self.capture.forwards > self.noted_forwards:
            self.adapters |= adapters
            self.noted_forwards = self.capture.forwards

    def checkpoint_due(self) -> bool:
        too_soon = self.capture.accelerated and time.monotonic() < self.saved_at + CHECKPOINT_SECONDS
        return self.capture.forwards >= self.saved_forwards + CHECKPOINT_FORWARDS and not too_soon

    def result(self) -> Callable[[], Calibration]:
        """All that was found so far, as a function that does the slow part, on any thread."""
        statistics, earlier = self.capture.snapshot(), self.earlier
        forwards, position, adapters = self.capture.forwards, self.position, self.adapters
        provisional = bool(adapters) and self.slot != "manual"  # whoever calibrates by hand has chosen what is on

        def finish() -> Calibration:
            merged = earlier.merged(Calibration(earlier.checkpoint, statistics()))
            return replace(merged, forwards=forwards, position=position, adapters=adapters, provisional=provisional)

        return finish


class Calibrator:
    """Finds, captures and stores one model's calibration, for the graft that owns it and for the shells.

    Its methods may be called from any thread. It holds the model weakly.

    An adapter changes what layers are fed, so an automatic capture with any on is provisional. The next capture
    without adapters replaces it. Until then, captures under other adapters are merged in, up to SETTLED_FORWARDS.
    """

    def __init__(self, model: Model, settings: Settings, adapters: Iterable[str] = ()) -> None:
        self._model, self._settings, self._adapters = model, settings, frozenset(adapters)
        self._lock = threading.RLock()
        self._jobs = BackgroundJobs()
        self._opened: Store | None = None
        self._session: CaptureSession | None = None
        self._bound: tuple[Calibration, Calibration] | None = None
        self._closed = False
        _open.add(self)
        self._update_capture()

    def configure(self, settings: Settings) -> None:
        with self._lock:
            if settings.data_dir != self._settings.data_dir:
                self._interrupt(manual=False)
                self._jobs.wait()
                self._opened = None
            self._settings = settings
            self._update_capture()

    def note_adapters(self, names: Iterable[str]) -> None:
        """These are on from now."""
        adapters = frozenset(names)
        with self._lock:
            if adapters != self._adapters:
                if self._session is not None:
                    self._session.note(self._adapters)
                self._adapters = adapters
                stored = None if self._opened is None else self._opened.calibration
                if stored is not None and stored.provisional:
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
                self._bound = stored, stored.bound(self._components)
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
            self._interrupt(manual=False)
            session = self._start(store, "manual", task)
        try:
            yield session
            with self._lock:
                if self._session is session:
                    self._finish(session, add)
        finally:
            with self._lock:
                self._interrupt(manual=True)
                self._jobs.wait()
                self._update_capture()

    def checkpoint(self, session: CaptureSession) -> None:
        """Save an unfinished capture, so that it resumes even after a kill."""
        session.note(self._adapters)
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

    def accepts(self, other: Calibration) -> bool:
        """Whether it is a calibration of this checkpoint."""
        with self._lock:
            store = self._store()
            return store is not None and store.as_ours(other) is not None

    def merge(self, others: Sequence[Calibration]) -> None:
        """Add other calibrations of this checkpoint to the stored one. One that is given twice counts once."""
        with self._lock:
            self._jobs.wait()
            store = self._store()
            if store is None or not all(map(self.accepts, others)):
                raise ValueError("only calibrations of this checkpoint can be merged into it")
            given = (_stored_now(store), *map(store.as_ours, others))
            store.save(reduce(Calibration.merged, {each.id: each for each in given if each is not None}.values()))
            self._update_capture()

    def restart(self) -> None:
        """Capture afresh in the next generations. The stored calibration stays in use until then."""
        with self._lock:
            self._discard()
            store = self._store()
            if store is not None:
                store.drop_partials(*SLOTS)
                store.restart_asked = True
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
            status = replace(status, stopped_forwards=0) if session.slot == "manual" else status
            return replace(status, state="capturing", progress=capture.progress, forwards=capture.forwards)
        if self._jobs.busy:
            return replace(status, state="storing", progress=1.0)
        return replace(status, state="off") if self._settings.calibration == "off" else status

    def close(self) -> None:
        """Leave the model. An unfinished capture is saved, to be resumed."""
        with self._lock:
            self._closed = True
            self._jobs.close()
            self._interrupt(manual=False)
            self._interrupt(manual=True)

    @cached_property
    def _identity(self) -> Identity | None:
        return identity_of(self._model)

    @property
    def _components(self) -> Mapping[str, str]:
        """The fingerprints of those to capture."""
        return {} if self._identity is None else self._identity.components

    def _store(self) -> Store | None:
        if self._opened is None and self._identity is not None:
            self._opened = Store(data_folder(self._settings.data_dir), self._identity, self._model.host.checkpoint_name)
        return self._opened

    def _update_capture(self) -> None:
        """Start or stop the automatic capture, as the settings, the adapters and the folder now ask."""
        settings, session = self._settings, self._session
        if self._closed or (session is not None and session.slot == "manual"):
            return
        store = None if settings.calibration == "off" else self._store()
        if store is None:
            self._interrupt(manual=False)
            return
        if session is None and self._jobs.busy:  # a finished capture is being stored
            return
        store.refresh()
        useful = self._useful_slots(store)
        if session is not None:
            captures_too_little = settings.calibration == "covariance" and not session.capture.sketched
            if session.slot not in useful or captures_too_little:
                self._discard()
        slot = self._slot_to_run(store, useful)
        if self._session is not None and self._session.slot != slot:
            self._interrupt(manual=False)
        if slot is not None and self._session is None:
            try:
                self._start(store, slot, "")
            except PassingReadError as error:
                store.report("unread", f"{error}. The next request tries again.")

    def _useful_slots(self, store: Store) -> Sequence[str]:
        """The automatic captures that would add to what is stored."""
        stored = store.calibration
        if store.restart_asked or stored is None or (self._settings.calibration, stored.kind) == ("covariance", "rms"):
            return ("automatic",)
        if not stored.provisional:
            return ()
        return IMPROVING_SLOTS if stored.forwards < SETTLED_FORWARDS else ("plain",)

    def _slot_to_run(self, store: Store, useful: Sequence[str]) -> str | None:
        """Which of them can go on with the adapters that are on now."""
        if not store.restart_asked and (store.unread or not self._settings.capture):
            return None
        if "automatic" in useful or store.calibration is None:
            return "automatic"
        if not self._adapters:
            return "plain" if "plain" in useful else None
        under_way = self._session is not None and self._session.slot == "adapted"
        unseen = not self._adapters <= store.calibration.adapters
        return "adapted" if "adapted" in useful and (under_way or unseen) else None

    def _start(self, store: Store, slot: str, task: str) -> CaptureSession:
        self._jobs.wait()
        stored = store.calibration
        improves_a_sketch = slot in IMPROVING_SLOTS and stored is not None and stored.kind == "covariance"
        sketched = self._settings.calibration != "rms" or improves_a_sketch
        earlier = store.partial(slot)
        if earlier is None or earlier.task != task or (sketched and earlier.kind == "rms"):
            earlier = Calibration(store.checkpoint, {}, task=task)
        on_forward = None if slot == "manual" else self._on_forward
        capture = Capture(self._model, self._components, sketched, on_forward, earlier.forwards)
        capture.start()
        self._session = CaptureSession(
            capture,
            store,
            slot,
            earlier,
            earlier.position,
            saved_forwards=capture.forwards,
            saved_at=time.monotonic(),
            replaces=None if stored is None else stored.id,
            adapters=earlier.adapters,
            noted_forwards=capture.forwards,
        )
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
        session.note(self._adapters)
        result, store, slot, replaces = session.result(), session.store, session.slot, session.replaces
        denoisers = [self._components[name] for name in self._model.denoisers if name in self._components]
        asked_for = slot == "manual" or store.restart_asked
        store.restart_asked = False

        def save() -> None:
            calibration = replace(result(), task="", position=0)
            stored = _stored_now(store) if add or not asked_for else None
            store.drop_partials(slot)
            prefixes = tuple(layer_key(fingerprint, "") for fingerprint in denoisers)
            if not any(key.startswith(prefixes) for key in calibration.statistics):
                store.report("empty", "the denoiser was given no finite input, so nothing is stored.")
                return
            if stored is not None and not asked_for and stored.id != replaces and not _is_better(calibration, stored):
                return  # another process finished first, and its images already carry that id
            if stored is not None and (add or slot == "adapted"):
                calibration = stored.merged(calibration)
            elif stored is not None and slot == "plain":  # a cached prompt keeps the text encoders from running
                calibration = replace(calibration, statistics={**stored.statistics, **calibration.statistics})
            store.save(calibration)
            log.info("Calibration: %d layers, from %d forwards", len(calibration.statistics), calibration.forwards)

        self._jobs.submit(save, wait=not session.capture.accelerated)
        self._session = None

    def _interrupt(self, manual: bool) -> None:
        """Stop the manual or the automatic capture, if that runs, and save it to be resumed."""
        session = self._session
        if session is not None and (session.slot == "manual") == manual:
            session.capture.stop()
            if session.capture.forwards > session.saved_forwards:
                self.checkpoint(session)
            self._jobs.wait()
            self._session = None

    def _discard(self) -> None:
        """Stop the automatic capture, if one runs, and drop what it has found."""
        session = self._session
        if session is not None and session.slot != "manual":
            session.capture.stop()
            self._jobs.wait()
            self._session = None
            session.store.drop_partials(session.slot)
        self._jobs.wait()


def _stored_now(store: Store) -> Calibration | None:
    """For work that would replace it. Raises PassingReadError if that can't be known."""
    store.refresh()
    if store.unread:
        raise PassingReadError(store.problem)
    return store.calibration


def _is_better(ours: Calibration, theirs: Calibration) -> bool:
    if ours.kind != theirs.kind:
        return ours.kind == "covariance"
    return theirs.provisional and not ours.provisional


_open: weakref.WeakSet[Calibrator] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for calibrator in list(_open):
        calibrator.close()
