"""The fold route of a Python W4A4 layer: its own parameters take the adapters, and no code of ours runs in a step."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from loragraft.deltas import Term
from loragraft.errors import AdapterError
from loragraft.layers.nunchaku import packing, storage
from loragraft.layers.nunchaku.folding import MAX_RANK, Folding, fold_cost
from loragraft.routes.base import Mount, Route
from loragraft.routes.stack import Stack

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.linear import W4A4Layer

FACTORS = ("proj_down", "proj_up")
GELU_SHIFT = 0.171875
"""What the fused MLP adds to an unsigned layer's input. The layer's stored bias cancels it."""
_ORIGINAL = "_loragraft_original"


@dataclass
class Original:
    """What a folded layer was. Its own ranks stay in front of the adapters', so only what gains change is copied."""

    rank: int
    prefix: str
    copies: dict[str, Tensor | None] = field(default_factory=dict)
    owner: int = 0

    def recover(self, name: str, current: Tensor | None) -> Tensor | None:
        if name in self.copies:
            return self.copies[name]
        return packing.first_ranks(current, self.rank) if name in FACTORS and current is not None else current


def original_of(module: nn.Module) -> Original | None:
    return vars(module).get(_ORIGINAL)


class Fold(Route):
    name = "fold"

    def max_rank(self, layer: Any) -> int:
        return MAX_RANK - layer.base_rank

    def cost(self, layer: Any, terms: Sequence[Term]) -> float | None:
        return fold_cost(layer.size, terms, self.max_rank(layer), gains=True)

    def build(self, layer: Any, stack: Stack) -> Mount:
        return FoldMount(layer, Folding(stack))


class FoldMount(Mount):
    """It computes as it installs, one layer at a time. Folding ahead would hold every factor on the GPU twice."""

    bakes_strength = True

    def __init__(self, layer: W4A4Layer, folding: Folding) -> None:
        self.layer, self.folding = layer, folding

    def install(self) -> None:
        if self.layer.spot.lineage[0]() is None:
            return
        module = self.layer.module
        _unfold(self.layer)
        vars(module)[_ORIGINAL] = Original(self.layer.base_rank, self.layer.prefix, owner=id(self))
        module._register_state_dict_hook(_save_original)
        self._write(with_up=True)

    def restrength(self) -> None:
        if self._is_on():
            self._write(with_up=False)

    def remove(self) -> None:
        if self._is_on():
            _unfold(self.layer)

    def _is_on(self) -> bool:
        module = self.layer.spot.lineage[0]()
        original = None if module is None else original_of(module)
        return original is not None and original.owner == id(self)

    def _write(self, with_up: bool) -> None:
        layer, folding, device, dtype = self.layer, self.folding, self.layer.device, self.layer.dtype
        with torch.inference_mode(False), torch.no_grad():
            tensors = self._gained(device)
            self._keep_copies(tensors)
            if folding.channels:
                added = {"proj_down": packing.pack_down(folding.down(device, dtype))}
                if with_up or "proj_up" in tensors:
                    added["proj_up"] = packing.pack_up(folding.up(device, dtype))
                for name, ranks in added.items():
                    own = tensors[name] if name in tensors else layer.base(name, device)
                    tensors[name] = packing.join([own.to(dtype), ranks])
            for name, values in tensors.items():
                _store(layer, name, values)

    def _keep_copies(self, names: dict[str, Tensor]) -> None:
        original = original_of(self.layer.module)
        assert original is not None
        for name in names.keys() - original.copies.keys():
            values = self.layer.optional(name)
            original.copies[name] = None if values is None else values.to("cpu", copy=True)

    def _gained(self, device: torch.device) -> dict[str, Tensor]:
        """The layer's own tensors that gains and a change of bias replace, packed."""
        layer, tensors = self.layer, {}
        if (rows := self.folding.gain("left", device)) is not None:
            tensors |= _with_row_gains(layer, rows)
        if (columns := self.folding.gain("right", device)) is not None:
            tensors |= _with_column_gains(layer, columns)
        change = self.folding.bias(device)
        if tensors and layer.unsigned:
            lost = layer.quantized_part(device).sub_(layer.quantized_part(device, tensors))
            change = GELU_SHIFT * lost.sum(1) + (0 if change is None else change)
        if change is not None:
            bias = layer.optional("bias")
            tensors["bias"] = packing.pack_vector(change) + (0 if bias is None else bias.to(device))
        return tensors


def _with_row_gains(layer: W4A4Layer, gains: Tensor) -> dict[str, Tensor]:
    device, dtype, packed = gains.device, layer.dtype, packing.pack_vector(gains)
    up = packing.pack_up((packing.unpack_up(layer.base("proj_up", device)) * gains[:, None]).to(dtype))
    if (wcscales := layer.optional("wcscales")) is not None:
        return {"proj_up": up, "wcscales": (wcscales.to(device) * packed).to(dtype)}
    # INT4 kernels would take a `wcscales` too, but Z-Image's fused module does not pass one on.
    scales = layer.base("wscales", device)
    gained = scales.view(-1, len(scales), 128) * packed.view(-1, 1, 128)
    return {"proj_up": up, "wscales": gained.view(scales.shape).to(dtype)}


def _with_column_gains(layer: W4A4Layer, gains: Tensor) -> dict[str, Tensor]:
    if layer.unsigned and bool((gains < 0).any()):
        raise AdapterError(f"{layer.key} has unsigned inputs, and at this strength some would have to be negated")
    device, dtype, largest = gains.device, layer.dtype, torch.finfo(layer.dtype).max
    down = packing.pack_down((packing.unpack_down(layer.base("proj_down", device)) * gains).to(dtype))
    smooth = (layer.base("smooth_factor", device) / packing.pack_vector(gains)).clamp(-largest, largest)
    return {"proj_down": down, "smooth_factor": smooth.to(dtype)}


def _store(layer: W4A4Layer, name: str, values: Tensor | None) -> None:
    lineage, key = layer.lineage, layer.prefix + name
    if values is None:
        storage.drop(lineage, key)
        return
    if lineage[0]._parameters.get(key) is None:
        storage.add(lineage, key, sibling=f"{layer.prefix}smooth_factor")
    storage.write(lineage, key, values)
    if name == "proj_down" and hasattr(lineage[0], "rank"):  # diffusers sizes a kernel's buffer by it
        lineage[0].rank = values.shape[1]


def _unfold(layer: W4A4Layer) -> None:
    """Put the layer back, from any state that an interrupt may have left."""
    module = layer.module
    if (original := original_of(module)) is None:
        return
    widened = [name for name in FACTORS if getattr(module, layer.prefix + name).shape[1] != original.rank]
    with torch.inference_mode(False):
        for name in {*widened, *original.copies}:
            _store(layer, name, layer.optional(name))
    forget_fold(module)


def forget_fold(module: Any) -> None:
    """Undo all of a fold but its tensors."""
    if (original := original_of(module)) is None:
        return
    if hasattr(module, "rank"):
        module.rank = original.rank
    for key in [key for key, hook in module._state_dict_hooks.items() if hook is _save_original]:
        del module._state_dict_hooks[key]
    del vars(module)[_ORIGINAL]


def _save_original(module: nn.Module, state: dict[str, Tensor], path: str, metadata: object) -> None:
    """`state_dict`, and so every way to save a model, gives the layer without its adapters."""
    original = original_of(module)
    if original is None or _is_offloading():
        return
    for name in {*FACTORS, *original.copies}:
        key = path + original.prefix + name
        if key in state:
            if (values := original.recover(name, state[key].detach())) is None:
                del state[key]
            else:
                state[key] = values.to(state[key].device, state[key].dtype)


def _is_offloading() -> bool:
    """Accelerate takes the weights that it will page in from `state_dict`, and must get them as they are."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "accelerate.big_modeling":
        frame = frame.f_back
    return frame is not None
