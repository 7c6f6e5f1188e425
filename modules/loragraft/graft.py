"""The graft: a model that hosts adapters. `Graft` is the public facade, and `ShellGraft` adds what shells need."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from loragraft.calibration import Calibration, Calibrator, CaptureSession, Status
from loragraft.host import Host, is_text_encoder
from loragraft.hosting.mounting import MountedRequest
from loragraft.hosting.plan import RequestPlan, plan_request
from loragraft.hosting.prepare import AdapterCache, PreparedAdapter, compresses_as_released, prepare_from_header
from loragraft.hosting.ram import return_freed_memory
from loragraft.hosting.reach import RunWatch
from loragraft.hosting.request import Request, RequestedAdapter, Source, Strength, parse, unmatched
from loragraft.hosting.sharing import Neighbour, discover_base, sharing_warnings
from loragraft.layers.discovery import Model
from loragraft.report import Progress, Report
from loragraft.settings import Settings, Use
from loragraft.solver.precision import no_autocast

if TYPE_CHECKING:
    from loragraft.convert.conversion import Conversion, Output

log = logging.getLogger("loragraft")

StrPath = str | os.PathLike[str]

_grafts: weakref.WeakKeyDictionary[nn.Module, Graft] = weakref.WeakKeyDictionary()
"""By denoiser. It keeps a graft alive, and capturing, for as long as its model lives."""


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """A request that is read, compressed and planned for `model`. A shell may keep it, and mount it many times.

    It holds no memory on the device, and keeps no module alive.
    """

    model: Model
    entries: Sequence[RequestedAdapter]
    strengths: Sequence[float]
    plan: RequestPlan
    warnings: Sequence[str]

    def report(self) -> Report:
        plan = self.plan
        files = [adapter.outcome(entry.label) for entry, adapter in zip(self.entries, plan.adapters, strict=True)]
        calibration = None if plan.calibration is None else plan.calibration.id
        return Report(plan.layer_reports, self.strengths, files, self.warnings, calibration)


class Graft:
    """A model that hosts adapters, made by `loragraft.attach`.

    It holds the model weakly, and lets go of everything when the model is freed.
    Its attributes `model`, `calibrator` and `request` are internal: neither programs nor shells use them.
    """

    def __init__(self, host: Host, settings: Settings) -> None:
        roots = host.components()
        self._host = host
        self._settings = settings
        self._lock = threading.RLock()
        self._cache = AdapterCache()
        self._mounted = MountedRequest(RequestPlan(), host)
        self._watch = RunWatch()
        self._sharing: list[str] = []
        self._detached = False
        self.request: Sequence[RequestedAdapter] = ()
        self.model = self._discover(roots)
        self._register(roots)
        self.calibrator = Calibrator(self.model, settings)
        if settings.accelerate:
            self.apply({})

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

    def apply(self, request: Request) -> Report:
        """Replace the previous request with {source: strength}, or with [(source, strength), ...].

        A source is a path, "hf://owner/repo[/file]" or a state dict. After any error, the previous request stands.
        """
        return self._apply(request, keep_calibration=False)

    @contextmanager
    def using(self, request: Request) -> Iterator[Report]:
        """Hold the model for this thread with these adapters on, then put the earlier request back.

        Other threads' calls on this graft wait until the block ends.
        """
        with self._lock:
            mounted = self._mounted
            earlier = PreparedRequest(self.model, self.request, mounted.strengths.values, mounted.plan, ())
            report = self.apply(request)
            try:
                yield report
            finally:
                if not self._detached:
                    self._put_back(earlier)

    def adjust(self, request: Request) -> Report:
        """`apply` within a generation: it keeps the calibration of the last request, even if a newer one is ready."""
        return self._apply(request, keep_calibration=True)

    def inspect(self, path: Source, use: Strength = 1.0) -> Report:
        """What `apply` would do with a file, from its header. It changes nothing, and works on a meta-device model."""
        with self._working():
            (entry,) = parse([(path, use)])
            adapter = prepare_from_header(entry, self.model, self._settings)
            return self._plan([entry], [adapter], None).report()

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """Capture from every row of the forwards made within, and store the result on exit."""
        with self._current_calibrator().calibrating():
            yield

    def export(
        self,
        path: StrPath,
        overwrite: bool = False,
        *,
        rank: int | None = None,
        progress: Progress | None = None,
        reader: str | None = None,
    ) -> Report:
        """Write the current request as one plain LoRA file. `progress(done, total)` may raise to stop it.

        `reader` names the program that will load it: "diffusers", "comfyui", "sdnext" or "kohya".
        """
        from loragraft.convert.export import export

        with self._working():
            self._check_weights()
            calibration = self.calibrator.current()
            return export(
                self.model,
                self.request,
                calibration,
                self._settings,
                path,
                overwrite=overwrite,
                rank=rank,
                progress=progress,
                reader=reader,
            )

    def restore(
        self,
        reference: Any,
        path: StrPath,
        rank: int = 64,
        *,
        ranks: Mapping[str, int] | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
        reader: str | None = None,
    ) -> Report:
        """Write a LoRA that undoes quantization error against `reference`, the float model or its checkpoint.

        `ranks` sets other ranks by module path or glob; 0 skips a layer. A stopped run resumes.
        """
        from loragraft.convert.restore import restore

        with self._working():
            self._check_weights()
            calibration = self.calibrator.current()
            return restore(
                self.model,
                reference,
                calibration,
                self._settings,
                path,
                rank=rank,
                ranks=ranks,
                overwrite=overwrite,
                progress=progress,
                reader=reader,
            )

    def detach(self) -> None:
        """Remove all adapters and stop capturing. No trace is left on the model."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._detached:
                return
            self._remove_adapters()
            self.calibrator.close()
            self._unregister()
            self._detached = True

    def _apply(self, request: Request, keep_calibration: bool) -> Report:
        started = time.perf_counter()
        with self._working():
            report = self._mount(self._prepare(parse(request), keep_calibration))
            if self._cache.dropped:
                self._cache.return_dropped_memory()
            report.seconds = time.perf_counter() - started
            return report

    def _put_back(self, earlier: PreparedRequest) -> None:
        """Its files are not read again, unless the model has become another."""
        with self._working():
            self._mount(earlier if earlier.model is self.model else self._prepare(earlier.entries, False))

    def _prepare(
        self, entries: Sequence[RequestedAdapter], keep_calibration: bool, progress: Progress | None = None
    ) -> PreparedRequest:
        if not keep_calibration:
            self._check_weights(thoroughly=bool(entries) and not _only_uses_differ(entries, self.request))
        calibration = self._mounted.plan.calibration if keep_calibration else self.calibrator.current()
        adapters = self._cache.prepare(entries, self.model, self._settings, calibration, progress)
        return self._plan(entries, adapters, calibration)

    def _plan(
        self, entries: Sequence[RequestedAdapter], adapters: Sequence[PreparedAdapter], calibration: Calibration | None
    ) -> PreparedRequest:
        pairs = list(zip(entries, adapters, strict=True))
        strengths = [strength for entry, adapter in pairs for strength in entry.strengths(adapter.names)]
        plan = plan_request(self.model, entries, adapters, strengths, self._settings, calibration, self._mounted.plan)
        warnings = [warning for entry, adapter in pairs for warning in self._warnings(entry, adapter, plan)]
        return PreparedRequest(self.model, entries, strengths, plan, warnings)

    def _mount(self, prepared: PreparedRequest) -> Report:
        """If its plan is on already, only strengths change. A strength that reaches or leaves 0 makes a new plan."""
        plan, mounted = prepared.plan, self._mounted
        new = mounted if plan is mounted.plan else MountedRequest(plan, self._host, prepared.strengths)
        report = prepared.report()
        if prepared.warnings and plan.adapters != mounted.plan.adapters:
            log.warning("%s", "; ".join(prepared.warnings))
        sharing = list(sharing_warnings(self.model, plan, self._neighbours()))
        if sharing and sharing != self._sharing:
            log.warning("%s", "; ".join(sharing))
        self._sharing = sharing
        report.warnings += sharing
        try:
            self.calibrator.note_adapters(_names(prepared.entries))
            self._swap(new, prepared.entries, prepared.strengths)  # last, so that no error can follow the change
        except BaseException:
            self.calibrator.note_adapters(_names(self.request))
            raise
        report.warnings += [*new.residency.warnings, *self._watch.found]
        self._watch.report_warnings = new.residency.report_warnings = report.warnings
        return report

    def _swap(self, new: MountedRequest, entries: Sequence[RequestedAdapter], strengths: Sequence[float]) -> None:
        """The one place where the model changes: wholly, or not at all."""
        old, old_entries, old_strengths = self._mounted, self.request, self._mounted.strengths.values
        old_watch = self._watch
        watch = old_watch if new is old else RunWatch(new.plan.layers)
        try:
            self._host.reserve(new.needs)
            if new is not old:
                old_watch.announce_compiled()
                old_watch.remove()
                new.replace(old)
                watch.install()
            elif strengths != old_strengths:
                old.set_strengths(strengths)
            self._mounted, self.request, self._watch = new, entries, watch
        except BaseException:  # an interrupt too
            if new is not old:
                watch.remove()
                old.replace(new)
                old_watch.install()
            else:
                old.set_strengths(old_strengths)
            self._mounted, self.request, self._watch = old, old_entries, old_watch
            self._host.reserve(old.needs)
            raise

    def _remove_adapters(self) -> None:
        self._swap(MountedRequest(RequestPlan(), self._host), (), ())
        self._cache = AdapterCache()
        return_freed_memory()

    def _warnings(self, entry: RequestedAdapter, prepared: PreparedAdapter, plan: RequestPlan) -> list[str]:
        warnings = list(prepared.warnings)
        if entry.label in plan.shortfalls:
            warnings.append(plan.shortfalls[entry.label])
        if prepared.skipped:
            key, reason = prepared.skipped[0]
            warnings.append(f"{len(prepared.skipped)} keys are not used, such as {key!r}: {reason}")
        if entry.use.blocks and (patterns := unmatched(self.model.names, tuple(entry.use.blocks))):
            warnings.append(f"the model has no block {', '.join(map(repr, patterns))}")
        return [f"{entry.path.name!r}: {text}" for text in warnings]

    @contextmanager
    def _working(self) -> Iterator[None]:
        """One piece of work at a time, on the model as it is now, whatever modes the caller is in."""
        with self._lock, torch.inference_mode(False), torch.no_grad(), no_autocast():
            if self._detached:
                raise RuntimeError("this graft was detached, or its model was freed: a graft keeps no model alive")
            self._rediscover()
            yield

    def _rediscover(self) -> None:
        """Look at the model anew if a component or a layer was replaced."""
        roots = self._host.components()
        if not self.model.describes(roots):
            self._renew(roots)

    def _current_calibrator(self) -> Calibrator:
        with self._working():
            self._check_weights()
            return self.calibrator

    def _check_weights(self, thoroughly: bool = True) -> None:
        """Look at the model anew if its weights were changed in place: it is another checkpoint then."""
        weights = self.model.weights
        if weights.changed() if thoroughly else weights.spot_changed():
            self._renew(self._host.components())

    def _renew(self, roots: Mapping[str, nn.Module]) -> None:
        model = self._discover(roots)
        self.calibrator.close()
        self.calibrator = Calibrator(model, self._settings, _names(self.request))
        self._unregister()
        self.model, self._cache = model, AdapterCache()
        self._register(roots)

    def _discover(self, roots: Mapping[str, nn.Module]) -> Model:
        return discover_base(roots, self._host, [self._mounted.plan, *(each.plan for each in self._neighbours())])

    def _neighbours(self) -> list[Neighbour]:
        return [Neighbour(other.model, other._mounted.plan) for other in list(_grafts.values()) if other is not self]

    def _register(self, roots: Mapping[str, nn.Module]) -> None:
        """Become the denoiser's only graft, and hear when the denoiser is freed."""
        denoiser = roots[self.model.denoisers[0]]
        if (earlier := _grafts.get(denoiser)) is not None:
            if earlier.request:
                names = ", ".join(map(repr, _names(earlier.request)))
                log.warning("Attaching ends this denoiser's earlier graft, and takes off %s: apply that again", names)
            earlier.detach()
        _grafts[denoiser] = self
        self._finalizer = weakref.finalize(denoiser, self._on_denoiser_freed)
        self._finalizer.atexit = False

    def _unregister(self) -> None:
        pending = self._finalizer.detach()
        if pending is not None:
            denoiser = pending[0]
            _grafts.pop(denoiser, None)

    def _on_denoiser_freed(self) -> None:
        """Let go of the factors. Other components, such as a shared text encoder, may live on, without adapters."""
        if not self._host.can_replace_components:
            self.detach()
            return
        with self._lock, torch.inference_mode(False), torch.no_grad():  # the pipeline may be given another denoiser
            self._remove_adapters()


def _names(entries: Sequence[RequestedAdapter]) -> list[str]:
    return [entry.path.name for entry in entries]


def _only_uses_differ(entries: Sequence[RequestedAdapter], earlier: Sequence[RequestedAdapter]) -> bool:
    """Whether a request is the earlier one at other strengths."""
    same_files = [entry.label for entry in entries] == [entry.label for entry in earlier]
    return same_files and [entry.use for entry in entries] != [entry.use for entry in earlier]


class ShellGraft(Graft):
    """A graft as a shell, such as the SD.Next extension, makes it from its own `Host`. None of this is public API.

    A shell uses the public methods, `adjust`, and these, and nothing else of a graft.
    """

    def prepare(
        self, request: Request, progress: Progress | None = None, keep_calibration: bool = False
    ) -> PreparedRequest:
        """The first half of `apply`: read, compress and plan. The model doesn't change.

        `progress` counts the layers of each file that has to be read, and may raise to stop.
        `keep_calibration` makes it the first half of `adjust`.
        """
        with self._working():
            return self._prepare(parse(request), keep_calibration, progress)

    def mount(self, prepared: PreparedRequest) -> Report:
        """The second half: replace the request that is on. Nothing is read or solved, so requests can take turns."""
        started = time.perf_counter()
        with self._working():
            if prepared.model is not self.model:
                raise RuntimeError("the model's layers changed since this request was prepared: prepare it again")
            report = self._mount(prepared)
            if self._cache.dropped:
                self._cache.return_dropped_memory()
            report.seconds = time.perf_counter() - started
            return report

    def convert(
        self,
        conversion: Conversion,
        output: Output,
        progress: Progress | None = None,
        refine: Callable[[], object] | None = None,
    ) -> Report:
        """Export, resize, merge or extract, with this model's weights and calibration.

        `refine` runs the model on typical inputs. It is called with a draft of the file on, in place of the request.
        """
        from loragraft.convert.conversion import CalibratedModel
        from loragraft.convert.refinement import refined

        with self._working():
            self._check_weights()
            loaded = CalibratedModel(self.model, self.calibrator.current(), self._settings.calibration)
            if refine is not None:
                loaded = refined(loaded, conversion, output, self._hosting_draft, refine, progress)
            return conversion(output, loaded, progress)

    @contextmanager
    def _hosting_draft(self, path: StrPath, use: Use) -> Iterator[None]:
        """The automatic capture rests meanwhile, since it would store what it saw."""
        settings = self._settings
        self.settings = replace(settings, mode="auto", capture=False)
        try:
            with self.using({path: use}):
                yield
        finally:
            self.settings = settings

    def never_ran(self) -> list[str]:
        """Warnings of mounted layers that the model has passed by. Ask after a generation, before the next request."""
        with self._lock:
            return self._watch.warnings()

    def compresses_as_released(self, request: Request, settings: Settings) -> bool:
        """For the parameters of a compressed image that has no `keep`: whether `settings` compress as it was made.

        It reads headers only. Such an image was made as with `keep=0`, but slow terms were compressed on any layer.
        """
        with self._working():
            return all(compresses_as_released(entry, self.model, settings) for entry in parse(request))

    def text_encoder_state(self) -> object:
        """For a cache of prompts: equal while the text encoders' adapters are the same, and None without any."""
        plan = self._mounted.plan
        adapted = {layer.adapter for layer, _ in plan.layer_reports if is_text_encoder(layer.component)}
        adapters = [(entry.stamp(), entry.use) for entry in self.request if entry.label in adapted]
        calibration = None if plan.calibration is None else plan.calibration.id
        return (adapters, self._settings, calibration) if adapters else None

    def depends_on_calibration(self) -> bool:
        """Whether the solver had a say in the mounted request, even if it then left every layer exact."""
        return any(adapter.solved for adapter in self._mounted.plan.adapters)

    def calibration_status(self) -> Status:
        """It waits for nothing, so a page can poll it during a generation."""
        return self.calibrator.status()

    def calibrating_task(self, task: str) -> AbstractContextManager[CaptureSession]:
        """`calibrating`, which resumes only a stopped block with the same `task`, at the session's `position`."""
        return self._current_calibrator().calibrating(task)

    def refresh_calibration(self) -> None:
        """Look at the data folder again, and start or stop the automatic capture by what is there."""
        with self._working():
            self.calibrator.current()

    def restart_calibration(self) -> None:
        """Capture afresh in the next generations. The stored calibration stays in use until then."""
        self.calibrator.restart()

    def delete_calibration(self) -> None:
        self.calibrator.delete()
