"""Any adapter or stack as one plain LoRA."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import cast

import torch
from torch import Tensor

from loragraft.adapters import resolve
from loragraft.calibration import Calibration
from loragraft.convert.lora_file import (
    OPS,
    LoraFile,
    Pair,
    blank,
    fused_copies,
    key_of,
    pair_of,
    weighting_of,
)
from loragraft.deltas import LowRank, Term
from loragraft.errors import AdapterError
from loragraft.hosting.request import RequestedAdapter
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import Progress, Report
from loragraft.settings import Settings, is_rank
from loragraft.solver import Problem, Solution, batch_size, solve

WAITING_BYTES = 512 << 20
"""For the terms that wait for the solver. DoRA's and OFT's are dense by then."""


@dataclass(eq=False)
class _Change:
    """All adapters' change of one weight, at their strengths. `allowed` is the sum of their limits on its rank."""

    site: LayerSite
    terms: list[Term] = field(default_factory=list)
    bias: Tensor | None = None
    allowed: int = 0


def export(
    model: Model,
    entries: Sequence[RequestedAdapter],
    calibration: Calibration | None,
    settings: Settings,
    path: str | os.PathLike[str],
    overwrite: bool = False,
    rank: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a request as one file. The files are read anew, so nothing is compressed twice."""
    if rank is not None and not is_rank(rank):
        raise ValueError(f"rank must be a whole number from 1 up, not {rank!r}")
    if not entries:
        raise AdapterError(f"{path}: there is nothing to export; apply an adapter first")
    file = LoraFile(path, "export", model, overwrite)
    changes = _gather(entries, file, rank or settings.rank)
    for done, pair in enumerate(_pairs(changes, rank or settings.rank, calibration, settings.calibration), 1):
        if not pair.exact and settings.mode == "exact" and rank is None:
            raise AdapterError(
                f'{file.path}: {key_of(pair.site)} needs more than rank {settings.rank}, and mode="exact" never '
                "compresses; name a rank to export at"
            )
        if pair.bias is not None or pair.up.any():
            file.pairs.append(pair)
        if progress is not None:
            progress(done, len(changes))
    if not file.pairs:
        cause = "the request changes nothing" if not file.skipped else "{} is {}".format(*file.skipped[0])
        raise AdapterError(f"{file.path}: there is nothing that a plain LoRA could hold; {cause}")
    file.warnings += _caveats(file)
    sources = [{"name": entry.path.name, "strength": float(entry.use.strength)} for entry in entries]
    return file.finish({"sources": json.dumps(sources)}, calibration)


def _gather(entries: Sequence[RequestedAdapter], file: LoraFile, rank: int) -> list[_Change]:
    changes: dict[LayerSite, _Change] = {}
    copies = fused_copies(file.model)
    for entry in entries:
        adapter = resolve(entry.path, file.model.components, entry.use.component)
        strengths = dict(zip(file.model.names, entry.strengths(file.model.names), strict=True))
        for found, delta in adapter.deltas(entry.use.max_rank):
            site, strength = cast(LayerSite, found), strengths[found.component, found.name]
            if not strength or site in copies:
                continue
            if site.op not in OPS:
                kind = "a norm or a loose parameter" if site.op == "parameter" else f"of the kind {site.op}"
                file.skipped.append((key_of(site), f"{kind}, which a plain LoRA can't change ({entry.path.name})"))
                continue
            change = changes.setdefault(site, _Change(site))
            change.terms += [term.scaled(strength).to("cpu") for term in delta.terms if term.max_rank]
            change.allowed += entry.use.max_rank or rank
            if delta.bias is not None:
                change.bias = strength * delta.bias.float().cpu() + (0 if change.bias is None else change.bias)
        file.skipped += [(key, f"{reason} ({entry.path.name})") for key, reason in adapter.skipped]
        file.warnings += [f"{entry.path.name!r}: {warning}" for warning in adapter.warnings]
    return sorted(changes.values(), key=lambda change: change.site.size)  # the solver batches layers of one shape


def _pairs(changes: Sequence[_Change], rank: int, calibration: Calibration | None, kind: str) -> Iterator[Pair]:
    waiting: list[tuple[_Change, Problem]] = []
    for change in changes:
        terms, site, cap = _bound(change), change.site, min(rank, change.allowed)
        if not terms:
            yield replace(blank(site), bias=change.bias)
        elif sum(term.max_rank for term in terms) <= min(cap, min(terms[0].shape) - 1):  # full rank may be spare
            yield replace(pair_of(site, _joined(terms)), bias=change.bias)
        else:
            weighting = weighting_of(site, calibration, kind) if terms[0].shape == site.size else None
            problem = Problem(terms, weighting, cap, site.holders[0][0].device)
            if waiting and _is_full([each for _, each in waiting], problem):
                yield from _solved(waiting)
            waiting.append((change, problem))
    yield from _solved(waiting)


def _bound(change: _Change) -> list[Term]:
    """Its terms without reference to the weight, all as wide as a control LoRA among them makes the layer."""
    weight = cache(change.site.weight)
    terms = [term.bind(weight) for term in change.terms]
    shape = max((term.shape for term in terms), default=change.site.size)
    return [term if term.shape == shape else term.place(shape, cols=slice(term.shape[1])) for term in terms]


def _joined(terms: Sequence[Term]) -> LowRank:
    parts = [term.to("cpu").as_low_rank() for term in terms]
    ups, downs = [part.up.float() for part in parts], [part.down.float() * part.scale for part in parts]
    return LowRank(torch.cat(ups, 1), torch.cat(downs))


def _is_full(batch: Sequence[Problem], coming: Problem) -> bool:
    size = sum(term.nbytes() for problem in (*batch, coming) for term in problem.terms)
    return len(batch) >= batch_size(batch[0]) or coming.shape != batch[0].shape or size > WAITING_BYTES


def _solved(waiting: list[tuple[_Change, Problem]]) -> list[Pair]:
    """Empties `waiting`."""
    solutions = solve([problem for _, problem in waiting])
    pairs = [_pair(*each, solution) for each, solution in zip(waiting, solutions, strict=True)]
    waiting.clear()
    return pairs


def _pair(change: _Change, problem: Problem, solution: Solution) -> Pair:
    pair = pair_of(change.site, solution.factors) if solution.factors.rank else blank(change.site)
    source = None if solution.exact or problem.weighting is None else problem.weighting.source
    return replace(pair, bias=change.bias, exact=solution.exact, retained=solution.retained, weighting=source)


def _caveats(file: LoraFile) -> Iterator[str]:
    """What the file lacks, and what it holds that not every loader reads."""
    if file.skipped:
        key, reason = file.skipped[0]
        yield f"{len(file.skipped)} changes are not in the file, such as {key!r}: {reason}"
    if any(pair.bias is not None for pair in file.pairs):
        yield "the file changes biases, which ComfyUI ignores"
    if any(pair.down.shape[1] != pair.site.size[1] for pair in file.pairs):
        yield "the file is a control LoRA, whose wider input layer ComfyUI ignores"
    others = {pair.site.component for pair in file.pairs} - {"", "transformer", "unet", "text_encoder"}
    if others:
        yield f"other loaders may ignore its part for {', '.join(sorted(others))}"
