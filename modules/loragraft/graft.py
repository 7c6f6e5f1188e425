"""The Graft: a model that hosts adapters."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from loragraft.calibration import Calibration, Calibrator
from loragraft.hosting.cache import Cache
from loragraft.hosting.layout import lay_out
from loragraft.hosting.mounting import Mounted
from loragraft.hosting.prepare import Prepared, outline, prepare
from loragraft.hosting.request import RequestedAdapter, parse, unmatched
from loragraft.hosting.standing import Standing, rows_of, slots_of
from loragraft.layers.discovery import Model, components_of
from loragraft.report import Progress, Report
from loragraft.settings import Settings, Use

log = logging.getLogger("loragraft")

StrPath = str | os.PathLike[str]

_grafts: weakref.WeakKeyDictionary[nn.Module, Graft] = weakref.WeakKeyDictionary()
"""By denoiser. It keeps a graft alive, and capturing, for as long as its model lives."""


class Graft:
    """Made by `loragraft.attach`. It holds the model weakly, and lets go of everything when the model is freed.

    `device` is for a host that offloads in a way of its own, and knows where the model runs.
    """

    def __init__(self, model: Any, settings: Settings, device: torch.device | None = None) -> None:
        roots = components_of(model)
        self._owner = weakref.ref(model)
        self._settings = settings
        self._lock = threading.RLock()
        self._cache = Cache()
        self._standing = Standing()
        self._detached = False
        self.request: Sequence[RequestedAdapter] = ()
        self.model = Model(roots, None if isinstance(model, nn.Module) else type(model).__name__, device)
        self._claim(roots)
        self.calibrator = Calibrator(self.model, settings)

    @property
    def settings(self) -> Settings:
        """Assign to change them. Hosting follows at the next `apply`."""
        return self._settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        with self._lock:
            if settings != self._settings and not self._detached:
                self.calibrator.configure(settings)
            self._settings = settings

    def apply(self, request: Mapping[Any, float | Use]) -> Report:
        """Replace the previous request with {path: strength}. After any error, the previous request still stands."""
        return self._apply(request, lambda: self.calibrator.current())  # a new model brings a new calibrator

    def adjust(self, request: Mapping[Any, float | Use]) -> Report:
        """`apply` within a generation: it keeps the calibration of the last request, even if a newer one is ready."""
        return self._apply(request, lambda: self._standing.calibration)

    def _apply(self, request: Mapping[Any, float | Use], calibrated: Callable[[], Calibration | None]) -> Report:
        started = time.perf_counter()
        with self._working():
            entries = parse(request)
            calibration = calibrated()
            prepared: list[Prepared] = []
            try:
                prepared.extend(self._prepared(entry, calibration) for entry in entries)
            finally:
                self._cache.trim(prepared)
            pairs = list(zip(entries, prepared, strict=True))
            strengths = [strength for entry, each in pairs for strength in entry.strengths(each.names)]
            standing = self._stand(entries, prepared, strengths, calibration)
            warnings = [notice for entry, each in pairs for notice in self._notices(entry, each)]
            sources = [each.source(entry.label) for entry, each in pairs]
            report = Report(standing.rows, strengths, sources, warnings, calibration.id if calibration else None)
            if warnings and prepared != self._standing.prepared:
                log.warning("%s", "; ".join(warnings))
            self._swap(standing, entries, strengths)  # last, so that no error can follow the change
            report.seconds = time.perf_counter() - started
            return report

    def inspect(self, path: StrPath, use: float | Use = 1.0) -> Report:
        """What `apply` would do with a file, from its header. It changes nothing, and works on a meta-device model."""
        with self._working():
            (entry,) = parse({path: use})
            sketch = outline(entry, self.model, self._settings)
            strengths = entry.strengths(sketch.names)
            loads = lay_out(slots_of([sketch], strengths), [entry.label], self._settings, None)
            return Report(
                rows_of(loads, [entry]), strengths, [sketch.source(entry.label)], self._notices(entry, sketch)
            )

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """Capture from every row of the forwards made within, and store the result on exit."""
        with self._working():
            calibrator = self.calibrator
        with calibrator.calibrating():
            yield

    def export(
        self, path: StrPath, overwrite: bool = False, *, rank: int | None = None, progress: Progress | None = None
    ) -> Report:
        """Write the current request as one plain LoRA file. `progress(done, total)` may raise to stop it."""
        from loragraft.convert.export import export

        with self._working():
            calibration = self.calibrator.current()
            return export(self.model, self.request, calibration, self._settings, path, overwrite, rank, progress)

    def restore(
        self,
        reference: Any,
        path: StrPath,
        rank: int = 64,
        *,
        ranks: Mapping[str, int] | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Report:
        """Write a LoRA that undoes quantization error against `reference`, the float model or its checkpoint.

        `ranks` sets other ranks by module path or glob; 0 skips a layer. A stopped run resumes.
        """
        from loragraft.convert.restore import restore

        with self._working():
            calibration = self.calibrator.current()
            return restore(
                self.model,
                calibration,
                self._settings,
                reference,
                path,
                rank=rank,
                ranks=ranks,
                overwrite=overwrite,
                progress=progress,
            )

    def detach(self) -> None:
        """Remove all adapters and stop capturing. No trace is left on the model."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._detached:
                return
            self._swap(Standing(), (), ())
            self._cache = Cache()
            self.calibrator.close()
            self._disclaim()
            self._detached = True

    def _stand(
        self,
        entries: Sequence[RequestedAdapter],
        prepared: Sequence[Prepared],
        strengths: Sequence[float],
        calibration: Calibration | None,
    ) -> Standing:
        """The request, ready to go on; the standing one itself if only its strengths differ."""
        labels = [entry.label for entry in entries]
        shape = labels, prepared, list(map(bool, strengths)), self._weighting(calibration)
        if shape == self._standing.shape:
            return self._standing
        loads = lay_out(slots_of(prepared, strengths), labels, self._settings, calibration)
        return Standing(shape, prepared, rows_of(loads, entries), Mounted(loads, strengths), calibration)

    def _swap(self, new: Standing, entries: Sequence[RequestedAdapter], strengths: Sequence[float]) -> None:
        old, before, old_strengths = self._standing, self.request, self._standing.mounted.strengths.values
        try:
            if new is not old:
                new.mounted.replace(old.mounted)
            elif strengths != old_strengths:
                old.mounted.restrength(strengths)
            self._standing, self.request = new, entries
        except BaseException:  # an interrupt too
            if new is not old:
                old.mounted.replace(new.mounted)
            else:
                old.mounted.restrength(old_strengths)
            self._standing, self.request = old, before
            raise

    def _weighting(self, calibration: Calibration | None) -> tuple[str, str] | None:
        """All that a compression depends on, of the calibration."""
        return None if calibration is None else (calibration.id, self._settings.calibration)

    def _prepared(self, entry: RequestedAdapter, calibration: Calibration | None) -> Prepared:
        settings, use = self._settings, entry.use
        plan = settings.mode, settings.route, settings.rank, self.model.placement()
        key = entry.stamp(), use.component, use.max_rank, plan
        weighted = self._weighting(calibration)
        if (prepared := self._cache.get(key, weighted)) is None:
            prepared = prepare(entry, self.model, settings, calibration)
            self._cache.put(key, weighted, prepared)
        return prepared

    def _notices(self, entry: RequestedAdapter, prepared: Prepared) -> list[str]:
        said = list(prepared.warnings)
        if prepared.skipped:
            key, reason = prepared.skipped[0]
            said.append(f"{len(prepared.skipped)} keys are not used, such as {key!r}: {reason}")
        if entry.use.blocks and (patterns := unmatched(self.model.names, tuple(entry.use.blocks))):
            said.append(f"the model has no block {', '.join(map(repr, patterns))}")
        return [f"{entry.path.name!r}: {text}" for text in said]

    @contextmanager
    def _working(self) -> Iterator[None]:
        """One piece of work at a time, on the model as it is now, whatever modes the caller is in."""
        with self._lock, torch.inference_mode(False), torch.no_grad(), _no_autocast():
            if self._detached:
                raise RuntimeError("this graft was detached, or its model was freed: a graft keeps no model alive")
            self._follow()
            yield

    def _follow(self) -> None:
        """Look at the model anew if a component or a layer was replaced."""
        owner = self._owner()  # a pipeline is often rebuilt around the same components
        roots = self.model.roots if owner is None else components_of(owner)
        if not self.model.describes(roots):
            model = Model(roots, self.model.pipeline, self.model.device)
            self.calibrator.close()
            self.calibrator = Calibrator(model, self._settings)
            self._disclaim()
            self.model, self._cache = model, Cache()
            self._claim(roots)

    def _claim(self, roots: Mapping[str, nn.Module]) -> None:
        denoiser = roots[self.model.denoisers[0]]
        if (earlier := _grafts.get(denoiser)) is not None:
            earlier.detach()
        _grafts[denoiser] = self
        self._on_unload = weakref.finalize(denoiser, self._unloaded)
        self._on_unload.atexit = False

    def _disclaim(self) -> None:
        if (claim := self._on_unload.detach()) is not None:
            _grafts.pop(claim[0], None)

    def _unloaded(self) -> None:
        """Let go of the factors. Other components, such as a shared text encoder, may live on, without adapters."""
        if self._owner() is None:
            self.detach()
            return
        with self._lock, torch.inference_mode(False), torch.no_grad():  # the pipeline may be given another denoiser
            self._swap(Standing(), (), ())
            self._cache = Cache()


@contextmanager
def _no_autocast() -> Iterator[None]:
    with ExitStack() as undo:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps")):
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield
