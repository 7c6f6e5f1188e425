"""Qwen-Image's own offload, which runs two copies of the first block and fills them with each block's parameters.

A copy has none of a block's branches or capture, and no room for its folds. So while anything of ours is on the
blocks, the copies only hold parameters, in whatever shapes those have, and the real block runs on them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from loragraft.layers.base import Layer, Location
from loragraft.layers.nunchaku.tensors import forget_fold
from loragraft.routes.base import Mount
from loragraft.routes.intercept import Interceptor, intercept, interceptors, release

_ESCORTS = "_loragraft_escorts"


def managed_offload(root: nn.Module, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    """Offload can be switched on at any time, so every layer of a block that it could manage gets an escort."""
    if hasattr(root, "offload_manager") and hasattr(root, "set_offload"):
        for layer in layers:
            if layer.name.startswith("transformer_blocks."):
                layer.offload_mount = partial(_Escort, weakref.ref(root))
    return layers


def managed_device(root: nn.Module) -> torch.device | None:
    return getattr(vars(root).get("offload_manager"), "device", None)


class _RealBlocks(Interceptor):
    depth = 1

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        manager = module.offload_manager
        if manager is None:
            return call(*args, **kwargs)
        manager.load_block, manager.get_block = partial(_load_block, manager), partial(_get_block, manager)
        try:
            return call(*args, **kwargs)
        finally:
            del manager.load_block, manager.get_block


def _load_block(manager: Any, index: int, *args: Any, **kwargs: Any) -> None:
    if manager.num_blocks_on_gpu <= index < len(manager.blocks):
        _fit(manager.buffer_blocks[index % 2], manager.blocks[index])
    type(manager).load_block(manager, index, *args, **kwargs)


def _get_block(manager: Any, index: int | None = None) -> Callable[..., Any]:
    index = manager.current_block_idx if index is None else index
    holder, block = type(manager).get_block(manager, index), manager.blocks[index]
    if holder is block:
        return block
    tensors = {**dict(holder.named_parameters()), **dict(holder.named_buffers())}
    return lambda *args, **kwargs: functional_call(block, tensors, args, kwargs, tie_weights=False)


def _fit(holder: nn.Module, block: nn.Module) -> None:
    """Give a copy's parameters the shapes of a block's."""
    for room, parameter in zip(holder.parameters(), block.parameters(), strict=True):
        if room.shape != parameter.shape:
            with torch.inference_mode(False):
                room.data = room.new_empty(parameter.shape)


class _Escort(Mount):
    def __init__(self, root: weakref.ref[Any]) -> None:
        self._root = root

    def install(self) -> None:
        if (root := self._root()) is not None:
            if _ESCORTS not in vars(root):
                vars(root)[_ESCORTS] = set()
                intercept(root, _RealBlocks())
            vars(root)[_ESCORTS].add(id(self))

    def remove(self) -> None:
        root = self._root()
        if root is None or (escorts := vars(root).get(_ESCORTS)) is None:
            return
        escorts.discard(id(self))
        if not escorts:
            if root.offload_manager is not None:
                _reset_copies(root.offload_manager)
            for interceptor in interceptors(root):
                if isinstance(interceptor, _RealBlocks):
                    release(root, interceptor)
            del vars(root)[_ESCORTS]


def _reset_copies(manager: Any) -> None:
    """They are about to run again. If they were made while an adapter was on, they have the first block's."""
    for holder in manager.buffer_blocks:
        _fit(holder, manager.blocks[0])
        for module in holder.modules():
            forget_fold(module)
            for interceptor in interceptors(module):
                release(module, interceptor)
