"""A prompt's tags, joined to the WebUI's files, settings and sampling steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loragraft.errors import AdapterError
from loragraft.files.stamp import FileStamp, file_stamp
from loragraft.host import is_text_encoder
from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.outcome import Outcome, TaggedAdapter, verdict_on
from loragraft.hosts.sdnext.session import pipeline
from loragraft.prompts.request import TagContext, TagRequest
from loragraft.prompts.tags import parse_tag
from loragraft.settings import Use
from modules import shared

if TYPE_CHECKING:
    from loragraft.adapters import Summary
    from loragraft.layers.discovery import Model
    from loragraft.report import Report

TURN_ON_TEXT_ENCODERS = "tick 'LoRA native apply to text encoder' in Settings"


class Request(TagRequest):
    """The tags of one SD.Next pass, each as its fields. `files` are the WebUI's records of their adapters."""

    def __init__(self, tags: Sequence[Sequence[str]], steps: int, model: Model, text_encoders: bool) -> None:
        from modules.merging import merge_presets

        self._text_encoders = text_encoders
        parsed = [parse_tag(fields, shared.opts.extra_networks_default_multiplier) for fields in tags]
        presets = {**merge_presets.BLOCK_WEIGHTS_PRESETS, **merge_presets.SDXL_BLOCK_WEIGHTS_PRESETS}
        context = replace(TagContext.of(model, pipeline(), steps), presets=presets, text_encoders=text_encoders)
        super().__init__(parsed, context, self._find)

    def follow_schedules(self, model: Model, adjust: Callable[[dict[str, Use]], object]) -> list[Any]:
        """Hook the denoisers to set the strengths before each step, which the WebUI doesn't. Returns the handles."""
        # The pipeline's attribute: if the denoiser is compiled, that is the wrapper, whose hooks do run.
        denoisers = (getattr(pipeline(), name) for name in model.denoisers)
        return self.hook_schedules(denoisers, _progress, adjust)

    def outcome(self, report: Report) -> Outcome:
        """What to tell the user, given the report of hosting `uses()`."""
        if not self.paths:
            return Outcome(warnings=self.warnings)
        unused = Counter(each.adapter for each in report.skipped if _is_a_loss(each.reason))
        adapters = {}
        for path, name in zip(self.paths, self.names, strict=True):
            summary = describe(path)
            adapters[path] = TaggedAdapter(name, 1 - unused[path] / summary.tensors, summary.trigger_words)
        warnings, remarks = [*self.warnings, *report.warnings], []
        for totals in report.adapters:
            name = adapters[totals.adapter].name
            if self._text_encoders or not any(map(is_text_encoder, totals.components)):
                continue
            if all(map(is_text_encoder, totals.components)):
                warnings.append(f"'{name}' did nothing, as it is for the text encoder only: {TURN_ON_TEXT_ENCODERS}")
            else:
                remarks.append(f"'{name}': its text-encoder layers are off until you {TURN_ON_TEXT_ENCODERS}")
        return Outcome(verdict_on(report.adapters, adapters), warnings, remarks, report, adapters, self.uses())

    def _find(self, names: list[str]) -> list[str]:
        self.files = builtin.files(names)
        for name, file in zip(names, self.files, strict=True):
            if file is None:
                raise AdapterError(builtin.unknown_name(name))
        return [file.filename for file in self.files]


def _is_a_loss(reason: str) -> bool:
    """Whether a key that was skipped for this reason takes anything from the adapter."""
    from loragraft.adapters import EMBEDDING_REASON

    return not reason.startswith((EMBEDDING_REASON, "not a tensor", "a fused copy of"))


def describe(path: str) -> Summary:
    """What a file is, read again only when it has changed. Raises AdapterError."""
    return _describe(path, file_stamp(Path(path)))


@lru_cache(maxsize=64)
def _describe(path: str, _stamp: FileStamp) -> Summary:
    from loragraft import adapters

    return adapters.describe(path)


def _progress() -> tuple[int, int | None]:
    return shared.state.sampling_step, getattr(pipeline(), "_num_timesteps", None)
