"""What became of one pass's request, or would become of an inspected file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from loragraft.settings import Use

if TYPE_CHECKING:
    from loragraft.report import AdapterReport, LayerReport, Report

STATES = ("none", "exact", "compressed", "handed back", "partial", "failed")
"""From best to worst."""


class Verdict(NamedTuple):
    """One of STATES, and its few words. `share` is how much fits or is kept, which orders verdicts of one state."""

    state: str
    headline: str
    share: float = 1.0

    @property
    def severity(self) -> tuple[int, float]:
        return STATES.index(self.state), -self.share

    def as_json(self) -> dict[str, str]:
        return {"state": self.state, "headline": self.headline}


@dataclass(frozen=True)
class TaggedAdapter:
    """One adapter of an `Outcome`, under the name that its tag gave it.

    fit: the share of the file's tensors that reach the model.
    """

    name: str
    fit: float = 1.0
    trigger_words: Sequence[str] = ()


@dataclass(frozen=True)
class Outcome:
    """What became of one request. The network makes it; the page, the API and the image's parameters show it.

    warnings: concern the image. remarks: are only for whoever opens the tab.
    adapters: by path, as in `report` and `uses`. Those two are given only if loragraft hosts the request.
    """

    verdict: Verdict = Verdict("none", "no adapter")  # noqa: RUF009 (a tuple)
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()
    report: Report | None = None
    adapters: Mapping[str, TaggedAdapter] = field(default_factory=dict)
    uses: Mapping[str, Use] = field(default_factory=dict)
    depends_on_calibration: bool = False

    def as_json(self) -> dict[str, Any]:
        return {
            **self.verdict.as_json(),
            "warnings": list(self.warnings),
            "remarks": list(self.remarks),
            "calibration": None if self.report is None else self.report.calibration,
            "adapters": [self._adapter_as_json(path) for path in self.adapters],
        }

    def _adapter_as_json(self, path: str) -> dict[str, Any]:
        tagged, report = self.adapters[path], self.report
        about = {"name": tagged.name, "trigger_words": list(tagged.trigger_words)}
        if report is None:
            return {**about, **self.verdict.as_json(), "seconds": 0.0, "bytes": 0, "layers": [], "skipped": []}
        (totals,) = [each for each in report.adapters if each.adapter == path]
        return {
            **about,
            **verdict_on([totals], self.adapters).as_json(),
            "seconds": totals.seconds,
            "bytes": totals.bytes,
            "layers": [_layer_as_json(layer) for layer in report.layers if layer.adapter == path],
            "skipped": [{"key": each.key, "reason": each.reason} for each in report.skipped if each.adapter == path],
        }


def verdict_on(totals: Sequence[AdapterReport], adapters: Mapping[str, TaggedAdapter]) -> Verdict:
    """On some adapters of a report together."""
    if not any(each.layers for each in totals):
        return Verdict("failed", "no layer changed", 0.0)
    fidelity = fidelity_of(totals)
    fits = [(adapters[each.adapter].fit if each.layers else 0.0, adapters[each.adapter].name) for each in totals]
    fit, name = min(fits)
    if fit == 1:
        return fidelity
    subject = name if len(totals) > 1 else "the file"
    shortfall = f"{_percent(fit)} of {subject} applies" if fit else f"{subject} did nothing"
    kept = "" if fidelity.state == "exact" else f", {fidelity.headline}"
    return Verdict("partial", f"partial: {shortfall}{kept}", fit)


def fidelity_of(totals: Sequence[AdapterReport]) -> Verdict:
    if all(each.exact for each in totals):
        return Verdict("exact", "exact")
    kept = fmean(each.retained for each in totals if not each.exact)
    return Verdict("compressed", f"{_percent(kept)} kept", kept)


def _percent(share: float) -> str:
    """Rounded down, so that only the whole reads as whole."""
    return f"{min(99, math.floor(100 * share))}%" if share >= 0.01 else "under 1%"


def _layer_as_json(layer: LayerReport) -> dict[str, Any]:
    fields = asdict(layer)
    del fields["adapter"]
    return fields
