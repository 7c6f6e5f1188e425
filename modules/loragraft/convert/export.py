"""Any adapter or stack as one plain LoRA."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import cast

import torch
from torch import Tensor

from loragraft.adapters import resolve
from loragraft.calibration import Calibration
from loragraft.convert.lora_file import (
    OPS,
    LayerFactors,
    LoraWriter,
    full_name,
    solved_factors,
    stored_factors,
    weighting_of,
    zero_factors,
)
from loragraft.convert.lora_keys import prefix_of
from loragraft.deltas import LowRank, Term
from loragraft.errors import AdapterError
from loragraft.hosting.origin import origin_warnings
from loragraft.hosting.request import RequestedAdapter
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import Progress, Report
from loragraft.settings import Settings, is_rank
from loragraft.solver import Problem, solve_stream


@dataclass(eq=False)
class _SummedChange:
    """All adapters' change of one weight, at their strengths. `max_rank` is the sum of their limits on its rank."""

    site: LayerSite
    terms: list[Term] = field(default_factory=list)
    bias: Tensor | None = None
    max_rank: int = 0


def export(
    model: Model,
    request: Sequence[RequestedAdapter],
    calibration: Calibration | None,
    settings: Settings,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    rank: int | None = None,
    progress: Progress | None = None,
    reader: str | None = None,
) -> Report:
    """Write a request as one file, at `rank` or else the settings' rank. It need not be applied to the model.

    The adapters' files are read anew, so nothing is compressed twice.
    """
    if rank is not None and not is_rank(rank):
        raise ValueError(f"rank must be a whole number from 1 up, not {rank!r}")
    if not request:
        raise AdapterError(f"{path}: there is nothing to export; apply an adapter first")
    file = LoraWriter(path, "export", model, overwrite, reader)
    max_rank = rank or settings.rank
    changes = _gather(request, file, max_rank)
    finished: dict[LayerSite, LayerFactors] = {}

    def finish(change: _SummedChange, factors: LayerFactors) -> None:
        if not factors.exact and settings.mode == "exact" and rank is None:
            raise AdapterError(
                f'{file.path}: {full_name(change.site)} needs more than rank {settings.rank}, and mode="exact" never '
                "compresses; name a rank to export at"
            )
        finished[change.site] = replace(factors, bias=change.bias)
        if progress is not None:
            progress(len(finished), len(changes))

    _factorize(changes, max_rank, calibration, settings.calibration, finish)
    layers = (finished[change.site] for change in changes)
    file.layers += [layer for layer in layers if layer.bias is not None or layer.up.any()]
    if not file.layers:
        cause = "the request changes nothing" if not file.skipped else "{} is {}".format(*file.skipped[0])
        raise AdapterError(f"{file.path}: there is nothing that a plain LoRA could hold; {cause}")
    file.warnings += _caveats(file)
    sources = [{"name": entry.path.name, "strength": float(entry.use.strength)} for entry in request]
    return file.finish({"sources": json.dumps(sources)}, calibration)


def _gather(request: Sequence[RequestedAdapter], file: LoraWriter, rank: int) -> list[_SummedChange]:
    changes: dict[LayerSite, _SummedChange] = {}
    for entry in request:
        adapter = resolve(entry.source, file.model.components, entry.use.component)
        strengths = dict(zip(file.model.names, entry.strengths(file.model.names), strict=True))
        for found, delta in adapter.deltas(entry.use.max_rank):
            site, strength = cast(LayerSite, found), strengths[found.component, found.name]
            if not strength:
                continue
            if site.op not in OPS:
                kind = "a norm or a loose parameter" if site.op == "parameter" else f"of the kind {site.op}"
                file.skipped.append((full_name(site), f"{kind}, which a plain LoRA can't change ({entry.path.name})"))
                continue
            change = changes.setdefault(site, _SummedChange(site))
            change.terms += [term.scaled(strength).to("cpu") for term in delta.terms if term.max_rank]
            change.max_rank += entry.use.max_rank or rank
            if delta.bias is not None:
                change.bias = strength * delta.bias.float().cpu() + (0 if change.bias is None else change.bias)
        file.skipped += [(key, f"{reason} ({entry.path.name})") for key, reason in adapter.skipped]
        warnings = [*adapter.warnings, *origin_warnings(adapter.metadata, file.model)]
        file.warnings += [f"{entry.path.name!r}: {warning}" for warning in warnings]
    return sorted(changes.values(), key=lambda change: change.site.size)  # so that the solver's batches fill


def _factorize(
    changes: Sequence[_SummedChange],
    rank: int,
    calibration: Calibration | None,
    weighting_kind: str,
    finish: Callable[[_SummedChange, LayerFactors], None],
) -> None:
    """Call `finish` for each change, in any order. Only those that don't fit the rank as they are go to the solver."""

    def problems() -> Iterator[tuple[tuple[_SummedChange, str | None], Problem]]:
        for change in changes:
            terms, site, limit = _bound_terms(change), change.site, min(rank, change.max_rank)
            if not terms:
                finish(change, zero_factors(site))
            elif sum(term.max_rank for term in terms) <= min(limit, min(terms[0].shape) - 1):  # full rank may be spare
                finish(change, stored_factors(site, _side_by_side(terms)))
            else:
                weighting = weighting_of(site, calibration, weighting_kind) if terms[0].shape == site.size else None
                source = None if weighting is None else weighting.source
                yield (change, source), Problem(terms, weighting, limit, site.holders[0][0].device)

    for (change, source), solution in solve_stream(problems()):
        if solution.factors.rank:
            finish(change, solved_factors(change.site, solution, None if solution.exact else source))
        else:  # the terms cancel
            finish(change, zero_factors(change.site))


def _bound_terms(change: _SummedChange) -> list[Term]:
    """Its terms without reference to the weight, all as wide as a control LoRA among them makes the layer."""
    weight = cache(change.site.weight)
    terms = [term.bind(weight) for term in change.terms]
    shape = max((term.shape for term in terms), default=change.site.size)
    return [term if term.shape == shape else term.place(shape, cols=slice(term.shape[1])) for term in terms]


def _side_by_side(terms: Sequence[Term]) -> LowRank:
    parts = [term.to("cpu").as_low_rank() for term in terms]
    ups, downs = [part.up.float() for part in parts], [part.down.float() * part.scale for part in parts]
    return LowRank(torch.cat(ups, 1), torch.cat(downs))


def _caveats(file: LoraWriter) -> Iterator[str]:
    """What the file lacks, and what it holds that not every loader reads."""
    if file.skipped:
        key, reason = file.skipped[0]
        yield f"{len(file.skipped)} changes are not in the file, such as {key!r}: {reason}"
    if not file.reader.reads_biases and any(layer.bias is not None for layer in file.layers):
        yield "the file changes biases, which ComfyUI ignores"
    if any(layer.down.shape[1] != layer.site.size[1] for layer in file.layers):
        yield "the file is a control LoRA, whose wider input layer ComfyUI ignores"
    written = {prefix_of(file.model.components[layer.site.component]) for layer in file.layers}
    others = written.difference(file.reader.components)
    if others:
        yield f"other loaders may ignore its part for {', '.join(sorted(others))}"
