"""Adapters under the offload that `NunchakuQwenImageTransformer2DModel.set_offload` switches on.

Its manager keeps two copies of the first block on the GPU, the buffer blocks. It copies each block's parameters into
one of them and runs that. A buffer block has none of the real block's branches or capture, and its factors are too
narrow for a fold. So while anything of ours is on the blocks, the buffer blocks only hold parameters, resized as
needed, and the real block runs on those.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from loragraft.layers.nunchaku.base_tensors import forget_fold
from loragraft.routes.base import Mount
from loragraft.routes.branch import LinearBranch
from loragraft.routes.intercept import Interceptor, Stage, intercept, interceptors, release
from loragraft.routes.layer import Layer, Location
from loragraft.routes.offload import nunchaku_manager
from loragraft.routes.residency import prefetch


def qwen_offload_layers(root: nn.Module, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    """Give each block's layers a `QwenOffloadMount`, as offload can be switched on after an adapter is."""
    if hasattr(root, "offload_manager") and hasattr(root, "set_offload"):
        for layer in layers:
            if layer.name.startswith("transformer_blocks."):
                layer.offload_mount = partial(QwenOffloadMount, weakref.ref(root))
    return layers


def qwen_offload_device(root: nn.Module) -> torch.device | None:
    """Where the model runs under this offload, or None if it is off."""
    return getattr(nunchaku_manager(root), "device", None)


class _RunRealBlocks(Interceptor):
    """The interceptor that `QwenOffloadMount` puts on the model. It patches the manager for one forward at a time."""

    stage = Stage.PREPARE

    def __init__(self) -> None:
        self.mounts: set[int] = set()  # the ids of those that need it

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
        _match_shapes(manager.buffer_blocks[index % 2], manager.blocks[index])
        _prefetch_branches(manager.blocks[index])
    type(manager).load_block(manager, index, *args, **kwargs)


def _prefetch_branches(block: nn.Module) -> None:
    """The manager loads a block while the one before it runs, with its own stream as the current one."""
    found = [interceptor for module in block.modules() for interceptor in interceptors(module)]
    prefetch([interceptor.loader for interceptor in found if isinstance(interceptor, LinearBranch)])


def _get_block(manager: Any, index: int | None = None) -> Callable[..., Any]:
    """What the model calls for a block: the real one, on the tensors that were copied into its buffer block."""
    index = manager.current_block_idx if index is None else index
    block = manager.blocks[index]
    buffer_block = type(manager).get_block(manager, index)
    if buffer_block is block:  # one of the blocks that stay on the GPU
        return block
    tensors = {**dict(buffer_block.named_parameters()), **dict(buffer_block.named_buffers())}
    return lambda *args, **kwargs: functional_call(block, tensors, args, kwargs, tie_weights=False)


def _match_shapes(buffer_block: nn.Module, block: nn.Module) -> None:
    """Give a buffer block's parameters the shapes of a real block's."""
    for buffer, parameter in zip(buffer_block.parameters(), block.parameters(), strict=True):
        if buffer.shape != parameter.shape:
            with torch.inference_mode(False):
                buffer.data = buffer.new_empty(parameter.shape)


class QwenOffloadMount(Mount):
    """The `offload_mount` of a Qwen-Image layer, which hosting and capture install beside their own mounts.

    The model counts these: the first puts `_RunRealBlocks` on it, and the last to go takes it off.
    """

    def __init__(self, root: weakref.ref[Any]) -> None:
        self._root = root

    def install(self) -> None:
        root = self._root()
        if root is not None:
            runner = _runner_on(root)
            if runner is None:
                runner = _RunRealBlocks()
                intercept(root, runner)
            runner.mounts.add(id(self))

    def remove(self) -> None:
        root = self._root()
        runner = None if root is None else _runner_on(root)
        if root is None or runner is None:
            return
        runner.mounts.discard(id(self))
        if not runner.mounts:
            if root.offload_manager is not None:
                _reset_buffer_blocks(root.offload_manager)
            release(root, runner)


def _runner_on(root: nn.Module) -> _RunRealBlocks | None:
    return next((each for each in interceptors(root) if isinstance(each, _RunRealBlocks)), None)


def _reset_buffer_blocks(manager: Any) -> None:
    """Make the buffer blocks fit to run again. If copied while an adapter was on, they carry the first block's."""
    for buffer_block in manager.buffer_blocks:
        _match_shapes(buffer_block, manager.blocks[0])
        for module in buffer_block.modules():
            forget_fold(module)
            for interceptor in interceptors(module):
                release(module, interceptor)
