"""What a request did, for the user to see."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

Progress = Callable[[int, int], None]
"""Called with the layers done and their total. It may raise to stop the work."""


@dataclass(frozen=True)
class LayerReport:
    """One adapter on one layer.

    rank: of the hosted factors; for a full term, the most that it can have. bytes: its tensors, without padding.
    retained: the share of the change's output energy that is kept; NaN if `inspect` foresees a compression.
    weighting: the statistics that weighted its compression, or None.
    """

    adapter: str
    component: str
    name: str
    route: str
    exact: bool
    rank: int
    bytes: int
    retained: float
    weighting: str | None = None
    strength: float = 1.0


@dataclass(frozen=True)
class Skipped:
    adapter: str
    key: str
    reason: str


@dataclass(frozen=True)
class AdapterReport:
    """One adapter's totals. `retained` is its layers' mean; `seconds` went into reading and compressing it, once.

    components: those that the file reaches, at any strength.
    """

    adapter: str
    layers: int
    exact: bool
    retained: float
    bytes: int
    seconds: float
    components: tuple[str, ...] = ()


class FileOutcome(NamedTuple):
    """What a report is told of one file."""

    adapter: str
    seconds: float
    skipped: Sequence[tuple[str, str]]
    components: tuple[str, ...] = ()


class Report:
    """A layer at strength 0 is not listed. `calibration` is the id of the statistics in force, or None.

    The lists are made when first read: a change of strength is too quick to wait for them.
    """

    def __init__(
        self,
        rows: Sequence[tuple[LayerReport, int]] = (),
        strengths: Sequence[float] = (),
        sources: Sequence[FileOutcome] = (),
        warnings: Sequence[str] = (),
        calibration: str | None = None,
        seconds: float = 0.0,
    ) -> None:
        self._rows, self._strengths, self._sources = rows, strengths, sources
        self.warnings = list(warnings)
        self.calibration = calibration
        self.seconds = seconds

    @cached_property
    def layers(self) -> list[LayerReport]:
        return [replace(row, strength=self._strengths[slot]) for row, slot in self._rows]

    @cached_property
    def skipped(self) -> list[Skipped]:
        return [Skipped(source.adapter, key, reason) for source in self._sources for key, reason in source.skipped]

    @cached_property
    def adapters(self) -> list[AdapterReport]:
        return [
            AdapterReport(
                label,
                len(rows := self._by_adapter.get(label, [])),
                all(row.exact for row in rows),
                fmean([row.retained for row in rows] or [1.0]),
                sum(row.bytes for row in rows),
                seconds,
                components,
            )
            for label, seconds, _, components in self._sources
        ]

    @cached_property
    def _by_adapter(self) -> dict[str, list[LayerReport]]:
        grouped: dict[str, list[LayerReport]] = {}
        for row, _ in self._rows:
            grouped.setdefault(row.adapter, []).append(row)
        return grouped

    def summary(self) -> str:
        """One line: what was hosted, how, and how much was kept."""
        skipped = Counter(each.adapter for each in self.skipped)
        return "; ".join(self._describe(each, skipped[each.adapter]) for each in self.adapters) or "no adapters"

    def _describe(self, adapter: AdapterReport, skipped: int) -> str:
        rows = self._by_adapter.get(adapter.adapter, [])
        routes = ", ".join(f"{count} {route}" for route, count in Counter(row.route for row in rows).most_common())
        parts = [f"{len(rows)} layers ({routes})", _fidelity(rows)] if rows else ["no layer changed"]
        parts += [f"{adapter.bytes / 1e6:.1f} MB"] + [f"{skipped} keys skipped"] * bool(skipped)
        return f"{Path(adapter.adapter).name!r}: {', '.join(parts)}"

    def __repr__(self) -> str:
        return f"<Report {self.summary()}>"


def _fidelity(rows: Sequence[LayerReport]) -> str:
    compressed = [row for row in rows if not row.exact]
    if not compressed:
        return "exact"
    text = f"{len(compressed)} compressed to rank {max(row.rank for row in compressed)}"
    if math.isnan(retained := fmean(row.retained for row in compressed)):
        return text
    weightings = "/".join(sorted({row.weighting or "plain" for row in compressed}))
    return f"{text} by {weightings} SVD keeping {math.floor(retained * 1000) / 10}%"
