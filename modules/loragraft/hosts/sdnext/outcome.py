"""What became of a request, as the badge, the tab, the API and the image's parameters tell it."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from loragraft.settings import Use

if TYPE_CHECKING:
    from loragraft.report import AdapterReport, LayerReport, Report

_serials = itertools.count()


@dataclass(frozen=True)
class Outcome:
    """What became of one request: the network makes it, and the API and the image's parameters show it.

    `state` is none, exact, compressed, handed back or failed. `names` has the tags' names for the report's paths.
    `warnings` concern the image; `remarks` are only for whoever opens the tab. `uses` is the request, if hosted.
    """

    state: str = "none"
    headline: str = "no adapter"
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()
    report: Report | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    uses: Mapping[str, Use] = field(default_factory=dict)
    serial: int = field(default_factory=_serials.__next__)

    @classmethod
    def of(cls, report: Report, names: Mapping[str, str]) -> Outcome:
        return cls(*_state_and_headline(report.adapters), report.warnings, report=report, names=names)

    @classmethod
    def failed(cls, error: BaseException, folder: Path) -> Outcome:
        """The reason travels with the image, so it doesn't say where the user keeps the files."""
        reason = str(error).replace(f"{folder}{os.sep}", "") or type(error).__name__
        return cls("failed", f"failed: {reason}")

    def as_json(self) -> dict[str, Any]:
        report = self.report
        return {
            "state": self.state,
            "headline": self.headline,
            "warnings": list(self.warnings),
            "remarks": list(self.remarks),
            "calibration": None if report is None else report.calibration,
            "adapters": [] if report is None else [self._adapter(report, each) for each in report.adapters],
        }

    def _adapter(self, report: Report, adapter: AdapterReport) -> dict[str, Any]:
        state, headline = _state_and_headline([adapter])
        return {
            "name": self.names[adapter.adapter],
            "state": state,
            "headline": headline,
            "seconds": adapter.seconds,
            "bytes": adapter.bytes,
            "layers": [_layer(layer) for layer in report.layers if layer.adapter == adapter.adapter],
            "skipped": [{"key": s.key, "reason": s.reason} for s in report.skipped if s.adapter == adapter.adapter],
        }


def _state_and_headline(adapters: Sequence[AdapterReport]) -> tuple[str, str]:
    if not any(adapter.layers for adapter in adapters):
        return "failed", "no layer changed"
    if all(adapter.exact for adapter in adapters):
        return "exact", "exact"
    kept = fmean(adapter.retained for adapter in adapters if not adapter.exact)
    # Rounded down, so that only what is exact reads as whole.
    return "compressed", "will be compressed" if math.isnan(kept) else f"{min(99, math.floor(100 * kept))}% kept"


def _layer(layer: LayerReport) -> dict[str, Any]:
    fields = asdict(layer)
    del fields["adapter"]
    return {**fields, "retained": None if math.isnan(layer.retained) else layer.retained}
