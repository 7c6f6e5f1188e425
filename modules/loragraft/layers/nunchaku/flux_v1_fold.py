"""The fold route of FLUX v1: factors reach its C++ blocks through `update_lora_params`, many layers at a time."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from loragraft.deltas import Term
from loragraft.layers.nunchaku.stack_factors import StackFactors
from loragraft.routes.base import Mount, Route
from loragraft.routes.stack import Stack

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.flux_v1 import FluxV1Layer

LAYERS_PER_LOAD = 64
"""Fewer would be slow, as each load synchronises the GPU and logs two lines. More would hold more GPU memory."""
ALREADY_PACKED = "transformer_blocks.mlp_fc"
"""A dummy key. Without one like it, `update_lora_params` takes the dict for a diffusers LoRA and converts it.

The C++ side ignores keys that it doesn't know.
"""


class FluxV1FoldRoute(Route):
    """The only route that FLUX v1's layers offer the planner."""

    name = "fold"

    def max_rank(self, layer: Any) -> int:
        return layer.free_ranks

    def cost(self, layer: Any, terms: Sequence[Term]) -> float | None:
        return layer.cost(terms)

    def build(self, layer: Any, stack: Stack) -> Mount:
        return FluxV1FoldMount(layer, StackFactors(stack))


class FluxV1FoldMount(Mount):
    """One layer's stack, for hosting to install. It only notes the change; its `FluxV1Loader` makes it on commit."""

    bakes_strength = True
    group: FluxV1Loader

    def __init__(self, layer: FluxV1Layer, factors: StackFactors) -> None:
        self.layer, self.factors = layer, factors
        self.scalable = factors.is_low_rank and layer.follows_lora_strength
        model = layer.lineage[-1]
        if model not in _LOADERS:
            _LOADERS[model] = FluxV1Loader(model)
        self.group = _LOADERS[model]

    def install(self) -> None:
        self.group.stale[self.layer.name] = self.layer, True
        self.group.mounts[self.layer.name] = self

    def remove(self) -> None:
        if self.group.mounts.get(self.layer.name) is self:
            self.group.stale[self.layer.name] = self.layer, True
            del self.group.mounts[self.layer.name]


class FluxV1Loader:
    """The mount group of one FLUX v1 model. Hosting commits it to send the changed layers to the C++ blocks.

    If all adapters have one strength, they are loaded at strength 1 and the kernels scale them, so that a change of
    that strength loads nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model: weakref.ref[Any] = weakref.ref(model)
        self.mounts: dict[str, FluxV1FoldMount] = {}
        # The layers that the next commit loads, each with whether more than a strength has changed.
        self.stale: dict[str, tuple[FluxV1Layer, bool]] = {}
        self._changed: dict[str, set[str]] = {}  # by layer, the tensors that removal has to restore
        self._unit_strength: bool | None = None  # whether the last commit loaded at strength 1

    def commit(self) -> None:
        model = self._model()
        if model is None:
            return
        common = self._common_strength()
        unit_strength = common is not None
        if not (unit_strength and self._unit_strength):
            for name, mount in self.mounts.items():
                self.stale.setdefault(name, (mount.layer, False))
        self._unit_strength = unit_strength
        while self.stale:
            batch = list(islice(self.stale.values(), LAYERS_PER_LOAD))
            self._load(model, batch, unit_strength)
            for layer, _ in batch:
                del self.stale[layer.name]
        model.set_lora_strength(1 if common is None else common)

    def _common_strength(self) -> float | None:
        strengths = {strength for mount in self.mounts.values() for strength in mount.factors.strengths()}
        scalable = len(strengths) == 1 and all(mount.scalable for mount in self.mounts.values())
        return strengths.pop() if scalable else None

    def _load(self, model: Any, batch: list[tuple[FluxV1Layer, bool]], unit_strength: bool) -> None:
        first_layer = batch[0][0]
        dtype, device = first_layer.dtype, first_layer.device
        tensors = {}
        for layer, full_reload in batch:
            mount = self.mounts.get(layer.name)
            changed = self._changed.setdefault(layer.name, set())
            folded = {} if mount is None else layer.folded(mount.factors, full_reload, unit_strength)
            restored = {name: layer.checkpoint_tensor(name) for name in changed - folded.keys()} if full_reload else {}
            changed.update(folded)
            for name, values in (restored | folded).items():
                tensors[f"{layer.name}.{name}"] = values.detach().to(dtype).contiguous()
        if device.type == "cuda":  # the C++ side may copy on another stream than the one that made the tensors
            torch.cuda.synchronize(device)
        factors = {key: values for key, values in tensors.items() if values.ndim == 2}
        model.update_lora_params(factors | {ALREADY_PACKED: torch.empty(0, 0)})
        # Vectors go straight to the C++ object: `update_lora_params` would take them for differences to add.
        vectors = {key: values for key, values in tensors.items() if values.ndim == 1}
        if vectors:
            model.transformer_blocks[0].m.loadDict(vectors, True)


_LOADERS: weakref.WeakKeyDictionary[nn.Module, FluxV1Loader] = weakref.WeakKeyDictionary()
