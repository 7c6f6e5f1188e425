"""The `lora` extra network, in place of the WebUI's own. A request has one owner: this, or the one it wraps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from modules.logger import log

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin, notices, parameters, preferences
from loragraft.hosts.sdnext.generation import Generation, is_hires
from loragraft.hosts.sdnext.options import ValidatedOptions
from loragraft.hosts.sdnext.outcome import Outcome, Verdict
from loragraft.hosts.sdnext.ownership import HandBack, claim
from loragraft.hosts.sdnext.request import Request
from loragraft.hosts.sdnext.session import Session, loaded_model
from loragraft.settings import Settings

GENERATION = "loragraft_generation"
"""The attribute of the WebUI's request that holds its `Generation`. One that comes with its own is not the user's."""
AS_MOUNTED = "loragraft_as_mounted"
"""The attribute that is true of a job's own request, if that is to run with the adapters that the job has put on."""


class Network:
    """The `lora` extra network, which the WebUI calls with a prompt's tags before each pass.

    It hosts the adapters on a quantized model, and hands all else back to the built-in network.
    `last` is the user's latest generation.
    """

    name = "lora"

    def __init__(self, builtin_network: Any) -> None:
        self.builtin_network, self.session = builtin_network, Session()
        self.last = Generation()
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
        if getattr(p, AS_MOUNTED, False):
            return
        generation, choices = self._generation_of(p), preferences.read(p)
        self.end_schedules()
        if is_hires(p):
            self._add_what_running_showed(p)
        filters = {"step": step, "include": include, "exclude": exclude}
        with parameters.pass_of(p.extra_generation_params, is_hires(p)):
            try:
                outcome = self._handle(p, params_list, choices, filters)
            except Exception as error:  # the WebUI would log it and generate anyway, with the previous adapters on
                if not isinstance(error, AdapterError):
                    log.exception("loragraft: the request failed")
                outcome = Outcome(Verdict("failed", f"failed: {builtin.without_folder(error)}"))
                self._remove_all(p)
        if outcome.verdict.state == "failed":
            notices.warn(f"{outcome.verdict.headline} (no adapter is on in this pass)")
        parameters.record_result(p.extra_generation_params, outcome, is_hires(p))
        if self.session.quantized:
            parameters.record_settings(p.extra_generation_params, outcome, choices, _reaches_text_encoders(filters))
        tags = " ".join(f"<lora:{':'.join(params.items)}>" for params in params_list)
        generation.add(p, tags, loaded_model(), outcome)

    def deactivate(self, p: Any, force: bool = False) -> None:
        self._add_what_running_showed(p)
        with builtin.fusing_disabled(self.session.quantized):
            self.builtin_network.deactivate(p, force=force)

    def end_schedules(self) -> None:
        while self._schedule_hooks:
            self._schedule_hooks.pop().remove()

    def take_over(self, p: Any) -> None:
        """Remove what the built-in network applied, before a graft works on the model."""
        self._remove_builtin_adapters(p)
        self.session.refresh()  # it reloads a compiled model to remove an adapter

    def _generation_of(self, p: Any) -> Generation:
        if not hasattr(p, GENERATION):
            if p.extra_generation_params is not self.last.fields:
                self.last = Generation(p.extra_generation_params)
                notices.posted.clear()
            setattr(p, GENERATION, self.last)
        generation: Generation = getattr(p, GENERATION)
        return generation

    def _add_what_running_showed(self, p: Any) -> None:
        """After a pass, before the WebUI writes its parameters: layers that never ran, or a lack of room on the GPU."""
        generation, graft = getattr(p, GENERATION, None), self.session.graft
        if generation is None or not generation.passes or graft is None:
            return
        latest, never_ran = generation.passes[-1], graft.never_ran()
        report, verdict = latest.outcome.report, latest.outcome.verdict
        if report is None:
            return
        new = [each for each in dict.fromkeys([*report.warnings, *never_ran]) if each not in latest.outcome.warnings]
        if never_ran:
            verdict = max(verdict, Verdict("partial", "partial: some layers never ran"), key=lambda each: each.severity)
        outcome = replace(latest.outcome, verdict=verdict, warnings=[*latest.outcome.warnings, *new])
        generation.correct_latest(outcome)
        parameters.record_result(p.extra_generation_params, outcome, latest.hires)

    def _handle(
        self, p: Any, params_list: Sequence[Any], choices: ValidatedOptions, filters: dict[str, Any]
    ) -> Outcome:
        self.session.refresh()
        tags = [params.items for params in params_list]
        steps = (p.hr_second_pass_steps if is_hires(p) else 0) or p.steps
        claimed = claim(self.session, tags, steps, _reaches_text_encoders(filters), choices.enabled)
        if isinstance(claimed, HandBack):
            self._hand_back(p, params_list, filters)
            return _handed_back(p, params_list, claimed)
        outcome = self._host(p, claimed, choices.settings)
        outcome = replace(outcome, warnings=[*choices.warnings, *outcome.warnings])
        for warning in outcome.warnings:
            if outcome.report is None or warning not in outcome.report.warnings:  # the library logs its own
                notices.warn(warning)
        return outcome

    def _host(self, p: Any, request: Request, settings: Settings) -> Outcome:
        self.take_over(p)
        graft = self.session.attach(settings)
        report = graft.adjust(request.uses()) if is_hires(p) else graft.apply(request.uses())
        self._clear_prompts_if_changed(graft.text_encoder_state())
        if not request.paths:
            builtin.clear_loaded_list()
            return request.outcome(report)
        self._schedule_hooks = request.follow_schedules(self.session.require_model(), graft.adjust)
        builtin.load_embeddings(report)
        builtin.list_as_loaded(p, request.names, request.files)
        notices.inform(f"{report.summary()} ({report.seconds:.2f} s)")
        solved = graft.depends_on_calibration() or not all(adapter.exact for adapter in report.adapters)
        return replace(request.outcome(report), depends_on_calibration=solved)

    def _hand_back(self, p: Any, params_list: Sequence[Any], filters: dict[str, Any]) -> None:
        """Leave the model altogether: the WebUI replaces tensors and modules as it applies an adapter."""
        if self.session.graft is not None:
            builtin.clear_loaded_list()  # of our adapters, which the WebUI would take for its own
        self.session.detach()
        builtin.own_capture.resume()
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
        graft = self.session.graft
        if graft is not None:
            graft.apply({})
        self._remove_builtin_adapters(p)

    def _clear_prompts_if_changed(self, state: object) -> None:
        if state != self._text_encoder_state:
            builtin.clear_prompt_caches()
        self._text_encoder_state = state


def _reaches_text_encoders(filters: Mapping[str, Any]) -> bool:
    return "text_encoder" not in (filters["exclude"] or ())


def _handed_back(p: Any, params_list: Sequence[Any], hand_back: HandBack) -> Outcome:
    """What the WebUI made of a request. It only logs an adapter that it rejects, and generates without it."""
    applied, rejected = builtin.applied_and_rejected(p, params_list)
    if hand_back.unusual:
        notices.warn(hand_back.verdict.headline)
    if not rejected:
        return Outcome(hand_back.verdict) if applied else Outcome()
    listed = builtin.listed()
    causes = [
        f"SD.Next could not apply '{name}': its log says why" if name in listed else builtin.unknown_name(name)
        for name in rejected
    ]
    if not applied:
        headline = f"failed: SD.Next applied nothing ({hand_back.verdict.headline})"
        return Outcome(Verdict("failed", headline, 0.0), causes)
    count = len(applied) + len(rejected)
    headline = f"partial: SD.Next applied {len(applied)} of {count} adapters ({hand_back.verdict.headline})"
    return Outcome(Verdict("partial", headline, len(applied) / count), causes)
