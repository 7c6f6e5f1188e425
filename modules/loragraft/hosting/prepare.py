"""One adapter, made ready for one model at strength 1: cut to its layers, planned, and compressed where it must be."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import cast

import torch
from torch import Tensor

from loragraft.adapters import resolve
from loragraft.adapters.adapter import Adapter
from loragraft.calibration import Calibration
from loragraft.deltas import Delta, Dense, Index, Relative, Site, Term
from loragraft.deltas.axis import take
from loragraft.errors import AdapterError
from loragraft.hosting import widening
from loragraft.hosting.compression import Compressed, CompressionJob, compress
from loragraft.hosting.download import Downloader
from loragraft.hosting.origin import origin_warnings
from loragraft.hosting.planner import FileBudget, Planner, is_full, meta_factors
from loragraft.hosting.ram import available_bytes, return_freed_memory
from loragraft.hosting.request import Name, RequestedAdapter
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import FileOutcome, Progress
from loragraft.routes.layer import Layer, Part
from loragraft.settings import Settings

CACHE_SHARE = 0.25
"""Of the RAM that would be free without them, what adapters that are not in use may take."""
MAX_CACHED_ADAPTERS = 32


@dataclass(frozen=True, eq=False)
class WeightChange:
    """An adapter's change of one named weight in one layer, resting on the CPU.

    rows: the layer's output rows that `delta` changes, if the layer fuses several weights.
    extra_columns: its columns past the layer's input, from a control LoRA.
    """

    name: str
    layer: Layer
    rows: Index
    delta: Delta
    extra_columns: tuple[Term, ...] = ()
    exact: bool = True
    retained: float = 1.0
    weighting: str | None = None

    def placed(self) -> Delta:
        return self.delta.place(self.layer.size, self.rows)

    def nbytes(self, dtype: torch.dtype | None = None) -> int:
        bias = 0 if self.delta.bias is None else 4 * self.delta.bias.numel()
        return bias + sum(term.nbytes(dtype) for term in (*self.delta.terms, *self.extra_columns))

    def rank(self) -> int:
        """Gains have no rank of their own; for other full terms this is the most that they can have."""
        terms = [term for term in self.delta.terms if not (isinstance(term, Relative) and term.is_gain)]
        return sum(term.max_rank for term in terms)

    def with_result(self, result: Compressed, to_host: Callable[[Tensor], Tensor] | None = None) -> WeightChange:
        terms = (*self.delta.terms, *_for_cache(result.terms, self.layer, to_host or _on_cpu))
        return replace(
            self,
            delta=Delta(terms, self.delta.bias),
            exact=self.exact and result.exact,
            retained=self.retained * result.retained,
            weighting=result.weighting,
        )


@dataclass(frozen=True, eq=False)
class PreparedAdapter:
    """One file's changes at strength 1, which the graft caches and a request's plan stacks.

    solved: whether the solver made any of them; only then do they depend on the calibration.
    """

    changes: Sequence[WeightChange]
    skipped: Sequence[tuple[str, str]]
    warnings: Sequence[str]
    solved: bool
    seconds: float

    @cached_property
    def names(self) -> tuple[Name, ...]:
        return tuple((change.layer.component, change.name) for change in self.changes)

    @cached_property
    def components(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(component for component, _ in self.names))

    def outcome(self, label: str) -> FileOutcome:
        return FileOutcome(label, self.seconds, self.skipped, self.components)

    @cached_property
    def nbytes(self) -> int:
        return sum(change.nbytes() for change in self.changes)


class AdapterCache:
    """A graft's prepared adapters, kept on the CPU so that returning to one neither reads nor compresses it again.

    Beyond the adapters in use, it holds the most recent ones within both limits.
    dropped: those that it has let go, and whose memory has not gone back to the system.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Hashable, PreparedAdapter]] = {}
        self.dropped: list[weakref.ref[PreparedAdapter]] = []

    def prepare(
        self,
        entries: Sequence[RequestedAdapter],
        model: Model,
        settings: Settings,
        calibration: Calibration | None,
        progress: Progress | None = None,
    ) -> list[PreparedAdapter]:
        adapters: list[PreparedAdapter] = []
        try:
            adapters.extend(self._get_or_prepare(entry, model, settings, calibration, progress) for entry in entries)
        finally:
            self._trim(in_use=adapters)
            self.return_dropped_memory()
        return adapters

    def return_dropped_memory(self) -> None:
        """Call it after a switch too, since a dropped adapter lives on for as long as it is mounted.

        Do so only if there is one: by then the switch can't be undone, and an interrupt here would leave it made.
        """
        living = [reference for reference in self.dropped if reference() is not None]
        if len(living) < len(self.dropped):
            return_freed_memory()
        self.dropped = living

    def _get_or_prepare(
        self,
        entry: RequestedAdapter,
        model: Model,
        settings: Settings,
        calibration: Calibration | None,
        progress: Progress | None = None,
    ) -> PreparedAdapter:
        planned_for = settings.mode, settings.route, settings.rank, settings.keep, model.placement()
        key = entry.stamp(), entry.use.component, entry.use.max_rank, planned_for
        weighting = weighting_key(calibration, settings)
        if key in self._entries:
            self._entries[key] = self._entries.pop(key)  # the most recent comes last
            solved_with, adapter = self._entries[key]
            if solved_with == weighting or not adapter.solved:
                return adapter
        adapter = prepare_adapter(entry, model, settings, calibration, progress)
        self._entries[key] = weighting, adapter
        return adapter

    def _trim(self, in_use: Collection[PreparedAdapter]) -> None:
        idle = [(key, adapter.nbytes) for key, (_, adapter) in self._entries.items() if adapter not in in_use]
        if not idle:
            return
        limit = CACHE_SHARE * (available_bytes() + sum(size for _, size in idle))
        kept, total = 0, 0
        for key, size in reversed(idle):
            if kept < MAX_CACHED_ADAPTERS and total + size <= limit:
                kept, total = kept + 1, total + size
            else:
                self.dropped.append(weakref.ref(self._entries.pop(key)[1]))


def weighting_key(calibration: Calibration | None, settings: Settings) -> tuple[str, str] | None:
    """All that a compression's result depends on, of the calibration."""
    return None if calibration is None else (calibration.id, settings.calibration)


def prepare_adapter(
    entry: RequestedAdapter,
    model: Model,
    settings: Settings,
    calibration: Calibration | None,
    progress: Progress | None = None,
) -> PreparedAdapter:
    """Read, cut and compress a file in bounded batches, so that a large one never fills the memory."""
    started = time.perf_counter()
    adapter = resolve(entry.source, model.components, entry.use.component)
    changes: list[WeightChange] = []
    solved = False
    deltas = adapter.deltas(entry.use.max_rank)
    if progress is not None:
        deltas = _counted(deltas, sum(1 for _ in adapter.outline()), progress)
    jobs = _cut_to_layers(adapter, deltas, entry, model, settings, changes)
    try:
        with Downloader() as downloader:
            for index, result in compress(jobs, calibration, settings):
                changes[index], solved = changes[index].with_result(result, downloader.to_host), True
    except AdapterError as error:
        if entry.path.name in str(error):
            raise
        raise AdapterError(f"{entry.label}: {error}") from error  # from a layer, which doesn't know the file
    warnings = [*adapter.warnings, *origin_warnings(adapter.metadata, model)]
    return PreparedAdapter(changes, list(adapter.skipped), warnings, solved, time.perf_counter() - started)


def _counted(deltas: Iterable[tuple[Site, Delta]], total: int, progress: Progress) -> Iterator[tuple[Site, Delta]]:
    """`total` may be too high, since layers whose change is all zeros don't come."""
    for done, each in enumerate(deltas):
        progress(done, total)
        yield each
    progress(total, total)


def prepare_from_header(entry: RequestedAdapter, model: Model, settings: Settings) -> PreparedAdapter:
    """What `prepare_adapter` would make, without values. Whatever goes to the solver retains NaN."""
    adapter = resolve(entry.source, model.components, entry.use.component)
    changes: list[WeightChange] = []
    for job in _cut_to_layers(adapter, adapter.outline(), entry, model, settings, changes):
        shape = job.terms[0].shape
        factors = meta_factors(shape, min(job.rank, *shape))
        changes[job.index] = changes[job.index].with_result(Compressed((factors,), False, math.nan, None))
    warnings = [*adapter.warnings, *origin_warnings(adapter.metadata, model)]
    return PreparedAdapter(changes, list(adapter.skipped), warnings, False, 0.0)


def compresses_as_released(entry: RequestedAdapter, model: Model, settings: Settings) -> bool:
    """False if a layer may get other terms than from the version before `keep`, which compressed whatever was slow."""
    if settings.mode != "auto":
        return True
    adapter = resolve(entry.source, model.components, entry.use.component)
    changes: list[WeightChange] = []
    jobs = list(_cut_to_layers(adapter, adapter.outline(), entry, model, settings, changes))
    held = [term for change in changes for term in change.delta.terms if is_full(term)]
    rank = _rank_for(entry, settings)
    compressible = [term for term in held if term.max_rank > rank and term.flops > rank * sum(term.shape)]
    return not compressible and all(job.fidelity is None for job in jobs)


def _rank_for(entry: RequestedAdapter, settings: Settings) -> int:
    return min(settings.rank, entry.use.max_rank or settings.rank)


def _cut_to_layers(
    adapter: Adapter,
    deltas: Iterable[tuple[Site, Delta]],
    entry: RequestedAdapter,
    model: Model,
    settings: Settings,
    changes: list[WeightChange],
) -> Iterator[CompressionJob]:
    """Append each change with its exact terms, and yield a job for the others."""
    rank = _rank_for(entry, settings)
    budget = FileBudget(adapter.outline, entry.use.max_rank)
    for site, whole in deltas:
        whole, extra = widening.split(whole, site, model, entry.label)
        meta = _is_meta(whole)
        base = cache(lambda site=site, meta=meta: torch.empty(site.size, device="meta") if meta else site.weight())
        for index, (layer, part) in enumerate(cast(LayerSite, site).holders):
            if not layer.routes:
                raise AdapterError(f"{entry.label}: {layer.key} can't take an adapter: {layer.refusal}")
            delta = whole if part.cut is None else whole.select(part.span, part.cols, base)
            weight = _weight_part(base, part)
            planner = Planner(layer, settings, part.rows)
            kept, rest = _split_exact(delta.terms, planner, budget, weight, rank, f"{entry.label}: {layer.key}")
            bias = None if (index and part.cols) or delta.bias is None else _on_cpu(delta.bias)
            exact = Delta(_for_cache(kept, layer), bias)
            changes.append(WeightChange(site.name, layer, part.rows, exact, _for_cache(extra, layer)))
            if rest:
                fidelity, place = planner.fidelity(rest, rank, budget), len(changes) - 1
                yield CompressionJob(layer, tuple(rest), tuple(kept), weight, rank, planner.prefers, place, fidelity)


def _split_exact(
    terms: Sequence[Term], planner: Planner, budget: FileBudget, weight: Callable[[], Tensor], rank: int, where: str
) -> tuple[list[Term], list[Term]]:
    """The terms to host exactly, in a form that the layer can carry, and those to compress."""
    kept: list[Term] = []
    rest: list[Term] = []
    for term in terms:
        (kept if planner.keeps(term, rank, budget) else rest).append(term)
    if planner.mode == "exact":
        return kept + [_exact_form(term.bind(weight), planner, where) for term in rest], []
    if rest and sum(term.max_rank for term in rest) <= rank:
        return kept + [term.bind(weight).as_low_rank() for term in rest], []
    return kept, rest


def _exact_form(term: Term, planner: Planner, where: str) -> Term:
    if isinstance(term, Dense) and planner.carries(term):
        return term
    if planner.route([meta_factors(planner.layer.size, term.max_rank)]) is None:
        raise AdapterError(
            f"{where} can only fold, and this change of rank {term.max_rank} can't be folded exactly; "
            'mode="auto" compresses it'
        )
    return term.as_low_rank()


def _weight_part(weight: Callable[[], Tensor], part: Part) -> Callable[[], Tensor]:
    return lambda: take(take(weight(), part.span, 0), part.cols, 1)


def _is_meta(delta: Delta) -> bool:
    return any(term.device.type == "meta" for term in delta.terms)


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.cpu()


def _for_cache(terms: Iterable[Term], layer: Layer, to_host: Callable[[Tensor], Tensor] = _on_cpu) -> tuple[Term, ...]:
    terms = [term for term in terms if term.max_rank]
    if terms and layer.dtype == torch.float16:
        terms = [term if term.device.type == "meta" else term.balanced() for term in terms]
    return tuple(term if all(tensor.is_cpu for tensor in term.tensors) else term.map(to_host) for term in terms)
