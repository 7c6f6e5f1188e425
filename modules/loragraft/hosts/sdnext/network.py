"""The `lora` extra network, in place of the WebUI's own. A request has one owner: this, or the one it wraps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modules.logger import log

from loragraft.errors import AdapterError
from loragraft.host import is_text_encoder
from loragraft.hosts.sdnext import builtin, notices, parameters, preferences
from loragraft.hosts.sdnext.options import ValidatedOptions
from loragraft.hosts.sdnext.outcome import Outcome
from loragraft.hosts.sdnext.request import Request
from loragraft.hosts.sdnext.session import Session
from loragraft.settings import Settings, Use

if TYPE_CHECKING:
    from loragraft.graft import ShellGraft
    from loragraft.report import Report

TEXT_ENCODERS_OFF = "its text-encoder layers are off until you tick 'LoRA native apply to text encoder' in Settings"


class Network:
    """The `lora` extra network, which the WebUI calls with a prompt's tags before each pass.

    It hosts the adapters on a quantized model, and hands all else back to the built-in network.
    `last` is what became of the latest request.
    """

    name = "lora"

    def __init__(self, builtin_network: Any) -> None:
        self.builtin_network, self.session = builtin_network, Session()
        self.last = Outcome()
        self._recording = True
        self._builtin_filters: dict[str, Any] = {}
        self._schedule_hooks: list[Any] = []
        self._text_encoder_state: object = None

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
            outcome = self._handle(p, params_list, choices, {"step": step, "include": include, "exclude": exclude})
        except Exception as error:  # the WebUI would log it and generate anyway, with the previous adapters on
            if not isinstance(error, AdapterError):
                log.exception("loragraft: the request failed")
            outcome = Outcome.failed(error, builtin.folder())
            notices.warn(f"{outcome.headline}. This image has no adapter.")
            self._remove_all(p)
        parameters.record(p.extra_generation_params, outcome, choices.settings, hires)
        keeps_first_pass = hires and (outcome.state == "none" or self.last.state == "failed")
        if self._recording and not keeps_first_pass:
            self.last = outcome

    def deactivate(self, p: Any, force: bool = False) -> None:
        with builtin.fusing_disabled(self.session.quantized):
            self.builtin_network.deactivate(p, force=force)

    def attach_to_loaded_model(self) -> None:
        """Attach as soon as a model is loaded, so that its first generation already counts towards calibration."""
        self.session.refresh()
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

    def take_over(self, p: Any, settings: Settings) -> ShellGraft:
        """Remove what the built-in network applied, and return the graft."""
        self._remove_builtin_adapters(p)
        self.session.refresh()  # it reloads a compiled model to remove an adapter
        return self.session.attach(settings)

    def apply(self, graft: ShellGraft, uses: Mapping[str, Use], same_image: bool = False) -> Report:
        report = graft.adjust(uses) if same_image else graft.apply(uses)
        self._clear_prompts_if_changed(graft.text_encoder_state())
        return report

    def _handle(
        self, p: Any, params_list: Sequence[Any], choices: ValidatedOptions, filters: dict[str, Any]
    ) -> Outcome:
        self.session.refresh()
        model = self.session.model
        if model is None or not self.session.quantized or not choices.enabled:
            self._hand_back(p, params_list, filters)
            state = "loragraft is off" if self.session.quantized else "the model is not quantized"
            return Outcome("handed back", f"left to SD.Next: {state}") if params_list else Outcome()
        request = Request(p, params_list, model, text_encoders="text_encoder" not in (filters["exclude"] or ()))
        if (reason := builtin.reason_to_hand_back(request.files)) is not None:
            self._hand_back(p, params_list, filters)
            notices.warn(f"handed back: {reason}")
            return Outcome("handed back", f"handed back: {reason}")
        warnings = choices.warnings + request.warnings
        for warning in warnings:
            notices.warn(warning)
        return self._host_tags(p, request, choices.settings, warnings)

    def _host_tags(self, p: Any, request: Request, settings: Settings, warnings: list[str]) -> Outcome:
        graft = self.take_over(p, settings)
        uses = request.uses()
        report = self.apply(graft, uses, same_image=bool(getattr(p, "is_hr_pass", False)))
        if not uses:
            builtin.clear_loaded_list()
            return Outcome(warnings=warnings)
        self._schedule_hooks = request.follow_schedules(self.session.require_model(), graft.adjust)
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
        self.session.detach()
        if self.session.quantized:
            tags = [params.items for params in params_list]
            self._clear_prompts_if_changed((tags, filters["exclude"]) if tags else None)
        if params_list:
            self._builtin_filters = filters
        with builtin.fusing_disabled(self.session.quantized):
            self.builtin_network.activate(p, params_list, **filters)

    def _remove_builtin_adapters(self, p: Any) -> None:
        """Under the filters that it last applied with: under any others it finds nothing to remove."""
        with builtin.fusing_disabled(self.session.quantized):
            self.builtin_network.activate(p, [], **self._builtin_filters)

    def _remove_all(self, p: Any) -> None:
        self.end_schedules()
        builtin.clear_loaded_list()
        self._clear_prompts_if_changed(None)
        if (graft := self.session.graft) is not None:
            graft.apply({})
        self._remove_builtin_adapters(p)

    def _clear_prompts_if_changed(self, state: object) -> None:
        if state != self._text_encoder_state:
            builtin.clear_prompt_caches()
        self._text_encoder_state = state
