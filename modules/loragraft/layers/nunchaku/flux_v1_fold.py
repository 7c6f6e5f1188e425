"""The fold route of FLUX v1: tensors reach its C++ object through `loadDict`, many layers at a time.

The model's own `update_lora_params` and `set_lora_strength` are of no use here. They take vectors for differences to
add, and fail once IP-Adapter has replaced the blocks.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from loragraft.deltas import Term
from loragraft.layers.nunchaku.flux_v1_pager import FluxV1Pager, load_tensors
from loragraft.layers.nunchaku.packed_tensors import FACTORS
from loragraft.layers.nunchaku.stack_factors import StackFactors
from loragraft.routes.base import Mount, Route
from loragraft.routes.residency import SPARE_BYTES, room_in
from loragraft.routes.stack import Stack
from loragraft.solver.free_memory import free_bytes

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.flux_v1 import FluxV1Layer

BYTES_PER_LOAD = 128_000_000
"""Fewer would be slow, as each load synchronises the GPU and logs two lines. More would hold more GPU memory."""
SMALL_FOLD_BYTES, SMALL_FOLD_SPARE_BYTES = 512 << 20, 1 << 30
"""Running from RAM costs far more here than on other layers, so an ordinary LoRA may leave less free than they do."""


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
        self.scalable = factors.is_low_rank and layer.quantized
        blocks = layer.module
        if blocks not in _LOADERS:
            _LOADERS[blocks] = FluxV1Loader(blocks, layer.lineage[-1])
        self.group = _LOADERS[blocks]

    def install(self) -> None:
        self.group.stale[self.layer.cpp_name] = self.layer
        self.group.mounts[self.layer.cpp_name] = self

    def remove(self) -> None:
        if self.group.mounts.get(self.layer.cpp_name) is self:
            self.group.stale[self.layer.cpp_name] = self.layer
            del self.group.mounts[self.layer.cpp_name]


class FluxV1Loader:
    """The mount group of one FLUX v1 model. Hosting commits it to send the changed layers to the C++ object.

    A layer's two factors, and an MLP's two layers, always go together. The kernels abort the process unless their ranks
    agree, and the model's own `reset_lora` may have changed any of them since the last load.

    If all adapters have one strength, they are loaded at strength 1 and the kernels scale them, so that a change of
    that strength loads nothing. Factors that don't fit the GPU go to a `FluxV1Pager` instead.
    """

    def __init__(self, blocks: nn.Module, root: Any) -> None:
        self._blocks: weakref.ref[Any] = weakref.ref(blocks)
        self._root = weakref.ref(root)
        self._own_ranks = _own_ranks(root._quantized_part_sd)
        self.mounts: dict[str, FluxV1FoldMount] = {}
        self.stale: dict[str, FluxV1Layer] = {}  # the layers that the next commit loads
        # By layer, the checkpoint's tensors that were replaced. Removal must work even if the file has gone.
        self._originals: dict[str, dict[str, Tensor]] = {}
        self._unit_strength: bool | None = None  # whether the last commit loaded at strength 1
        self._pager: FluxV1Pager | None = None
        self._kept_bytes: dict[str, int] = {}  # by layer, what its added ranks take on the GPU

    def commit(self) -> None:
        blocks = self._blocks()
        if blocks is None or self._root() is None:  # a model that is being freed goes before its blocks
            self._stop_paging()
            return
        if self._pager is not None:
            self._pager.load(None)
        if self.stale:
            self._choose_paging(blocks)
        common = self._common_strength()
        unit_strength = common is not None
        if not (unit_strength and self._unit_strength):
            self.stale |= {name: mount.layer for name, mount in self.mounts.items()}
        self._unit_strength = unit_strength
        if self.stale:
            while self.stale:
                self._load_some(blocks, unit_strength)
            # The C++ side has a memory pool of its own, which would keep what narrower factors have freed from torch.
            sys.modules[type(blocks.m).__module__].utils.trim_memory()
        scale = self._own_ranks or 0, 1 if common is None else common
        blocks.m.setLoraScale(*scale)
        if self._pager is not None:
            self._pager.scale = scale

    def _choose_paging(self, blocks: Any) -> None:
        """Keep a new request's factors on the GPU if they fit, and else page them."""
        device, layers = torch.device(blocks.device), {mount.layer for mount in self.mounts.values()}
        layers |= {layer.partner for layer in layers if layer.partner is not None}
        added = sum(map(self._added_bytes, layers)) - sum(self._kept_bytes.values())
        must_page = added > 0 and added > room_for_folds(device)
        if must_page != (self._pager is not None):
            self.stale |= {layer.cpp_name: layer for layer in layers}
        if not must_page:
            self._stop_paging()
            return
        self._pager = self._pager or FluxV1Pager(blocks.m, device, block_counts(self._root()))
        self._pager.install()
        residence = next(iter(self.mounts.values())).factors.stack.residence
        if residence is not None:
            residence.request.evict(device)  # the float layers' stacks leave too, and the user is warned

    def _stop_paging(self) -> None:
        if self._pager is not None:
            self._pager.remove()
        self._pager = None

    def _added_rank(self, layer: FluxV1Layer) -> int:
        mounts = (self.mounts.get(each.cpp_name) for each in (layer, layer.partner or layer))
        return max(0 if mount is None else mount.factors.padded_rank for mount in mounts)

    def _added_bytes(self, layer: FluxV1Layer) -> int:
        return self._added_rank(layer) * sum(layer.size) * layer.dtype.itemsize

    def _common_strength(self) -> float | None:
        strengths = {strength for mount in self.mounts.values() for strength in mount.factors.strengths()}
        scalable = self._own_ranks is not None and all(mount.scalable for mount in self.mounts.values())
        return strengths.pop() if scalable and len(strengths) == 1 else None

    def _load_some(self, blocks: Any, unit_strength: bool) -> None:
        loaded: dict[str, dict[str, Tensor]] = {}
        kept: dict[str, int] = {}
        size = 0
        for layer in self.stale.values():
            if size >= BYTES_PER_LOAD:
                break
            if layer.cpp_name in loaded:
                continue
            for each in (layer,) if layer.partner is None else (layer, layer.partner):
                loaded[each.cpp_name] = self._tensors(each, unit_strength)
                kept[each.cpp_name] = self._added_bytes(each) if self._pager is None else 0
                size += sum(values.nbytes for values in loaded[each.cpp_name].values())
        joined = {key: values for tensors in loaded.values() for key, values in tensors.items()}
        load_tensors(blocks.m, joined, torch.device(blocks.device))
        self._kept_bytes |= kept
        for name in loaded:
            self.stale.pop(name, None)
            if name not in self.mounts:
                del self._originals[name]

    def _tensors(self, layer: FluxV1Layer, unit_strength: bool) -> dict[str, Tensor]:
        """All that gives the layer its mount's stack, or none, whatever it had before. Keys are the C++ side's.

        A pager takes the widened factors, and the checkpoint's stand in their place.
        """
        mount, rank = self.mounts.get(layer.cpp_name), self._added_rank(layer)
        base, dtype = layer.base_tensors(), layer.dtype
        folded = layer.folded(base, None if mount is None else mount.factors, rank, unit_strength)
        originals = self._originals.setdefault(layer.cpp_name, {})
        for name in {*folded, *(FACTORS if layer.quantized else ())} - originals.keys():
            originals[name] = base.get(name)
        own, folded = (
            {base.key(name): values.detach().to(dtype).contiguous() for name, values in tensors.items()}
            for tensors in (originals, folded)
        )
        if self._pager is not None and layer.quantized:
            for key in map(base.key, FACTORS):
                if rank:
                    self._pager.hold(key, folded.pop(key), own[key])
                else:
                    self._pager.drop(key)
        return own | folded


def room_for_folds(device: torch.device) -> int:
    """The bytes that more folds may take. The C++ side has its own pool, and can't use the gaps in torch's."""
    free = free_bytes(device)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = min(free, torch.cuda.mem_get_info(device)[0])
    return max(room_in(free, SPARE_BYTES), min(SMALL_FOLD_BYTES, free - SMALL_FOLD_SPARE_BYTES))


def block_counts(root: Any) -> tuple[int, int]:
    """Of a FLUX v1 model's double and single blocks."""
    stacks = [key.partition(".")[0] for key in root._quantized_part_sd if key.endswith(".qkv_proj.qweight")]
    return stacks.count("transformer_blocks"), stacks.count("single_transformer_blocks")


def _own_ranks(held: Mapping[str, Tensor]) -> int | None:
    """How many ranks `setLoraScale` must skip to leave the checkpoint's alone; None if no number does.

    It scales every W4A4 layer's ranks past that many, and all of every AWQ layer's.
    """
    ranks = {key: tensor.shape[1] for key, tensor in held.items() if key.endswith(".lora_up")}
    w4a4 = {rank for key, rank in ranks.items() if ".linear." not in key}
    return w4a4.pop() if len(w4a4) == 1 and not any(rank for key, rank in ranks.items() if ".linear." in key) else None


_LOADERS: weakref.WeakKeyDictionary[nn.Module, FluxV1Loader] = weakref.WeakKeyDictionary()
