"""Planning a request: which adapters' changes each layer carries, and by which route. It changes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from loragraft.calibration import Calibration
from loragraft.deltas import Delta, Dense, LowRank
from loragraft.deltas.packed import PackedLowRank
from loragraft.errors import AdapterError
from loragraft.hosting.compression import CompressionJob, compress
from loragraft.hosting.planner import Planner
from loragraft.hosting.prepare import PreparedAdapter, WeightChange, weighting_key
from loragraft.hosting.request import RequestedAdapter
from loragraft.layers.discovery import Model
from loragraft.report import LayerReport
from loragraft.routes.base import Route
from loragraft.routes.layer import Layer
from loragraft.settings import Settings


@dataclass(frozen=True, eq=False)
class StackedChange:
    """One adapter's change in a layer's stack, with the adapter's label and its place in the request's strengths."""

    adapter: str
    strength_index: int
    change: WeightChange


@dataclass(frozen=True, eq=False)
class LayerPlan:
    """All that one layer is to carry, and its route. `deltas` are the stack's changes in the layer's layout."""

    layer: Layer
    route: Route
    stack: Sequence[StackedChange]
    deltas: Sequence[Delta]


@dataclass(frozen=True, eq=False)
class RequestPlan:
    """The plans of all layers that a request changes, for `MountedRequest` to put on. It rests on the CPU.

    key: equal for requests that differ only in strengths, with the same ones at 0. Such requests share one plan.
    layer_reports: each with the index of its strength.
    shortfalls: by adapter, the warning that some of its layers keep less than `Settings.keep`.
    """

    key: object = None
    adapters: Sequence[PreparedAdapter] = ()
    layers: Sequence[LayerPlan] = ()
    layer_reports: Sequence[tuple[LayerReport, int]] = ()
    calibration: Calibration | None = None
    shortfalls: Mapping[str, str] = field(default_factory=dict)


def plan_request(
    model: Model,
    entries: Sequence[RequestedAdapter],
    adapters: Sequence[PreparedAdapter],
    strengths: Sequence[float],
    settings: Settings,
    calibration: Calibration | None,
    previous: RequestPlan | None = None,
) -> RequestPlan:
    """`strengths` has one value for each change of each adapter. Returns `previous` if it serves this request too.

    The solver runs here only where a stack overfills a layer that can only fold, and does so for every new plan.
    """
    labels = [entry.label for entry in entries]
    accelerated = (model, model.placement()) if settings.accelerate else None
    key = labels, adapters, list(map(bool, strengths)), weighting_key(calibration, settings), accelerated
    if previous is not None and key == previous.key:
        return previous
    changes = [(label, change) for label, adapter in zip(labels, adapters, strict=True) for change in adapter.changes]
    stacks: dict[Layer, list[StackedChange]] = {}
    for index, (label, change) in enumerate(changes):
        if strengths[index]:  # a change at strength 0 is left out, so that it gives the base output bit for bit
            stacks.setdefault(change.layer, []).append(StackedChange(label, index, change))
    layers = [_plan_layer(layer, stack, settings, calibration) for layer, stack in stacks.items()]
    accelerators = list(_accelerators(model, layers, settings)) if settings.accelerate else []
    reports, shortfalls = _layer_reports(layers), _shortfalls(layers, settings)
    return RequestPlan(key, adapters, layers + accelerators, reports, calibration, shortfalls)


def _accelerators(model: Model, plans: Sequence[LayerPlan], settings: Settings) -> Iterator[LayerPlan]:
    """An empty stack for each layer whose own forward would run, where a route is faster than that."""
    replaced = {plan.layer for plan in plans if not plan.route.calls_forward}
    for layer in model.layers:
        route = None if layer in replaced else Planner(layer, settings).accelerator()
        if route is not None:
            yield LayerPlan(layer, route, (), ())


def _shortfalls(plans: Sequence[LayerPlan], settings: Settings) -> dict[str, str]:
    short: dict[str, list[WeightChange]] = {}
    for plan in plans:
        below = [each for each in plan.stack if each.change.retained < settings.keep]
        if below and Planner(plan.layer, settings).follows_keep:
            for each in below:
                short.setdefault(each.adapter, []).append(each.change)
    return {adapter: _shortfall(changes, settings) for adapter, changes in short.items()}


def _shortfall(changes: Sequence[WeightChange], settings: Settings) -> str:
    worst = min(changes, key=lambda change: change.retained)
    if Planner(worst.layer, settings).carries(Dense(torch.empty(worst.layer.size, device="meta"))):
        cause = 'the dense diffs are too large to hold; raise the rank, or use mode="exact"'
    else:
        cause = "they can only fold, and the rank is limited by their kernel, the card's memory or max_rank"
    return (
        f"{len(changes)} layers keep less than {100 * settings.keep:g}% of their change, down to "
        f"{math.floor(100 * worst.retained)}% at rank {worst.rank()} in {worst.name}: {cause}"
    )


def _plan_layer(
    layer: Layer, stack: Sequence[StackedChange], settings: Settings, calibration: Calibration | None
) -> LayerPlan:
    planner = Planner(layer, settings)
    plan = _with_route(planner, stack)
    if plan is None and settings.mode != "exact" and (limit := planner.max_rank()):
        plan = _with_route(planner, _fit_to_rank(stack, limit, settings, calibration))
    if plan is None:
        names = ", ".join(dict.fromkeys(each.adapter for each in stack))
        remedy = 'use fewer adapters, or mode="auto"' if settings.mode == "exact" else "use fewer adapters"
        raise AdapterError(f"{names}: {layer.key} can only fold, and this can't be folded into it; {remedy}")
    return plan


def _with_route(planner: Planner, stack: Sequence[StackedChange]) -> LayerPlan | None:
    deltas = [each.change.placed() for each in stack]
    route = planner.route([term for delta in deltas for term in delta.terms])
    return None if route is None else LayerPlan(planner.layer, route, stack, deltas)


def _fit_to_rank(
    stack: Sequence[StackedChange], limit: int, settings: Settings, calibration: Calibration | None
) -> list[StackedChange]:
    """Fit a stack into a fold of `limit` ranks. Small changes stay whole, and the large ones share the rest."""
    changes = [each.change for each in stack]
    factors = [tuple(term for term in change.delta.terms if isinstance(term, LowRank)) for change in changes]
    ranks = [sum(term.rank for term in terms) for terms in factors]
    jobs = []
    for done, index in enumerate(sorted(range(len(stack)), key=ranks.__getitem__)):
        rank = min(ranks[index], max(1, limit // (len(stack) - done)))
        limit -= rank
        if rank < ranks[index]:
            change = changes[index]
            others = tuple(term for term in change.delta.terms if not isinstance(term, LowRank))
            changes[index] = replace(change, delta=Delta(others, change.delta.bias))
            jobs.append(
                CompressionJob(change.layer, factors[index], (), change.layer.weight, rank, _is_low_rank, index)
            )
    for index, result in compress(jobs, calibration, settings):
        changes[index] = changes[index].with_result(result)
    return [replace(each, change=change) for each, change in zip(stack, changes, strict=True)]


def _is_low_rank(term: object) -> bool:
    return isinstance(term, LowRank)


def _layer_reports(plans: Sequence[LayerPlan]) -> list[tuple[LayerReport, int]]:
    """One per adapter and named weight, in the request's order."""
    reports = {}
    for plan in plans:
        layer, dtype = plan.layer, plan.layer.dtype
        route = plan.route.label(layer, [term for delta in plan.deltas for term in delta.terms])
        for each in plan.stack:
            change = each.change
            place = each.adapter, layer.component, change.name, route
            row = LayerReport(*place, change.exact, change.rank(), change.nbytes(dtype), change.retained)
            packed = any(isinstance(term, PackedLowRank) for term in change.delta.terms)
            reports[each.strength_index] = replace(row, weighting=change.weighting, packed=packed)
    merged: dict[tuple[str, str, str], tuple[LayerReport, int]] = {}
    for index, report in sorted(reports.items()):
        key = report.adapter, report.component, report.name
        merged[key] = (_joined(merged[key][0], report) if key in merged else report), index
    return list(merged.values())


def _joined(first: LayerReport, second: LayerReport) -> LayerReport:
    """A weight whose columns two layers hold is as faithful as its worse half, at least."""
    worse = second if first.exact or second.retained < first.retained else first
    return replace(worse, rank=max(first.rank, second.rank), bytes=first.bytes + second.bytes)
