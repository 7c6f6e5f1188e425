"""The fold route of FLUX v1: factors reach its C++ blocks through `update_lora_params`, many layers at a time."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from loragraft.deltas import Term
from loragraft.layers.nunchaku.folding import Folding
from loragraft.routes.base import Mount, Route
from loragraft.routes.stack import Stack

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.compiled import FluxLayer

LAYERS_PER_LOAD = 64
"""Each load synchronises and writes two lines to the log, but all of its tensors are on the GPU at once."""
ALREADY_PACKED = "transformer_blocks.mlp_fc"
"""`update_lora_params` converts a dict with no such key as a diffusers LoRA. The C++ side ignores unknown keys."""


class Load(Route):
    name = "fold"

    def max_rank(self, layer: Any) -> int:
        return layer.free_ranks

    def cost(self, layer: Any, terms: Sequence[Term]) -> float | None:
        return layer.cost(terms)

    def build(self, layer: Any, stack: Stack) -> Mount:
        return _Entry(layer, Folding(stack))


class _Entry(Mount):
    """It only tells its loader what the layer should hold."""

    bakes_strength = True
    group: _Loader

    def __init__(self, layer: FluxLayer, folding: Folding) -> None:
        self.layer, self.folding = layer, folding
        self.scalable = folding.is_low_rank and layer.follows_scale
        model = layer.lineage[-1]
        self.group = _LOADERS.get(model) or _LOADERS.setdefault(model, _Loader(model))

    def install(self) -> None:
        self.group.stale[self.layer.name] = self.layer, True
        self.group.entries[self.layer.name] = self

    def remove(self) -> None:
        if self.group.entries.get(self.layer.name) is self:
            self.group.stale[self.layer.name] = self.layer, True
            del self.group.entries[self.layer.name]


class _Loader:
    """Brings one model's C++ blocks up to date with its entries.

    If all have one strength, they are loaded at strength 1 and the kernels scale them, so that changing it is free.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model: weakref.ref[Any] = weakref.ref(model)
        self.entries: dict[str, _Entry] = {}
        self.stale: dict[str, tuple[FluxLayer, bool]] = {}  # with whether more than a strength has changed
        self._changed: dict[str, set[str]] = {}  # the tensors that may not be the checkpoint's
        self._at_one: bool | None = None  # how all entries that aren't stale were loaded

    def commit(self) -> None:
        if (model := self._model()) is None:
            return
        common = self._common_strength()
        at_one = common is not None
        if not (at_one and self._at_one):
            for name, entry in self.entries.items():
                self.stale.setdefault(name, (entry.layer, False))
        self._at_one = at_one
        while batch := list(islice(self.stale.values(), LAYERS_PER_LOAD)):
            self._load(model, batch, at_one)
            for layer, _ in batch:
                del self.stale[layer.name]
        model.set_lora_strength(1 if common is None else common)

    def _common_strength(self) -> float | None:
        strengths = {strength for entry in self.entries.values() for strength in entry.folding.strengths()}
        scalable = len(strengths) == 1 and all(entry.scalable for entry in self.entries.values())
        return strengths.pop() if scalable else None

    def _load(self, model: Any, batch: list[tuple[FluxLayer, bool]], at_one: bool) -> None:
        tensors, dtype, device = {}, batch[0][0].dtype, batch[0][0].device
        for layer, anew in batch:
            entry, changed = self.entries.get(layer.name), self._changed.setdefault(layer.name, set())
            folded = {} if entry is None else layer.folded(entry.folding, anew, at_one)
            restored = {name: layer.kept(name) for name in changed - folded.keys()} if anew else {}
            changed.update(folded)
            for name, values in (restored | folded).items():
                tensors[f"{layer.name}.{name}"] = values.detach().to(dtype).contiguous()
        if device.type == "cuda":  # it copies on a stream of its own choice
            torch.cuda.synchronize(device)
        factors = {key: values for key, values in tensors.items() if values.ndim == 2}
        model.update_lora_params(factors | {ALREADY_PACKED: torch.empty(0, 0)})
        # `update_lora_params` would take vectors for differences, under other names.
        if vectors := {key: values for key, values in tensors.items() if values.ndim == 1}:
            model.transformer_blocks[0].m.loadDict(vectors, True)


_LOADERS: weakref.WeakKeyDictionary[nn.Module, _Loader] = weakref.WeakKeyDictionary()
