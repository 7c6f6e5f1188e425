"""EoRA (arXiv 2410.21271): a LoRA from the activation-weighted SVD of float weight − quantized weight."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from loragraft.calibration import Calibration
from loragraft.calibration.fingerprint import combined, component_fingerprint
from loragraft.convert.lora_file import OPS, LoraFile, Pair, fused_copies, key_of, pair_of, weighting_of
from loragraft.convert.restore_checks import check, quantization_error
from loragraft.convert.restore_journal import Journal
from loragraft.convert.restore_reference import ForeignReference, Reference, is_quantized
from loragraft.deltas import Dense, Weighting
from loragraft.errors import AdapterError
from loragraft.files.header import read_header
from loragraft.hosting.request import matches, unmatched
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import Progress, Report
from loragraft.settings import Settings, is_rank
from loragraft.solver import Problem, solve


def restore(
    model: Model,
    calibration: Calibration | None,
    settings: Settings,
    reference: Any,
    path: str | os.PathLike[str],
    rank: int = 64,
    ranks: Mapping[str, int] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """`ranks` sets other ranks by module path or glob; the last match wins, and 0 leaves a layer out."""
    restoration = Restoration(model, reference, path, rank, ranks, overwrite)
    return restoration.run(calibration, settings.calibration, progress)


class Restoration:
    """Making one checks all that can be checked before the work, which may include a long calibration."""

    def __init__(
        self,
        model: Model,
        reference: Any,
        path: str | os.PathLike[str],
        rank: int,
        ranks: Mapping[str, int] | None,
        overwrite: bool,
    ) -> None:
        ranks = ranks or {}
        if not is_rank(rank) or not all(is_rank(each) or each == 0 for each in ranks.values()):
            raise ValueError(f"a rank must be a whole number from 1 up, or 0 in a pattern; not {rank!r}, {ranks!r}")
        quantized = list(_quantized_sites(model))
        if not quantized:
            raise AdapterError(f"{path}: the model has no quantized layer, so there is nothing to restore")
        components = list(dict.fromkeys(site.component for site in quantized))
        self._reference = Reference(reference, model, components)
        self._checkpoint = _fingerprint(model, components)
        self._file = file = LoraFile(path, "restore", model, overwrite or self._is_superseded(Path(path)))
        if not self._reference.components:
            raise self._reference.refusal(f"it has none of the quantized layers, such as {key_of(quantized[0])}")

        self._ranks: dict[LayerSite, int] = {}
        for site in quantized:
            own = next(
                (ranks[each] for each in reversed(list(ranks)) if matches((site.component, site.name), each)), rank
            )
            if reason := self._reason_to_skip(site, own):
                file.skipped.append((key_of(site), reason))
            else:
                self._ranks[site] = own
        if not self._ranks:
            raise AdapterError("{}: no layer is left to restore; {} is {}".format(file.path, *file.skipped[0]))
        _quantized_weight(next(iter(self._ranks)))  # some engines give none
        for name in self._reference.components:
            if sites := [site for site in self._ranks if site.component == name]:
                file.warnings += check(self._reference, model.components[name], sites)
        if absent := [name for name in components if name not in self._reference.components]:
            file.warnings.append(f"the reference has no {', '.join(absent)}, so that is not restored")
        if idle := unmatched(tuple((site.component, site.name) for site in quantized), tuple(ranks)):
            file.warnings.append(f"no quantized layer matches {', '.join(map(repr, idle))}")

    def run(self, calibration: Calibration | None, kind: str, progress: Progress | None = None) -> Report:
        file, statistics = self._file, None if calibration is None else calibration.id
        journal = Journal(file.path, ascii((self._reference.identity, statistics, kind)))
        try:
            for done, (site, rank) in enumerate(self._ranks.items(), 1):
                weight = _quantized_weight(site)
                if (pair := journal.load(site, rank, weight)) is None:
                    pair = self._solved(site, weight, rank, weighting_of(site, calibration, kind))
                    journal.save(pair, rank, weight)
                del weight
                if len(pair.down):
                    file.pairs.append(pair)
                else:
                    file.skipped.append((key_of(site), "the same as in the reference"))
                if progress is not None:
                    progress(done, len(self._ranks))
            if not file.pairs:
                raise self._reference.refusal("it has the very weights of the quantized model")
        except ForeignReference:
            for site, rank in self._ranks.items():
                journal.forget(site, rank)
            raise
        if kind != "off" and not any(pair.weighting for pair in file.pairs):
            file.warnings.append("the model is not calibrated, so this is a plain SVD, which wins back much less")
        report = file.finish({"checkpoint": self._checkpoint, "calibration": statistics or ""}, calibration)
        journal.clear()
        return report

    def _solved(self, site: LayerSite, weight: Tensor, rank: int, weighting: Weighting | None) -> Pair:
        error = quantization_error(self._reference, site, weight)
        (solution,) = solve([Problem([Dense(error)], weighting, rank, error.device)])
        pair, source = pair_of(site, solution.factors), None if weighting is None else weighting.source
        return replace(pair, exact=solution.exact, retained=solution.retained, weighting=source)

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
        return (fields.get("loragraft.format"), fields.get("loragraft.checkpoint")) == ("restore", self._checkpoint)


def _quantized_sites(model: Model) -> Iterator[LayerSite]:
    """Each weight once, under its first name."""
    seen: set[object] = set()
    copies = fused_copies(model)
    for component in model.components.values():
        for site in cast(Mapping[str, LayerSite], component.sites).values():
            if is_quantized(site) and site not in copies and site.holders[0] not in seen:
                seen.add(site.holders[0])
                yield site


def _quantized_weight(site: LayerSite) -> Tensor:
    try:
        return site.weight()
    except AdapterError as error:
        raise AdapterError(f"{key_of(site)} can't be restored, since its weight can't be read ({error})") from error


def _fingerprint(model: Model, components: list[str]) -> str:
    found = (component_fingerprint([each for each in model.layers if each.component == name]) for name in components)
    return combined((fingerprint or "").encode() for fingerprint in found)
