"""The plain LoRA file that export and restore write: whole or not at all, and never over another unasked."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from loragraft.adapters.names import Names
from loragraft.calibration import Calibration, weighting_for
from loragraft.convert.lora_keys import companions, keys_of, peft_metadata
from loragraft.deltas import Component, LowRank, Weighting
from loragraft.errors import AdapterError
from loragraft.layers.discovery import LayerSite, Model
from loragraft.report import FileOutcome, LayerReport, Report

VERSION = 1
OPS = ("linear", "conv")
"""What every loader can put a LoRA on."""


class OutputExists(AdapterError, FileExistsError):
    """The file to write is there already."""


@dataclass(frozen=True, eq=False)
class Pair:
    """One layer of the file: factors with scale 1, on the CPU, in the dtype that they are stored in."""

    site: LayerSite
    up: Tensor
    down: Tensor
    bias: Tensor | None = None
    exact: bool = True
    retained: float = 1.0
    weighting: str | None = None


class LoraFile:
    """Gathers pairs, and writes them in one go. `kind` is "export" or "restore"."""

    def __init__(self, path: str | os.PathLike[str], kind: str, model: Model, overwrite: bool) -> None:
        self.path = checked_output(path, overwrite)
        self.kind, self.model, self.overwrite = kind, model, overwrite
        self.pairs: list[Pair] = []
        self.skipped: list[tuple[str, str]] = []
        self.warnings: list[str] = []
        self._started = time.perf_counter()
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def finish(self, metadata: Mapping[str, str], calibration: Calibration | None) -> Report:
        groups: dict[Component, dict[str, Pair]] = {}
        for pair in self.pairs:
            groups.setdefault(self.model.components[pair.site.component], {})[pair.site.name] = pair
        with_bias = [part for part, pairs in groups.items() if any(pair.bias is not None for pair in pairs.values())]
        tensors: dict[str, Tensor] = {}
        for component, pairs in groups.items():
            for name, caller in list(companions(component, pairs, component in with_bias)):
                pairs.setdefault(name, blank(cast(LayerSite, component.sites[name]), len(pairs[caller].down)))
            for name, pair in pairs.items():
                tensors.update(zip(keys_of(component, name), _tensors(pair, component in with_bias), strict=False))
        ranks = {part: {name: len(pair.down) for name, pair in pairs.items()} for part, pairs in groups.items()}
        ours = {"format": "pt", "loragraft.format": self.kind, "loragraft.version": str(VERSION)}
        ours |= {f"loragraft.{name}": value for name, value in metadata.items()}
        try:
            write_whole(self.path, tensors, ours | peft_metadata(ranks, with_bias), self.overwrite)
        except FileExistsError:
            raise _exists(self.path) from None
        return self._report(calibration)

    def _report(self, calibration: Calibration | None) -> Report:
        label, seconds = str(self.path), time.perf_counter() - self._started
        order = {name: index for index, name in enumerate(self.model.names)}
        pairs = sorted(self.pairs, key=lambda pair: order[pair.site.component, pair.site.name])
        rows = [(_row(pair, label, self.kind), 0) for pair in pairs]
        sources = [
            FileOutcome(label, seconds, self.skipped, tuple(dict.fromkeys(pair.site.component for pair in pairs)))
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


def pair_of(site: LayerSite, factors: LowRank) -> Pair:
    """In the layer's dtype. Each rank's size is shared between its factors, so that float16 holds both."""
    up, down = factors.up.float(), factors.down.float() * factors.scale
    ratio = torch.linalg.vector_norm(down, dim=1) / torch.linalg.vector_norm(up, dim=0)
    share = torch.exp2((ratio.log2() / 2).round()).nan_to_num(1.0, 1.0)  # a power of 2 rounds nothing
    share = torch.where(share == 0, 1, share)
    dtype = stored_dtype(site)
    pair = Pair(site, (up * share).to("cpu", dtype), (down / share[:, None]).to("cpu", dtype))
    if not (pair.up.isfinite().all() and pair.down.isfinite().all()):
        raise AdapterError(f"the change of {key_of(site)} is too large for {dtype}")
    return pair


def blank(site: LayerSite, rank: int = 1) -> Pair:
    (rows, cols), dtype = site.size, stored_dtype(site)
    return Pair(site, torch.zeros(rows, rank, dtype=dtype), torch.zeros(rank, cols, dtype=dtype))


def stored_dtype(site: LayerSite) -> torch.dtype:
    dtype = site.holders[0][0].dtype
    return torch.float32 if dtype == torch.float64 else dtype


def key_of(site: LayerSite) -> str:
    return f"{site.component}.{site.name}".strip(".")


def fused_copies(model: Model) -> set[object]:
    """The sites that `fuse_qkv_projections` added. A file names their parts, and reaches both."""
    return {span.site for component in model.components.values() for span in Names(component).copies.values()}


def weighting_of(site: LayerSite, calibration: Calibration | None, kind: str) -> Weighting | None:
    """A weight that is cut by columns over several layers gets their weightings side by side."""
    layers = [layer for layer, part in site.holders if part.cols is not None] or [site.holders[0][0]]
    found = [each for layer in layers if (each := weighting_for(layer, calibration, kind)) is not None]
    if len(found) < len(layers):
        return None
    if len(found) == 1:
        return found[0]
    bases = [each.root.new_zeros(len(each.root), 0) if each.basis is None else each.basis for each in found]
    return replace(found[0], root=torch.cat([each.root for each in found]), basis=torch.block_diag(*bases))


def write_whole(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], overwrite: bool) -> None:
    """Whatever happens, `path` is afterwards as it was, or the whole new file. Raises OSError."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
        mode = temporary.stat().st_mode
        save_file(tensors, temporary, metadata)
        temporary.chmod(mode)  # safetensors makes it private, whatever the umask
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if not overwrite and os.path.lexists(path):  # it may have appeared during a long run
            raise FileExistsError(path)
        temporary.replace(path)
    except SafetensorError as error:
        raise OSError(f"{path} can't be written: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def _tensors(pair: Pair, with_bias: bool) -> Sequence[Tensor]:
    """In PEFT's shapes. PEFT gives a bias to all of a component's layers, or to none."""
    rank, kernel = len(pair.down), pair.site.shape[2:]
    tensors = [pair.down.reshape(rank, -1, *kernel), pair.up.reshape(-1, rank, *(1 for _ in kernel))]
    if with_bias:
        tensors.append(pair.up.new_zeros(len(pair.up)) if pair.bias is None else pair.bias.to(pair.up))
    return [tensor.contiguous() for tensor in tensors]


def _row(pair: Pair, label: str, kind: str) -> LayerReport:
    size = sum(tensor.nbytes for tensor in _tensors(pair, pair.bias is not None))
    site, rank = pair.site, len(pair.down)
    return LayerReport(label, site.component, site.name, kind, pair.exact, rank, size, pair.retained, pair.weighting)
