"""A LoRA from a fine-tune and its base. Neither is loaded: they are read side by side, a few layers at a time."""

from __future__ import annotations

import json
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from loragraft.adapters.families import Misfit
from loragraft.adapters.layer_index import LayerIndex
from loragraft.adapters.target_rows import TargetRows
from loragraft.adapters.trigger_words import trigger_words
from loragraft.convert.changes import Order
from loragraft.convert.checkpoint import Checkpoint, StoredLayer, read_layers
from loragraft.convert.conversion import CalibratedModel, Converter, Output, default_device
from loragraft.convert.file_model import usual_dtype
from loragraft.convert.lora_file import LoraWriter, checked_output, full_name
from loragraft.convert.readers import reader_for
from loragraft.deltas import Delta, Dense, Site
from loragraft.errors import AdapterError
from loragraft.host import denoisers_among
from loragraft.report import Progress, Report

MAX_CHANGE = 0.7
"""Of the weights' norm. Unrelated weights of the same size differ by 1.4 of it, and fine-tunes by far less."""
_EXACT_DTYPES = ("float64", "float32", "float16", "bfloat16")


def extract(
    base: str | os.PathLike[str],
    tuned: str | os.PathLike[str],
    output: Output,
    loaded: CalibratedModel | None = None,
    progress: Progress | None = None,
    device: torch.device | None = None,
) -> Report:
    """Write what takes `base` to `tuned`. `loaded` is the base or a quantization of it, and lends its calibration.

    The default reader is ComfyUI, as the one whose spelling holds norms and biases.
    """
    output.require_size()
    checked_output(output.path, output.overwrite)
    device = device or default_device()
    source = CheckpointDifference(Checkpoint(base), Checkpoint(tuned), device)
    components = source.base.components
    reader = reader_for(output.reader or "comfyui", components)
    file = LoraWriter(output.path, "extract", components, reader, output.overwrite)
    entries = [layer.entry for layer in source.targets]
    converter = Converter(file, replace(output, dtype=output.dtype or usual_dtype(entries)), loaded, progress, device)
    converter.add([source])
    file.skipped += source.skipped
    file.warnings += source.warnings()
    fields = {"sources": json.dumps({"base": source.base.path.name, "tuned": source.name})}
    words = trigger_words(source.tuned.metadata)
    inherited = {"modelspec.trigger_phrase": ", ".join(words)} if words else {}
    return converter.finish(fields, inherited, sum(entry.size for entry in entries))


class CheckpointDifference:
    """tuned − base, on the base's layers: a `ChangeSource`. The two may be in different namings.

    targets: each layer of the fine-tune, with the base's rows that it holds. skipped: what only one of them has.
    """

    max_rank: int | None = None

    def __init__(self, base: Checkpoint, tuned: Checkpoint, device: torch.device) -> None:
        self.base, self.tuned, self.name, self._device = base, tuned, tuned.path.name, device
        self.targets: dict[StoredLayer, TargetRows] = {}
        self.skipped = [(prefix, "a text encoder in OpenCLIP's or unknown names") for prefix in tuned.unknown]
        self._base_energy = self._change_energy = 0.0
        for name in tuned.components:
            self._match(name)
        rows: Counter[Site] = Counter()
        for target in self.targets.values():
            rows.update({span.site: span.height for span in target.spans})
        self._layers = [cast(StoredLayer, site) for site, count in rows.items() if count == site.shape[0]]
        self.skipped += [
            (full_name(site), "only partly in the fine-tune") for site in rows if rows[site] != site.shape[0]
        ]

    def site_groups(self) -> Iterator[Collection[Site]]:
        return ([span.site for span in target.spans] for target in self.targets.values())

    def deltas(self, order: Order) -> Iterator[tuple[Site, Delta]]:
        ours = sorted(self._layers, key=order)
        theirs = sorted(self.targets, key=lambda layer: order(self.targets[layer].site))
        tuned = zip(theirs, read_layers(theirs), strict=True)
        pieces: dict[Site, dict[int, Delta]] = {}
        for layer, (weight, bias) in zip(ours, read_layers(ours), strict=True):
            while sum(piece.terms[0].shape[0] for piece in pieces.get(layer, {}).values()) < layer.shape[0]:
                other, (values, other_bias) = next(tuned)
                for span, piece in self.targets[other].cut(Delta((Dense(values),), other_bias), values.float):
                    pieces.setdefault(span.site, {})[span.start] = piece
            parts = [piece for _, piece in sorted(pieces.pop(layer).items())]
            yield layer, self._difference(layer, weight, bias, parts)

    def warnings(self) -> Iterator[str]:
        """Once all is read."""
        for checkpoint, layers in ((self.base, self._layers), (self.tuned, list(self.targets))):
            rounded = next((layer.entry.dtype for layer in layers if layer.entry.dtype not in _EXACT_DTYPES), None)
            if rounded is not None:
                yield f"{checkpoint.path.name!r} is stored as {rounded}, whose rounding may outweigh the fine-tuning"
        if self._change_energy > MAX_CHANGE**2 * self._base_energy:
            yield f"{self.name!r} differs from {self.base.path.name!r} too much to be its fine-tune; check the base"

    def _match(self, name: str) -> None:
        base, tuned = self.base.components, self.tuned.components
        is_main = name == denoisers_among(tuned)[0]
        counterpart = base.get(name) or (base[denoisers_among(base)[0]] if is_main else None)
        if counterpart is None:
            self.skipped.append((name, "a component that the base lacks"))
            return
        index, misfits = LayerIndex(counterpart), []
        for layer in cast(Collection[StoredLayer], tuned[name].sites.values()):
            try:
                target = index.find(layer.name)
            except Misfit:
                target = None
            if target is not None and (target.shape[0], target.site.size[1]) == layer.size:
                self.targets[layer] = target
            else:
                reason = "not in the base" if target is None else f"{list(layer.shape)}, not {list(target.shape)}"
                misfits.append((full_name(layer), reason))
        self.skipped += misfits
        matrices = [layer for layer in tuned[name].sites.values() if len(layer.shape) > 1]
        if is_main and 2 * sum(layer in self.targets for layer in matrices) <= len(matrices):
            example = "; {} is {}".format(*misfits[0]) if misfits else ""
            raise AdapterError(f"{self.tuned.path}: it is no fine-tune of {self.base.path.name!r}{example}")

    def _difference(self, layer: Site, weight: Tensor, bias: Tensor | None, parts: list[Delta]) -> Delta:
        weight = weight.to(self._device)
        rows = [cast(Dense, part.terms[0]).values.to(self._device) for part in parts]
        change = _subtract(rows[0] if len(rows) == 1 else torch.cat(rows), weight)
        biases = [part.bias for part in parts if part.bias is not None]
        bias_change = None
        if len(biases) == len(parts):
            bias_change = _subtract(torch.cat(biases), torch.zeros(layer.shape[0]) if bias is None else bias)
        sizes = [0.0 if each is None else _energy(each) for each in (weight, change, bias_change)]
        if not math.isfinite(sum(sizes)):
            raise AdapterError(f"{self.tuned.path}: {full_name(layer)} holds NaN or infinity, here or in the base")
        if layer.op != "parameter":
            self._base_energy += sizes[0]
            self._change_energy += sizes[1]
        return Delta(() if change is None else (Dense(change),), bias_change)


def _subtract(tuned: Tensor, base: Tensor) -> Tensor | None:
    """In float32. None if one is the other, or the other saved in another dtype."""
    if torch.equal(tuned.to(base.dtype), base) or (base.dtype != tuned.dtype and torch.equal(base.to(tuned), tuned)):
        return None
    return tuned.to(torch.float32, copy=True).sub_(base)


def _energy(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32)) ** 2
