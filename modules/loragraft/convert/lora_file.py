"""The plain LoRA file that export and restore write: whole or not at all, and never over another unasked."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from loragraft.calibration import Calibration, weighting_for
from loragraft.convert.readers import reader_for
from loragraft.deltas import Component, LowRank, Weighting
from loragraft.errors import AdapterError
from loragraft.files.atomic import write_atomically
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import FileOutcome, LayerReport, Report
from loragraft.solver import Solution

VERSION = 1
OPS = ("linear", "conv")
"""What every loader can put a LoRA on."""


class OutputExists(AdapterError, FileExistsError):
    """The file to write is there already."""


@dataclass(frozen=True, eq=False)
class LayerFactors:
    """One layer of the LoRA that a `LoraWriter` writes, with what its report says of that layer.

    up (out, rank) and down (rank, in) have scale 1, and are on the CPU in the dtype that they are stored in.
    """

    site: LayerSite
    up: Tensor
    down: Tensor
    bias: Tensor | None = None
    exact: bool = True
    retained: float = 1.0
    weighting: str | None = None


class LoraWriter:
    """The output of export or restore (`kind`), which add layers, skipped keys and warnings to it.

    The path is checked at once, and nothing is written before `finish`. `reader` names the program that it is for.
    """

    def __init__(
        self, path: str | os.PathLike[str], kind: str, model: Model, overwrite: bool, reader: str | None = None
    ) -> None:
        self.reader = reader_for(reader, model)
        self.path = checked_output(path, overwrite)
        self.kind, self.model, self.overwrite = kind, model, overwrite
        self.layers: list[LayerFactors] = []
        self.skipped: list[tuple[str, str]] = []
        self.warnings: list[str] = []
        self._started = time.perf_counter()
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def finish(self, metadata: Mapping[str, str], calibration: Calibration | None) -> Report:
        groups: dict[Component, dict[str, LayerFactors]] = {}
        for layer in self.layers:
            groups.setdefault(self.model.components[layer.site.component], {})[layer.site.name] = layer
        with_bias = [
            part for part, layers in groups.items() if any(layer.bias is not None for layer in layers.values())
        ]
        tensors: dict[str, Tensor] = {}
        for component, layers in groups.items():
            for name, caller in list(self.reader.required_neighbours(component, layers, component in with_bias)):
                layers.setdefault(name, zero_factors(cast(LayerSite, component.sites[name]), len(layers[caller].down)))
            for name, layer in layers.items():
                tensors |= self.reader.tensors(component, name, *_tensors(layer, component in with_bias))
        ranks = {part: {name: len(layer.down) for name, layer in layers.items()} for part, layers in groups.items()}
        ours = {"format": "pt", "loragraft.format": self.kind, "loragraft.version": str(VERSION)}
        ours |= {f"loragraft.{name}": value for name, value in metadata.items()}
        try:
            write_atomically(self.path, tensors, ours | self.reader.metadata(ranks, with_bias), self.overwrite)
        except FileExistsError:
            raise _exists(self.path) from None
        return self._report(calibration)

    def _report(self, calibration: Calibration | None) -> Report:
        label, seconds = str(self.path), time.perf_counter() - self._started
        order = {name: index for index, name in enumerate(self.model.names)}
        layers = sorted(self.layers, key=lambda layer: order[layer.site.component, layer.site.name])
        rows = [(_row(layer, label, self.kind), 0) for layer in layers]
        sources = [
            FileOutcome(label, seconds, self.skipped, tuple(dict.fromkeys(layer.site.component for layer in layers)))
        ]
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


def stored_factors(site: LayerSite, factors: LowRank) -> LayerFactors:
    """In the layer's dtype. Each rank's size is shared between its factors, so that float16 holds both."""
    up, down = factors.up.float(), factors.down.float() * factors.scale
    ratio = torch.linalg.vector_norm(down, dim=1) / torch.linalg.vector_norm(up, dim=0)
    share = torch.exp2((ratio.log2() / 2).round()).nan_to_num(1.0, 1.0)  # a power of 2 rounds nothing
    share = torch.where(share == 0, 1, share)
    dtype = stored_dtype(site)
    layer = LayerFactors(site, (up * share).to("cpu", dtype), (down / share[:, None]).to("cpu", dtype))
    if not (layer.up.isfinite().all() and layer.down.isfinite().all()):
        raise AdapterError(f"the change of {full_name(site)} is too large for {dtype}")
    return layer


def solved_factors(site: LayerSite, solution: Solution, weighting: str | None) -> LayerFactors:
    """`weighting` names the statistics that the solver was given, if any."""
    factors = stored_factors(site, solution.factors)
    return replace(factors, exact=solution.exact, retained=solution.retained, weighting=weighting)


def zero_factors(site: LayerSite, rank: int = 1) -> LayerFactors:
    (rows, cols), dtype = site.size, stored_dtype(site)
    return LayerFactors(site, torch.zeros(rows, rank, dtype=dtype), torch.zeros(rank, cols, dtype=dtype))


def stored_dtype(site: LayerSite) -> torch.dtype:
    dtype = site.holders[0][0].dtype
    return torch.float32 if dtype == torch.float64 else dtype


def full_name(site: LayerSite) -> str:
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
    return replace(found[0], root=torch.cat([each.root for each in found]), basis=torch.block_diag(*bases))


def _tensors(layer: LayerFactors, with_bias: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Down, up and bias, in PEFT's shapes. PEFT gives a bias to all of a component's layers, or to none."""
    rank, kernel = len(layer.down), layer.site.shape[2:]
    down = layer.down.reshape(rank, -1, *kernel).contiguous()
    up = layer.up.reshape(-1, rank, *(1 for _ in kernel)).contiguous()
    if not with_bias:
        return down, up, None
    return down, up, up.new_zeros(len(up)) if layer.bias is None else layer.bias.to(up).contiguous()


def _row(layer: LayerFactors, label: str, kind: str) -> LayerReport:
    size = sum(tensor.nbytes for tensor in _tensors(layer, layer.bias is not None) if tensor is not None)
    site, rank = layer.site, len(layer.down)
    return LayerReport(label, site.component, site.name, kind, layer.exact, rank, size, layer.retained, layer.weighting)
