"""A request that is on the model, or ready to be, and the report of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from loragraft.calibration import Calibration
from loragraft.hosting.layout import Load, Slot
from loragraft.hosting.mounting import Mounted
from loragraft.hosting.prepare import Prepared
from loragraft.hosting.request import RequestedAdapter
from loragraft.report import LayerReport


@dataclass(frozen=True, eq=False)
class Standing:
    """Two requests with equal `shape` differ in their strengths alone. `rows` pair a report's line with its slot."""

    shape: object = None
    prepared: Sequence[Prepared] = ()
    rows: Sequence[tuple[LayerReport, int]] = ()
    mounted: Mounted = field(default_factory=Mounted)
    calibration: Calibration | None = None


def slots_of(prepared: Sequence[Prepared], strengths: Sequence[float]) -> list[Slot]:
    """Pieces at strength 0 are left out, so that they give the base output bit for bit."""
    pieces = ((adapter, piece) for adapter, each in enumerate(prepared) for piece in each.pieces)
    return [Slot(index, adapter, piece) for index, (adapter, piece) in enumerate(pieces) if strengths[index]]


def rows_of(loads: Sequence[Load], entries: Sequence[RequestedAdapter]) -> list[tuple[LayerReport, int]]:
    """One line per adapter and named weight, in the request's order."""
    lines = []
    for load in loads:
        layer, dtype = load.layer, load.layer.dtype
        route = load.route.label(layer, [term for delta in load.deltas for term in delta.terms])
        for slot in load.slots:
            piece = slot.piece
            place = entries[slot.adapter].label, layer.component, piece.name, route
            line = LayerReport(*place, piece.exact, piece.rank(), piece.nbytes(dtype), piece.retained, piece.weighting)
            lines.append((slot.index, line))
    merged: dict[tuple[str, str, str], tuple[LayerReport, int]] = {}
    for index, line in sorted(lines, key=lambda pair: pair[0]):
        key = line.adapter, line.component, line.name
        merged[key] = (_joined(merged[key][0], line) if key in merged else line), index
    return list(merged.values())


def _joined(first: LayerReport, second: LayerReport) -> LayerReport:
    """A weight whose columns two layers hold is as faithful as its worse half, at least."""
    worse = second if first.exact or second.retained < first.retained else first
    return replace(worse, rank=max(first.rank, second.rank), bytes=first.bytes + second.bytes)
