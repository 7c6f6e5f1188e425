"""A request laid over the model: which pieces share a layer, and by which route."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from loragraft.calibration import Calibration
from loragraft.deltas import Delta, LowRank
from loragraft.errors import AdapterError
from loragraft.hosting.compression import Job, compress
from loragraft.hosting.planner import Planner
from loragraft.hosting.prepare import Piece
from loragraft.layers.base import Layer
from loragraft.routes.base import Route
from loragraft.settings import Settings


@dataclass(frozen=True, eq=False)
class Slot:
    """A piece in a request. `index` finds its strength, and `adapter` its entry."""

    index: int
    adapter: int
    piece: Piece


@dataclass(frozen=True, eq=False)
class Load:
    """All that one layer carries. `deltas` are the slots' pieces in the layer's layout."""

    layer: Layer
    route: Route
    slots: Sequence[Slot]
    deltas: Sequence[Delta]


def lay_out(
    slots: Sequence[Slot], labels: Sequence[str], settings: Settings, calibration: Calibration | None
) -> list[Load]:
    by_layer: dict[Layer, list[Slot]] = {}
    for slot in slots:
        by_layer.setdefault(slot.piece.layer, []).append(slot)
    loads = []
    for layer, stacked in by_layer.items():
        planner = Planner(layer, settings)
        load = _load(planner, stacked)
        if load is None and settings.mode != "exact" and (limit := planner.max_rank()):
            load = _load(planner, _share(stacked, limit, settings, calibration))
        if load is None:
            names = ", ".join(dict.fromkeys(labels[slot.adapter] for slot in stacked))
            way_out = 'use fewer adapters, or mode="auto"' if settings.mode == "exact" else "use fewer adapters"
            raise AdapterError(f"{names}: {layer.key} can only fold, and this can't be folded into it; {way_out}")
        loads.append(load)
    return loads


def _load(planner: Planner, slots: Sequence[Slot]) -> Load | None:
    deltas = [slot.piece.placed() for slot in slots]
    route = planner.route([term for delta in deltas for term in delta.terms])
    return None if route is None else Load(planner.layer, route, slots, deltas)


def _share(slots: Sequence[Slot], limit: int, settings: Settings, calibration: Calibration | None) -> list[Slot]:
    """Fit a stack into a channel of `limit` ranks. Small pieces stay whole, and the large ones share the rest."""
    fitted = list(slots)
    factors = [tuple(term for term in slot.piece.delta.terms if isinstance(term, LowRank)) for slot in slots]
    ranks = [sum(term.rank for term in terms) for terms in factors]
    jobs = []
    for done, index in enumerate(sorted(range(len(slots)), key=ranks.__getitem__)):
        rank = min(ranks[index], max(1, limit // (len(slots) - done)))
        limit -= rank
        if rank < ranks[index]:
            piece = slots[index].piece
            others = tuple(term for term in piece.delta.terms if not isinstance(term, LowRank))
            fitted[index] = replace(slots[index], piece=replace(piece, delta=Delta(others, piece.delta.bias)))
            jobs.append(Job(piece.layer, factors[index], (), piece.layer.weight, rank, _is_low_rank, index))
    for index, result in compress(jobs, calibration, settings):
        fitted[index] = replace(fitted[index], piece=fitted[index].piece.with_result(result))
    return fitted


def _is_low_rank(term: object) -> bool:
    return isinstance(term, LowRank)
