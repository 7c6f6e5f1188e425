"""The float model that a restore aims at: a live model or a checkpoint, read one layer at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from loragraft.adapters.families import Misfit
from loragraft.adapters.layer_index import LayerIndex
from loragraft.adapters.target_rows import TargetRows
from loragraft.calibration.fingerprint import component_fingerprint
from loragraft.convert.checkpoint import checkpoint_files
from loragraft.convert.lora_keys import prefix_of
from loragraft.deltas import Component, Delta, Dense, Site
from loragraft.errors import AdapterError
from loragraft.files.header import Header, TensorInfo, read_header
from loragraft.files.tensors import TensorReader
from loragraft.host import components_of
from loragraft.layers.discovery import LayerSite, Model

FLOATS = ("float64", "float32", "float16", "bfloat16")


class WrongReference(AdapterError):
    """The reference is not what the model was quantized from."""


@dataclass(frozen=True, eq=False)
class ReferenceWeight:
    """A weight that a `Reference` can read on demand, under the module path that it has there."""

    path: str
    shape: tuple[int, ...]
    is_float: bool
    weight: Callable[[], Tensor]
    bias: Callable[[], Tensor | None]


class Reference:
    """The float original's weights for a `Restoration`, matched to the model by any naming that an adapter could use.

    label: what errors call it. identity: changes when it does.
    """

    def __init__(self, given: Any, model: Model, components: Sequence[str]) -> None:
        self._found: dict[Site, list[tuple[ReferenceWeight, TargetRows]]] = {}
        self.identity: list[object] = []
        if isinstance(given, str | os.PathLike):
            self.label = os.fspath(given)
            listings = self._checkpoint_weights(Path(given).expanduser(), model, components)
        else:
            self.label = f"the reference {type(given).__name__}"
            # Not `discover`, which needs an object that can be referred to weakly: a reference may be any namespace.
            listings = self._model_weights(Model(components_of(given)), model, components)
        self.components = [name for name, stored in listings if self._match(stored, model.components[name])]

    def refusal(self, cause: str) -> WrongReference:
        return WrongReference(f"{self.label}: not this model's float original: {cause}")

    def __contains__(self, site: Site) -> bool:
        rows = sum(span.height for _, target in self._found.get(site, ()) for span in target.spans if span.site is site)
        return rows == site.shape[0]

    def check_form(self, site: Site) -> None:
        for stored, target in self._found[site]:
            if not stored.is_float:
                raise self.refusal(f"its {stored.path} is quantized too")
            if _size(stored.shape) != _size(target.shape):
                raise self.refusal(f"its {stored.path} has the shape {list(stored.shape)}, not {list(target.shape)}")

    def weight(self, site: Site, device: torch.device) -> Tensor:
        """A new float32 matrix."""
        whole = torch.empty(site.size, dtype=torch.float32, device=device)
        for stored, target in self._found[site]:
            _copy_rows(whole, site, target, stored.weight())
        return whole

    def bias(self, site: Site) -> Tensor | None:
        whole = torch.empty((site.shape[0], 1), dtype=torch.float32, device="cpu")
        for stored, target in self._found[site]:
            bias = stored.bias()
            if bias is None or bias.numel() != target.shape[0]:
                return None
            _copy_rows(whole, site, target, bias)
        return whole[:, 0]

    def _match(self, listing: Sequence[ReferenceWeight], component: Component) -> bool:
        """Under whichever prefix fits most, as a checkpoint may hold several components or a wrapper's level."""
        names = LayerIndex(component)
        prefixes = {"", *(".".join([*each.path.split(".")[:depth], ""]) for each in listing for depth in (1, 2))}
        options = (
            list(_find_targets(listing, names, prefix)) for prefix in sorted(prefixes, key=lambda p: (len(p), p))
        )
        best = max(options, key=len)
        matched = {stored for stored, _ in best}
        best += _find_targets([each for each in listing if each not in matched], names, "")
        for stored, target in best:
            for site in dict.fromkeys(span.site for span in target.spans):
                if site not in self:
                    self._found.setdefault(site, []).append((stored, target))
        return any(is_quantized(span.site) for _, target in best for span in target.spans)

    def _model_weights(
        self, other: Model, model: Model, components: Sequence[str]
    ) -> Iterator[tuple[str, list[ReferenceWeight]]]:
        for name in components:
            theirs = _counterpart(name, model, other)
            if theirs is not None:
                layers = [layer for layer in other.layers if layer.component == theirs]
                fingerprint = component_fingerprint(layers)
                if fingerprint is None:
                    raise AdapterError(f"{self.label}: it is on the meta device; give its checkpoint's path instead")
                self.identity.append(fingerprint)
                sites = other.components[theirs].sites.values()
                yield name, [ReferenceWeight(s.name, s.shape, not is_quantized(s), s.weight, s.bias) for s in sites]

    def _checkpoint_weights(
        self, path: Path, model: Model, components: Sequence[str]
    ) -> Iterator[tuple[str, list[ReferenceWeight]]]:
        listed = False
        for name in components:
            files = checkpoint_files(path, prefix_of(model.components[name])) if path.is_dir() else [path]
            headers = [read_header(file) for file in files]
            self.identity += [(str(header.path.resolve()), header.version) for header in headers]
            listed = listed or bool(headers)
            yield name, _weights_in(headers)
        if not listed:
            raise AdapterError(f"{self.label}: the folder has no .safetensors file for this model")


def is_quantized(site: Site) -> bool:
    return any(layer.quantized for layer, _ in cast(LayerSite, site).holders)


def _counterpart(name: str, model: Model, other: Model) -> str | None:
    """A bare module stands for the other side's denoiser."""
    if name in other.components:
        return name
    is_bare = "" in (name, *other.components)
    return other.denoisers[0] if is_bare and name == model.denoisers[0] else None


def _weights_in(headers: Sequence[Header]) -> list[ReferenceWeight]:
    entries: dict[str, tuple[TensorReader, TensorInfo]] = {}
    for header in headers:
        reader = TensorReader(header)
        for entry in header.entries:
            entries.setdefault(entry.key, (reader, entry))
    listing = []
    for key in sorted(entries, key=lambda key: not key.endswith("weight")):  # a quantizer's `scale` must not win
        entry = entries[key][1]
        if entry.shape and entry.size and not key.endswith(".bias"):
            path = key.removesuffix(".qweight").removesuffix(".weight")
            weight, bias = (partial(_read, entries, each) for each in (key, f"{path}.bias"))
            listing.append(
                ReferenceWeight(path, entry.shape, entry.dtype in FLOATS, cast(Callable[[], Tensor], weight), bias)
            )
    return listing


def _read(entries: Mapping[str, tuple[TensorReader, TensorInfo]], key: str) -> Tensor | None:
    if key not in entries:
        return None
    reader, entry = entries[key]
    return reader.read([entry])[key]


def _find_targets(
    listing: Sequence[ReferenceWeight], names: LayerIndex, prefix: str
) -> Iterator[tuple[ReferenceWeight, TargetRows]]:
    for stored in listing:
        try:
            target = names.find(stored.path[len(prefix) :]) if stored.path.startswith(prefix) else None
        except Misfit:  # if a quantized layer is left without a weight, that is refused by its name
            continue
        if target is not None:
            yield stored, target


def _copy_rows(whole: Tensor, site: Site, target: TargetRows, values: Tensor) -> None:
    """Copy the site's rows out of a tensor that may hold several layers, in another order."""
    matrix = values.reshape(target.shape[0], -1)
    for span, delta in target.cut(Delta((Dense(matrix),)), lambda: matrix):
        if span.site is site:
            whole[span.start : span.stop] = delta.terms[0].matrix(matrix.dtype)


def _size(shape: Sequence[int]) -> tuple[int, int]:
    return shape[0], torch.Size(shape[1:]).numel()
