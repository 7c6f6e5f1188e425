"""The `lora` extra network, in place of the WebUI's own. A request has one owner: this, or the one it wraps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modules.logger import log

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin, notices, parameters, preferences
from loragraft.hosts.sdnext.options import Choices
from loragraft.hosts.sdnext.outcome import Outcome
from loragraft.hosts.sdnext.request import Request
from loragraft.hosts.sdnext.session import Session
from loragraft.settings import Settings, Use, is_text_encoder

if TYPE_CHECKING:
    from loragraft.graft import Graft
    from loragraft.report import Report

TEXT_ENCODERS_OFF = "its text-encoder layers are off until you tick 'LoRA native apply to text encoder' in Settings"


class Network:
    """`last` is what became of the latest request."""

    name = "lora"

    def __init__(self, inner: Any) -> None:
        self.inner, self.session = inner, Session()
        self.last = Outcome()
        self._recording = True
        self._inner_filters: dict[str, Any] = {}
        self._schedule_hooks: list[Any] = []
        self._on_text_encoders: object = None

    # The dispatcher reads this signature, and passes the filters only if both are named.
    def activate(
        self,
        p: Any,
        params_list: Sequence[Any],
        step: int = 0,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
    ) -> None:
        hires = bool(getattr(p, "is_hr_pass", False))
        choices = preferences.read(p)
        self.end_schedules()
        if not hires:
            parameters.erase(p.extra_generation_params)
        try:
            outcome = self._serve(p, params_list, choices, {"step": step, "include": include, "exclude": exclude})
        except Exception as error:  # the WebUI would log it and generate anyway, with the previous adapters on
            if not isinstance(error, AdapterError):
                log.exception("loragraft: the request failed")
            outcome = Outcome.failed(error, builtin.folder())
            notices.warn(f"{outcome.headline}. This image has no adapter.")
            self._remove_all(p)
        parameters.record(p.extra_generation_params, outcome, choices.settings, hires)
        outranked = hires and (outcome.state == "none" or self.last.state == "failed")  # by the first pass
        if self._recording and not outranked:
            self.last = outcome

    def deactivate(self, p: Any, force: bool = False) -> None:
        with builtin.unfused(self.session.quantized):
            self.inner.deactivate(p, force=force)

    def greet_model(self) -> None:
        """Attach as soon as a model is loaded, so that its first generation already counts towards calibration."""
        self.session.survey()
        choices = preferences.read()
        if choices.enabled and self.session.quantized and not builtin.has_adapters():  # a refiner loads, too
            self.session.attach(choices.settings)

    def end_schedules(self) -> None:
        while self._schedule_hooks:
            self._schedule_hooks.pop().remove()

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For generations of our own, which are not the user's last request."""
        self._recording = False
        try:
            yield
        finally:
            self._recording = True

    def take_over(self, p: Any, settings: Settings) -> Graft:
        self._clear_inner(p)
        self.session.survey()  # it reloads a compiled model to remove an adapter
        return self.session.attach(settings)

    def host(self, graft: Graft, uses: Mapping[str, Use], same_image: bool = False) -> Report:
        report = graft.adjust(uses) if same_image else graft.apply(uses)
        adapted = {layer.adapter for layer in report.layers if is_text_encoder(layer.component)}
        state = [(entry.stamp(), entry.use) for entry in graft.request if entry.label in adapted]
        self._text_encoders_have((state, graft.settings, report.calibration) if state else None)
        return report

    def _serve(self, p: Any, params_list: Sequence[Any], choices: Choices, filters: dict[str, Any]) -> Outcome:
        self.session.survey()
        model = self.session.model
        if model is None or not self.session.quantized or not choices.enabled:
            self._hand_back(p, params_list, filters)
            state = "loragraft is off" if self.session.quantized else "the model is not quantized"
            return Outcome("handed back", f"left to SD.Next: {state}") if params_list else Outcome()
        request = Request(p, params_list, model, text_encoders="text_encoder" not in (filters["exclude"] or ()))
        if (reason := builtin.only_it_can(request.files)) is not None:
            self._hand_back(p, params_list, filters)
            notices.warn(f"handed back: {reason}")
            return Outcome("handed back", f"handed back: {reason}")
        warnings = choices.warnings + request.warnings
        for warning in warnings:
            notices.warn(warning)
        return self._own(p, request, self.take_over(p, choices.settings), warnings)

    def _own(self, p: Any, request: Request, graft: Graft, warnings: list[str]) -> Outcome:
        uses = request.uses()
        report = self.host(graft, uses, same_image=bool(getattr(p, "is_hr_pass", False)))
        if not uses:
            builtin.list_nothing()
            return Outcome(warnings=warnings)
        self._schedule_hooks = request.follow_schedules(graft.model, graft.adjust)
        builtin.load_embeddings(report)
        builtin.list_as_loaded(p, request.names, request.files)
        notices.inform(f"{report.summary()} ({report.seconds:.2f} s)")
        remarks = [
            f"{Path(adapter.adapter).name}: {TEXT_ENCODERS_OFF}"
            for adapter in report.adapters
            if not request.text_encoders and any(map(is_text_encoder, adapter.components))
        ]
        outcome = Outcome.of(report, dict(zip(request.paths, request.names, strict=True)))
        return replace(outcome, warnings=[*warnings, *outcome.warnings], remarks=remarks, uses=uses)

    def _hand_back(self, p: Any, params_list: Sequence[Any], filters: dict[str, Any]) -> None:
        """Leave the model altogether: the WebUI replaces tensors and modules as it applies an adapter."""
        self.session.release()
        if self.session.quantized:
            tags = [params.items for params in params_list]
            self._text_encoders_have((tags, filters["exclude"]) if tags else None)
        if params_list:
            self._inner_filters = filters
        with builtin.unfused(self.session.quantized):
            self.inner.activate(p, params_list, **filters)

    def _clear_inner(self, p: Any) -> None:
        """Under the filters that it last applied with: under any others it finds nothing to remove."""
        with builtin.unfused(self.session.quantized):
            self.inner.activate(p, [], **self._inner_filters)

    def _remove_all(self, p: Any) -> None:
        self.end_schedules()
        builtin.list_nothing()
        self._text_encoders_have(None)
        if (graft := self.session.graft) is not None:
            graft.apply({})
        self._clear_inner(p)

    def _text_encoders_have(self, adapters: object) -> None:
        if adapters != self._on_text_encoders:
            builtin.forget_prompts()
        self._on_text_encoders = adapters
