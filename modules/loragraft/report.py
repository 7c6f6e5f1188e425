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

from loragraft.errors import printable

Progress = Callable[[int, int], None]
"""Called with the layers done and their total. It may raise to stop the work."""


@dataclass(frozen=True)
class LayerReport:
    """One adapter on one layer.

    rank: of the hosted factors; for a full term, the most that it can have. bytes: its tensors, without padding.
    retained: the share of the change's output energy that is kept; NaN if `inspect` foresees a compression.
    weighting: the statistics that weighted its compression, or None.
    packed: its factors are in 8 bits, so it has about twice the rank that was set, in the same memory.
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
    packed: bool = False


@dataclass(frozen=True)
class Skipped:
    """A key of a file that was not used, and why."""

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
    """What hosting, export or restore tells a report of one file. `skipped` pairs each unused key with the reason."""

    adapter: str
    seconds: float
    skipped: Sequence[tuple[str, str]]
    components: tuple[str, ...] = ()


class Report:
    """What a request, an export or a restore did, for the caller to show. A layer at strength 0 is not listed.

    `calibration` is the id of the statistics in force, or None. `layers` come each with its index in `strengths`.
    The lists are made when first read: a change of strength is too quick to wait for them.
    """

    def __init__(
        self,
        layers: Sequence[tuple[LayerReport, int]] = (),
        strengths: Sequence[float] = (),
        files: Sequence[FileOutcome] = (),
        warnings: Sequence[str] = (),
        calibration: str | None = None,
        seconds: float = 0.0,
    ) -> None:
        self._layers, self._strengths, self._files = layers, strengths, files
        self.warnings = [printable(warning) for warning in warnings]
        self.calibration = calibration
        self.seconds = seconds

    @cached_property
    def layers(self) -> list[LayerReport]:
        return [replace(layer, strength=self._strengths[index]) for layer, index in self._layers]

    @cached_property
    def skipped(self) -> list[Skipped]:
        return [Skipped(file.adapter, key, printable(reason)) for file in self._files for key, reason in file.skipped]

    @cached_property
    def adapters(self) -> list[AdapterReport]:
        return [self._totals(file) for file in self._files]

    def _totals(self, file: FileOutcome) -> AdapterReport:
        layers = self._by_adapter.get(file.adapter, [])
        exact = all(layer.exact for layer in layers)
        retained = fmean([layer.retained for layer in layers] or [1.0])
        size = sum(layer.bytes for layer in layers)
        return AdapterReport(file.adapter, len(layers), exact, retained, size, file.seconds, file.components)

    @cached_property
    def _by_adapter(self) -> dict[str, list[LayerReport]]:
        grouped: dict[str, list[LayerReport]] = {}
        for layer, _ in self._layers:
            grouped.setdefault(layer.adapter, []).append(layer)
        return grouped

    def summary(self) -> str:
        """One line: what was hosted, how, and how much was kept."""
        skipped = Counter(each.adapter for each in self.skipped)
        return "; ".join(self._describe(each, skipped[each.adapter]) for each in self.adapters) or "no adapters"

    def _describe(self, adapter: AdapterReport, skipped: int) -> str:
        layers = self._by_adapter.get(adapter.adapter, [])
        routes = ", ".join(
            f"{count} {route}" for route, count in Counter(layer.route for layer in layers).most_common()
        )
        parts = [f"{len(layers)} layers ({routes})", _fidelity(layers)] if layers else ["no layer changed"]
        parts += [f"{adapter.bytes / 1e6:.1f} MB"] + [f"{skipped} keys skipped"] * bool(skipped)
        return f"{Path(adapter.adapter).name!r}: {', '.join(parts)}"

    def __repr__(self) -> str:
        return f"<Report {self.summary()}>"


def _fidelity(layers: Sequence[LayerReport]) -> str:
    compressed = [layer for layer in layers if not layer.exact]
    if not compressed:
        return "exact"
    text = f"{len(compressed)} compressed to rank {max(layer.rank for layer in compressed)}"
    if any(layer.packed for layer in compressed):
        text += " (8-bit factors, in the memory of half that rank)"
    retained = fmean(layer.retained for layer in compressed)
    if math.isnan(retained):
        return text
    weightings = "/".join(sorted({layer.weighting or "plain" for layer in compressed}))
    return f"{text} by {weightings} SVD keeping {math.floor(retained * 1000) / 10}%"
