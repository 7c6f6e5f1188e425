"""The LoRA file that every conversion writes: whole or not at all, and never over another unasked."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from loragraft.calibration import Calibration, weighting_for
from loragraft.convert.naming import OutputLayer
from loragraft.convert.readers import LoraReader
from loragraft.deltas import Component, Site, Weighting
from loragraft.errors import AdapterError
from loragraft.files.atomic import write_atomically
from loragraft.layers.discovery import LayerSite
from loragraft.report import FileOutcome, LayerReport, Report
from loragraft.solver import Solution

VERSION = 1


class OutputExists(AdapterError, FileExistsError):
    """The file to write is there already."""


@dataclass(frozen=True, eq=False)
class LayerFactors:
    """One layer of the LoRA that a `LoraWriter` writes, with what its report says of that layer.

    up (out, rank) and down (rank, in) have scale 1, and are on the CPU in the dtype that they are stored in.
    """

    site: Site
    up: Tensor
    down: Tensor
    bias: Tensor | None = None
    exact: bool = True
    retained: float = 1.0
    weighting: str | None = None


@dataclass(frozen=True, eq=False)
class LayerDifference:
    """The change of a norm or a loose parameter, which is stored whole, in the parameter's shape."""

    site: Site
    values: Tensor | None
    bias: Tensor | None


class LoraWriter:
    """The output of a conversion (`kind`), which adds layers, skipped keys and warnings to it.

    The path is checked at once, and nothing is written before `finish`. `reader` is the program that it is for.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: str,
        components: Mapping[str, Component],
        reader: LoraReader,
        overwrite: bool,
    ) -> None:
        self.path = checked_output(path, overwrite)
        self.kind, self.components, self.reader, self.overwrite = kind, components, reader, overwrite
        self.layers: list[LayerFactors] = []
        self.differences: list[LayerDifference] = []
        self.skipped: list[tuple[str, str]] = []
        self.warnings: list[str] = []
        self._started = time.perf_counter()
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def finish(
        self, fields: Mapping[str, str], calibration: Calibration | None, inherited: Mapping[str, str] | None = None
    ) -> Report:
        """`fields` go into the header as loragraft's own, and `inherited` as they are."""
        groups: dict[Component, dict[str, LayerFactors]] = {}
        for layer in self.layers:
            groups.setdefault(self.components[layer.site.component], {})[layer.site.name] = layer
        with_bias = [
            part for part, layers in groups.items() if any(layer.bias is not None for layer in layers.values())
        ]
        tensors: dict[str, Tensor] = {}
        for component, layers in groups.items():
            for name, caller in list(self.reader.required_neighbours(component, layers, component in with_bias)):
                like = layers[caller].down
                layers.setdefault(name, zero_factors(component.sites[name], like.dtype, len(like)))
            for name, layer in layers.items():
                parts = _tensors(layer, component in with_bias and self.reader.needs_all_biases)
                self._add(tensors, self.reader.tensors(component, name, *parts))
        for each in self.differences:
            component = self.components[each.site.component]
            self._add(tensors, self.reader.differences(component, each.site.name, each.values, each.bias))
        ranks = {part: {name: len(layer.down) for name, layer in layers.items()} for part, layers in groups.items()}
        header = {**(inherited or {}), "format": "pt", "loragraft.format": self.kind, "loragraft.version": str(VERSION)}
        header |= {f"loragraft.{name}": value for name, value in fields.items()}
        try:
            write_atomically(self.path, tensors, header | self.reader.metadata(ranks, with_bias), self.overwrite)
        except FileExistsError:
            raise _exists(self.path) from None
        return self._report(calibration)

    def _add(self, tensors: dict[str, Tensor], entries: Mapping[str, Tensor]) -> None:
        for key in entries.keys() & tensors.keys():
            cause = f"two components have the key {key!r} for this reader"
            raise AdapterError(f"{self.path}: {cause}; write a file for each")
        tensors |= entries

    def _report(self, calibration: Calibration | None) -> Report:
        label, seconds = str(self.path), time.perf_counter() - self._started
        sites = (site for component in self.components.values() for site in component.sites.values())
        order = {site: index for index, site in enumerate(sites)}
        written: list[LayerFactors | LayerDifference] = [*self.layers, *self.differences]
        written.sort(key=lambda each: order[each.site.target.site if isinstance(each.site, OutputLayer) else each.site])
        rows = [(_row(each, label, self.kind), 0) for each in written]
        components = tuple(dict.fromkeys(each.site.component for each in written))
        sources = [FileOutcome(label, seconds, self.skipped, components)]
        return Report(rows, [1.0], sources, self.warnings, None if calibration is None else calibration.id, seconds)


def checked_output(given: str | os.PathLike[str], overwrite: bool) -> Path:
    path = Path(given).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path}: it is a folder")
    if os.path.lexists(path) and not overwrite:
        raise _exists(path)
    if path.suffix.lower() != ".safetensors":
        raise AdapterError(f"{path}: a LoRA's name must end in .safetensors, or other loaders won't read it")
    return path


def _exists(path: Path) -> OutputExists:
    return OutputExists(f"{path}: the file exists; choose another name, or ask to overwrite it")


def solved_factors(site: Site, solution: Solution, weighting: str | None, dtype: torch.dtype) -> LayerFactors:
    """`weighting` names the statistics that the solver was given, if any.

    Each rank's size is shared between its factors, so that float16 holds both.
    """
    factors = solution.factors
    up, down = factors.up.float(), factors.down.float() * factors.scale
    ratio = torch.linalg.vector_norm(down, dim=1) / torch.linalg.vector_norm(up, dim=0)
    share = torch.exp2((ratio.log2() / 2).round()).nan_to_num(1.0, 1.0)  # a power of 2 rounds nothing
    share = torch.where(share == 0, 1, share)
    up, down = (up * share).to(dtype), (down / share[:, None]).to(dtype)
    if not (up.isfinite().all() and down.isfinite().all()):
        raise AdapterError(f"the change of {full_name(site)} is too large for {dtype}")
    up, down = up.contiguous().cpu(), down.contiguous().cpu()
    return LayerFactors(site, up, down, None, solution.exact, solution.retained, weighting)


def zero_factors(site: Site, dtype: torch.dtype, rank: int = 1) -> LayerFactors:
    rows, cols = site.size
    return LayerFactors(site, torch.zeros(rows, rank, dtype=dtype), torch.zeros(rank, cols, dtype=dtype))


def stored_dtype(site: LayerSite) -> torch.dtype:
    dtype = site.holders[0][0].dtype
    return torch.float32 if dtype == torch.float64 else dtype


def full_name(site: Site) -> str:
    return f"{site.component}.{site.name}".strip(".")


def weighting_of(site: LayerSite, calibration: Calibration | None, kind: str) -> Weighting | None:
    """A weight that is cut by columns over several layers gets their weightings side by side."""
    layers = [layer for layer, part in site.holders if part.cols is not None] or [site.holders[0][0]]
    weightings = [weighting_for(layer, calibration, kind) for layer in layers]
    found = [each for each in weightings if each is not None]
    if len(found) < len(layers):
        return None
    if len(found) == 1:
        return found[0]
    bases = [each.root.new_zeros(len(each.root), 0) if each.basis is None else each.basis for each in found]
    return Weighting(torch.cat([each.root for each in found]), torch.block_diag(*bases), found[0].source)


def _tensors(layer: LayerFactors, with_bias: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Down, up and bias, in PEFT's shapes. `with_bias` gives zeros to a layer that has none."""
    rank, kernel = len(layer.down), layer.site.shape[2:]
    down = layer.down.reshape(rank, -1, *kernel).contiguous()
    up = layer.up.reshape(-1, rank, *(1 for _ in kernel)).contiguous()
    if layer.bias is None:
        return down, up, up.new_zeros(len(up)) if with_bias else None
    return down, up, layer.bias.to(up).contiguous()


def _row(layer: LayerFactors | LayerDifference, label: str, kind: str) -> LayerReport:
    site = layer.site
    if isinstance(layer, LayerDifference):
        size = sum(tensor.nbytes for tensor in (layer.values, layer.bias) if tensor is not None)
        return LayerReport(label, site.component, site.name, kind, True, min(site.size), size, 1.0)
    size = sum(tensor.nbytes for tensor in _tensors(layer, False) if tensor is not None)
    rank = len(layer.down)
    return LayerReport(label, site.component, site.name, kind, layer.exact, rank, size, layer.retained, layer.weighting)
