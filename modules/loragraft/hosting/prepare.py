"""One adapter, made ready for one model at strength 1: cut to its layers, planned, and compressed where it must be."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import cast

import torch
from torch import Tensor

from loragraft.adapters import resolve
from loragraft.calibration import Calibration
from loragraft.deltas import Delta, Dense, Index, Relative, Site, Term
from loragraft.deltas.axis import take
from loragraft.errors import AdapterError
from loragraft.hosting import widening
from loragraft.hosting.compression import Compressed, Job, compress
from loragraft.hosting.planner import Planner, stand_in
from loragraft.hosting.request import Name, RequestedAdapter
from loragraft.layers.base import Layer, Part
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import FileOutcome
from loragraft.settings import Settings


@dataclass(frozen=True, eq=False)
class Piece:
    """An adapter's change of one named weight in one layer, resting on the CPU.

    rows: where `delta` sits in the layer. extra: its columns past the layer's input, from a control LoRA.
    """

    name: str
    layer: Layer
    rows: Index
    delta: Delta
    extra: tuple[Term, ...] = ()
    exact: bool = True
    retained: float = 1.0
    weighting: str | None = None

    def placed(self) -> Delta:
        return self.delta.place(self.layer.size, self.rows)

    def nbytes(self, dtype: torch.dtype | None = None) -> int:
        bias = 0 if self.delta.bias is None else 4 * self.delta.bias.numel()
        return bias + sum(term.nbytes(dtype) for term in (*self.delta.terms, *self.extra))

    def rank(self) -> int:
        """Gains have no rank of their own; for other full terms this is the most that they can have."""
        terms = [term for term in self.delta.terms if not (isinstance(term, Relative) and term.is_gain)]
        return sum(term.max_rank for term in terms)

    def with_result(self, result: Compressed) -> Piece:
        terms = (*self.delta.terms, *_at_rest(result.terms, self.layer))
        return replace(
            self,
            delta=Delta(terms, self.delta.bias),
            exact=self.exact and result.exact,
            retained=self.retained * result.retained,
            weighting=result.weighting,
        )


@dataclass(frozen=True, eq=False)
class Prepared:
    """`solved` says whether the solver made any piece; only then does it depend on the calibration."""

    pieces: Sequence[Piece]
    skipped: Sequence[tuple[str, str]]
    warnings: Sequence[str]
    solved: bool
    seconds: float

    @cached_property
    def names(self) -> tuple[Name, ...]:
        return tuple((piece.layer.component, piece.name) for piece in self.pieces)

    @cached_property
    def components(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(component for component, _ in self.names))

    def source(self, label: str) -> FileOutcome:
        return FileOutcome(label, self.seconds, self.skipped, self.components)

    @cached_property
    def nbytes(self) -> int:
        return sum(piece.nbytes() for piece in self.pieces)


def prepare(entry: RequestedAdapter, model: Model, settings: Settings, calibration: Calibration | None) -> Prepared:
    """Only a bounded batch is read ahead, and only one waits for the solver."""
    started = time.perf_counter()
    adapter = resolve(entry.path, model.components, entry.use.component)
    pieces: list[Piece] = []
    solved = False
    jobs = _plan(adapter.deltas(entry.use.max_rank), entry, model, settings, pieces)
    try:
        for index, result in compress(jobs, calibration, settings):
            pieces[index], solved = pieces[index].with_result(result), True
    except AdapterError as error:
        if entry.path.name in str(error):
            raise
        raise AdapterError(f"{entry.label}: {error}") from error  # from a layer, which doesn't know the file
    return Prepared(pieces, list(adapter.skipped), list(adapter.warnings), solved, time.perf_counter() - started)


def outline(entry: RequestedAdapter, model: Model, settings: Settings) -> Prepared:
    """What `prepare` would make, from the header alone. What a compression retains is not known: NaN."""
    adapter = resolve(entry.path, model.components, entry.use.component)
    pieces: list[Piece] = []
    for job in _plan(adapter.outline(), entry, model, settings, pieces):
        shape = job.terms[0].shape
        factors = stand_in(shape, min(job.rank, *shape))
        pieces[job.ticket] = pieces[job.ticket].with_result(Compressed((factors,), False, math.nan, None))
    return Prepared(pieces, list(adapter.skipped), list(adapter.warnings), False, 0.0)


def _plan(
    deltas: Iterable[tuple[Site, Delta]], entry: RequestedAdapter, model: Model, settings: Settings, pieces: list[Piece]
) -> Iterator[Job]:
    """Append each piece with its exact terms, and yield a job for the others."""
    rank = min(settings.rank, entry.use.max_rank or settings.rank)
    for site, whole in deltas:
        whole, extra = widening.split(whole, site, model, entry.label)
        meta = _is_meta(whole)
        base = cache(lambda site=site, meta=meta: torch.empty(site.size, device="meta") if meta else site.weight())
        for index, (layer, part) in enumerate(cast(LayerSite, site).holders):
            if not layer.routes:
                raise AdapterError(f"{entry.label}: {layer.key} can't take an adapter: {layer.refusal}")
            delta = whole if part.cut is None else whole.select(part.span, part.cols, base)
            weight = _cut(base, part)
            planner = Planner(layer, settings, part.rows)
            kept, rest = _divide(delta.terms, planner, weight, rank, f"{entry.label}: {layer.key}")
            bias = None if (index and part.cols) or delta.bias is None else _resting(delta.bias)
            exact = Delta(_at_rest(kept, layer), bias)
            pieces.append(Piece(site.name, layer, part.rows, exact, _at_rest(extra, layer)))
            if rest:
                yield Job(layer, tuple(rest), tuple(kept), weight, rank, planner.prefers, len(pieces) - 1)


def _divide(
    terms: Sequence[Term], planner: Planner, weight: Callable[[], Tensor], rank: int, where: str
) -> tuple[list[Term], list[Term]]:
    """The terms to host exactly, in a form that the layer can carry, and those to compress."""
    kept: list[Term] = []
    rest: list[Term] = []
    for term in terms:
        (kept if planner.keeps(term, rank) else rest).append(term)
    if planner.mode == "exact":
        return kept + [_exact_form(term.bind(weight), planner, where) for term in rest], []
    if rest and sum(term.max_rank for term in rest) <= rank:
        return kept + [term.bind(weight).as_low_rank() for term in rest], []
    return kept, rest


def _exact_form(term: Term, planner: Planner, where: str) -> Term:
    if isinstance(term, Dense) and planner.carries(term):
        return term
    if planner.route([stand_in(planner.layer.size, term.max_rank)]) is None:
        raise AdapterError(
            f"{where} can only fold, and this change of rank {term.max_rank} can't be folded exactly; "
            'mode="auto" compresses it'
        )
    return term.as_low_rank()


def _cut(weight: Callable[[], Tensor], part: Part) -> Callable[[], Tensor]:
    return lambda: take(take(weight(), part.span, 0), part.cols, 1)


def _is_meta(delta: Delta) -> bool:
    return any(term.device.type == "meta" for term in delta.terms)


def _resting(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.cpu()


def _at_rest(terms: Iterable[Term], layer: Layer) -> tuple[Term, ...]:
    terms = [term for term in terms if term.max_rank]
    if terms and layer.dtype == torch.float16:
        terms = [term if term.device.type == "meta" else term.balanced() for term in terms]
    return tuple(term if all(tensor.is_cpu for tensor in term.tensors) else term.map(_resting) for term in terms)
