"""EoRA (arXiv 2410.21271): a LoRA from the activation-weighted SVD of float weight − quantized weight."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from loragraft.calibration import Calibration
from loragraft.convert.lora_file import (
    LayerFactors,
    LoraWriter,
    full_name,
    solved_factors,
    stored_dtype,
    weighting_of,
)
from loragraft.convert.readers import OPS, layer_by_layer_reader
from loragraft.convert.restore.checks import check_reference, quantization_error
from loragraft.convert.restore.journal import ResumeJournal, sample_of
from loragraft.convert.restore.reference import Reference, WrongReference, is_quantized
from loragraft.deltas import Dense
from loragraft.errors import AdapterError
from loragraft.files.header import read_header
from loragraft.hosting.origin import checkpoint_label, is_restore_of
from loragraft.hosting.request import matches, unmatched
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import Progress, Report
from loragraft.settings import Settings, is_rank
from loragraft.solver import Problem, solve_stream


def restore(
    model: Model,
    reference: Any,
    calibration: Calibration | None,
    settings: Settings,
    path: str | os.PathLike[str],
    *,
    rank: int = 64,
    ranks: Mapping[str, int] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    reader: str | None = None,
) -> Report:
    """Write the LoRA that takes `model` towards `reference`, the float model or its checkpoint.

    `ranks` sets other ranks by module path or glob; the last match wins, and 0 leaves a layer out.
    """
    restoration = Restoration(model, reference, path, rank, ranks, overwrite, reader)
    return restoration.run(calibration, settings.calibration, progress)


class Restoration:
    """One run of `restore`, in two steps, so that the command line can calibrate between them.

    Making one checks all that can be checked before the work; `run` does the work.
    """

    def __init__(
        self,
        model: Model,
        reference: Any,
        path: str | os.PathLike[str],
        rank: int,
        ranks: Mapping[str, int] | None,
        overwrite: bool,
        reader: str | None = None,
    ) -> None:
        ranks = ranks or {}
        if not is_rank(rank) or not all(is_rank(each) or each == 0 for each in ranks.values()):
            raise ValueError(f"a rank must be a whole number from 1 up, or 0 in a pattern; not {rank!r}, {ranks!r}")
        quantized = list(_quantized_sites(model))
        if not quantized:
            raise AdapterError(f"{path}: the model has no quantized layer, so there is nothing to restore")
        components = list(dict.fromkeys(site.component for site in quantized))
        self._reference = Reference(reference, model, components)
        self._checkpoint = checkpoint_label(model, components, self._reference.identity)
        overwrite = overwrite or self._is_superseded(Path(path))
        spelling = layer_by_layer_reader(reader, model)
        self._file = file = LoraWriter(path, "restore", model.components, spelling, overwrite)
        if not self._reference.components:
            raise self._reference.refusal(f"it has none of the quantized layers, such as {full_name(quantized[0])}")

        self._ranks: dict[LayerSite, int] = {}
        for site in quantized:
            patterns = [pattern for pattern in ranks if matches((site.component, site.name), pattern)]
            own = ranks[patterns[-1]] if patterns else rank
            reason = self._reason_to_skip(site, own)
            if reason:
                file.skipped.append((full_name(site), reason))
            else:
                self._ranks[site] = own
        if not self._ranks:
            raise AdapterError("{}: no layer is left to restore; {} is {}".format(file.path, *file.skipped[0]))
        _quantized_weight(next(iter(self._ranks)))  # some engines give none
        for name in self._reference.components:
            sites = [site for site in self._ranks if site.component == name]
            if sites:
                file.warnings += check_reference(self._reference, model.components[name], sites)
        absent = [name for name in components if name not in self._reference.components]
        if absent:
            file.warnings.append(f"the reference has no {', '.join(absent)}, so that is not restored")
        unused = unmatched(tuple((site.component, site.name) for site in quantized), tuple(ranks))
        if unused:
            file.warnings.append(f"no quantized layer matches {', '.join(map(repr, unused))}")

    def run(self, calibration: Calibration | None, kind: str, progress: Progress | None = None) -> Report:
        """`kind` is the setting `calibration`, which says how the statistics weight the SVD."""
        file = self._file
        calibration_id = None if calibration is None else calibration.id
        journal = ResumeJournal(file.path, ascii((self._reference.identity, calibration_id, kind)))
        try:
            finished = self._solve_layers(journal, calibration, kind, progress)
            for site in self._ranks:
                if len(finished[site].down):
                    file.layers.append(finished[site])
                else:
                    file.skipped.append((full_name(site), "the same as in the reference"))
            if not file.layers:
                raise self._reference.refusal("it has the very weights of the quantized model")
        except WrongReference:
            for site, rank in self._ranks.items():
                journal.forget(site, rank)
            raise
        if kind != "off" and not any(layer.weighting for layer in file.layers):
            file.warnings.append("the model is not calibrated, so this is a plain SVD, which wins back much less")
        report = file.finish({"checkpoint": self._checkpoint, "calibration": calibration_id or ""}, calibration)
        journal.clear()
        return report

    def _solve_layers(
        self, journal: ResumeJournal, calibration: Calibration | None, kind: str, progress: Progress | None
    ) -> dict[LayerSite, LayerFactors]:
        """Every layer's factors: from the journal, or from the solver and then saved in the journal."""
        finished: dict[LayerSite, LayerFactors] = {}

        def finish(factors: LayerFactors) -> None:
            finished[cast(LayerSite, factors.site)] = factors
            if progress is not None:
                progress(len(finished), len(self._ranks))

        def problems() -> Iterator[tuple[tuple[LayerSite, Tensor, str | None], Problem]]:
            for site, rank in self._ranks.items():
                weight = _quantized_weight(site)
                sample = sample_of(weight)
                saved = journal.load(site, rank, sample)
                if saved is not None:
                    del weight
                    finish(saved)
                    continue
                error = quantization_error(self._reference, site, weight)
                del weight  # a dense float32 matrix is large, so none outlives its use
                weighting = weighting_of(site, calibration, kind)
                source = None if weighting is None else weighting.source
                yield (site, sample, source), Problem([Dense(error)], weighting, rank, error.device)
                del error

        for (site, sample, source), solution in solve_stream(problems()):
            factors = solved_factors(site, solution, source, stored_dtype(site))
            journal.save(factors, self._ranks[site], sample)
            finish(factors)
        return finished

    def _reason_to_skip(self, site: LayerSite, rank: int) -> str | None:
        if not rank:
            return "left out by a pattern"
        if site.op not in OPS:
            return f"of the kind {site.op}, which a plain LoRA can't change"
        return None if site.component in self._reference.components else "in a component that the reference lacks"

    def _is_superseded(self, path: Path) -> bool:
        """An earlier restore of this very model may be replaced unasked."""
        try:
            fields = read_header(path.expanduser()).metadata
        except AdapterError:
            return False
        return is_restore_of(fields, self._checkpoint)


def _quantized_sites(model: Model) -> Iterator[LayerSite]:
    """Each weight once, under its first name."""
    seen: set[object] = set()
    for component in model.components.values():
        for site in cast(Mapping[str, LayerSite], component.sites).values():
            if is_quantized(site) and site.holders[0] not in seen:
                seen.add(site.holders[0])
                yield site


def _quantized_weight(site: LayerSite) -> Tensor:
    try:
        return site.weight()
    except AdapterError as error:
        raise AdapterError(f"{full_name(site)} can't be restored, since its weight can't be read ({error})") from error
