"""The steps that export, resize, merge and extract share: sum the sources' changes, factorize them, write the file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import cast

import torch

from loragraft.adapters.families import Misfit
from loragraft.adapters.layer_index import LayerIndex
from loragraft.calibration import Calibration
from loragraft.convert.changes import ChangeSource, SummedChange, summed_changes
from loragraft.convert.factoring import factorize
from loragraft.convert.lora_file import (
    LayerDifference,
    LoraWriter,
    full_name,
    solved_factors,
    stored_dtype,
    weighting_of,
    zero_factors,
)
from loragraft.convert.naming import OutputLayer, doubts
from loragraft.deltas import Site, Weighting
from loragraft.errors import AdapterError
from loragraft.host import is_text_encoder
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import Progress, Report
from loragraft.settings import is_rank
from loragraft.solver import Solution

LARGE_BYTES, LARGE_GROWTH = 10_000_000, 2
"""A file of this size, and so many times that of its sources, gets a warning."""


@dataclass(frozen=True)
class Output:
    """The LoRA that a conversion is to write.

    rank: the most that a layer gets. keep: a layer gets the least rank that keeps this share of its change's energy.
    reader: one of `settings.READERS`; each conversion has a default. dtype: by default, that of the sources.
    """

    path: str | os.PathLike[str]
    rank: int | None = None
    keep: float | None = None
    reader: str | None = None
    overwrite: bool = False
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.rank is not None and not is_rank(self.rank):
            raise ValueError(f"rank must be a whole number from 1 up, not {self.rank!r}")
        keep = self.keep
        if keep is not None and (isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < keep <= 1):
            raise ValueError(f"keep must be a share above 0 and up to 1, such as 0.95, not {keep!r}")

    def require_size(self) -> None:
        if self.rank is None and self.keep is None:
            raise ValueError("give a rank, or a share to keep")


@dataclass(frozen=True, eq=False)
class CalibratedModel:
    """A loaded model, for a conversion that is to use its weights or its statistics. `kind` is the setting."""

    model: Model
    calibration: Calibration | None
    kind: str

    def site_for(self, site: Site) -> LayerSite | None:
        """The layer that is fed what `site` is, which may be a checkpoint's and in another naming."""
        if isinstance(site, LayerSite):
            return site
        is_listed = site.component in self._indices or is_text_encoder(site.component)
        index = self._indices.get(site.component if is_listed else self.model.denoisers[0])
        try:
            target = None if index is None else index.find(site.name)
        except Misfit:
            return None
        return None if target is None else cast(LayerSite, target.site)

    @cached_property
    def _indices(self) -> dict[str, LayerIndex]:
        return {name: LayerIndex(component) for name, component in self.model.components.items()}


Conversion = Callable[[Output, CalibratedModel | None, Progress | None], Report]
"""`export_request`, `resize`, `merge` or `extract`, with its sources given."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Converter:
    """Fills a `LoraWriter` with the sum of some sources, as `output` asks.

    A layer is solved where `loaded` has it, or else on `device`, which is the GPU by default.
    """

    def __init__(
        self,
        file: LoraWriter,
        output: Output,
        loaded: CalibratedModel | None,
        progress: Progress | None,
        device: torch.device | None = None,
    ) -> None:
        self._file, self._output, self._loaded, self._progress = file, output, loaded, progress
        self._device = device or default_device()
        self._done = self._total = 0

    @torch.no_grad()
    def add(self, sources: Sequence[ChangeSource]) -> None:
        layers = self._output_layers(sources)
        self._total = len(layers)
        changes = self._to_factorize(summed_changes(sources, layers))
        factorize(changes, self._output.rank, self._output.keep, self._setting, self._add_factors)

    def finish(self, fields: Mapping[str, str], inherited: Mapping[str, str], source_bytes: int) -> Report:
        file = self._file
        if not (file.layers or file.differences):
            cause = "nothing changes" if not file.skipped else "{} is {}".format(*file.skipped[0])
            raise AdapterError(f"{file.path}: there is nothing that a plain LoRA could hold; {cause}")
        file.warnings += self._caveats(source_bytes)
        return file.finish(fields, self._loaded.calibration if self._loaded else None, inherited)

    def _output_layers(self, sources: Sequence[ChangeSource]) -> list[OutputLayer]:
        """Layers of a kind that the reader can't change keep their names, under which they are reported."""
        reader, layers = self._file.reader, []
        sites = dict.fromkeys(site for source in sources for group in source.site_groups() for site in group)
        for name, component in self._file.components.items():
            own = [site for site in sites if site.component == name]
            layers += reader.layers(component, [site for site in own if site.op in reader.ops])
            layers += [OutputLayer.whole(site) for site in own if site.op not in reader.ops]
        return layers

    def _to_factorize(self, changes: Iterator[SummedChange]) -> Iterator[SummedChange]:
        """The others are stored whole, or reported."""
        file = self._file
        for change in changes:
            name, refusal = full_name(change.layer), file.reader.refusal(change.layer)
            sources = ", ".join(sorted(source.name for source in change.sources))
            if change.bias is not None and refusal is None and file.reader.bias_refusal is not None:
                file.skipped.append((f"{name}.bias", f"{file.reader.bias_refusal} ({sources})"))
                change.bias = None
            if not change.terms and change.bias is None:
                self._advance()
            elif refusal is not None:
                file.skipped.append((name, f"{refusal} ({sources})"))
                self._advance()
            elif change.layer.op == "parameter":
                file.differences.append(self._difference(change))
                self._advance()
            else:
                yield change
            del change  # or a dense one would stay alive while the next is made

    def _difference(self, change: SummedChange) -> LayerDifference:
        layer, dtype = change.layer, self._dtype(change.layer)
        dense = [term.dense().cpu() for term in change.terms]
        values = torch.stack(dense).sum(0).reshape(layer.shape).to(dtype) if dense else None
        return LayerDifference(layer, values, None if change.bias is None else change.bias.to(dtype, copy=True))

    def _setting(self, change: SummedChange) -> tuple[Weighting | None, torch.device]:
        loaded = self._loaded
        site = None if loaded is None else loaded.site_for(change.layer.target.site)
        if loaded is None or site is None:
            return None, self._device
        is_as_wide = change.terms[0].shape[1] == site.size[1]
        weighting = weighting_of(site, loaded.calibration, loaded.kind) if is_as_wide else None
        return weighting, site.holders[0][0].device

    def _add_factors(self, change: SummedChange, solution: Solution | None, weighting: Weighting | None) -> None:
        layer, dtype = change.layer, self._dtype(change.layer)
        if solution is None:
            factors = zero_factors(layer, dtype)
        else:
            source = None if weighting is None or solution.exact else weighting.source
            factors = solved_factors(layer, solution, source, dtype)
        if change.bias is not None:
            self._file.layers.append(replace(factors, bias=change.bias.to(dtype, copy=True)))
        elif factors.up.any():
            self._file.layers.append(factors)
        self._advance()

    def _dtype(self, layer: OutputLayer) -> torch.dtype:
        return self._output.dtype or stored_dtype(cast(LayerSite, layer.target.site))

    def _advance(self) -> None:
        self._done += 1
        if self._progress is not None:
            self._progress(self._done, self._total)

    def _caveats(self, source_bytes: int) -> Iterator[str]:
        """What the file lacks, what it holds that its reader may ignore, and whether it is surprisingly large."""
        file = self._file
        if file.skipped:
            key, reason = file.skipped[0]
            yield f"{len(file.skipped)} changes are not in the file, such as {key!r}: {reason}"
        components = {file.components[layer.site.component] for layer in file.layers}
        has_biases = any(layer.bias is not None for layer in file.layers)
        is_wider = any(layer.down.shape[1] != layer.site.size[1] for layer in file.layers)
        yield from file.reader.caveats(components, has_biases, is_wider)
        for component in components if file.reader.renames else ():
            yield from doubts(component, (each.site for each in file.layers if each.site.component == component.name))
        size = sum(layer.up.nbytes + layer.down.nbytes for layer in file.layers)
        if size > max(LARGE_BYTES, LARGE_GROWTH * source_bytes):
            rank = max(1, max(len(layer.down) for layer in file.layers) // 4)
            smaller = sum((each.up.nbytes + each.down.nbytes) * min(1, rank / len(each.down)) for each in file.layers)
            yield (
                f"the file has {size / 1e6:.1f} MB, from {source_bytes / 1e6:.1f} MB; "
                f"at rank {rank} it would have {smaller / 1e6:.1f} MB, and keep less"
            )
