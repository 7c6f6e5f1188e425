"""Getting a stack that comes and goes from inside a compiled graph.

A graph can't call our Python, and reading a stack that is there only at times would compile it twice. So it calls one
custom operator with the loader's handle. Handles are tensors, so that blocks which share a graph still do.
"""

from __future__ import annotations

import itertools
import weakref
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from loragraft.routes.stack import DeviceStack, StackLoader

# A replayed CUDA graph runs no Python; torch 2.8 and later can be told to leave an operator out of one.
OPERATOR_TAGS = [getattr(torch.Tag, tag) for tag in ("cudagraph_unsafe", "flexible_layout") if hasattr(torch.Tag, tag)]
_loaders: weakref.WeakValueDictionary[int, StackLoader] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("loragraft", "FRAGMENT")


def handle_of(loader: StackLoader) -> Tensor:
    number = next(_numbers)
    _loaders[number] = loader
    return torch.tensor(number, device="cpu")


@lru_cache(maxsize=1024)
def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def outline_of(stack: DeviceStack) -> DeviceStack:
    """The same stack with tensors that have shapes and dtypes, and take no memory."""
    return stack.map(lambda tensor: _blank(tensor.shape, tensor.dtype))


def fetch(handle: Tensor, outline: DeviceStack, device: torch.device, dtype: torch.dtype) -> DeviceStack:
    """What a graph traces in place of the loader's `on`."""
    return outline.with_tensors(torch.ops.loragraft.fetch_stack(handle, outline.tensors, device, dtype))


def _fetched(handle: Tensor, blanks: list[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Copies, because a graph may write over what an operator returns."""
    stack = _loaders[int(handle)].on(device, dtype)
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in stack.tensors]


def _traced(handle: Tensor, blanks: list[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [blank.new_empty(blank.shape, device=device) for blank in blanks]


_library.define(
    "fetch_stack(Tensor handle, Tensor[] blanks, Device device, ScalarType dtype) -> Tensor[]", tags=OPERATOR_TAGS
)
_library.impl("fetch_stack", _fetched, "CompositeExplicitAutograd")
torch.library.register_fake("loragraft::fetch_stack", _traced, lib=_library)
