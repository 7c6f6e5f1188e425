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


class StackFetcher:
    """What a loader has once its stack comes and goes, for a graph to trace in place of the loader's `on`.

    `outline` is the prepared stack with tensors that have shapes and dtypes, and take no memory.
    """

    def __init__(self, loader: StackLoader, prepared: DeviceStack) -> None:
        number = next(_numbers)
        _loaders[number] = loader
        self._dtype = loader.dtype
        with torch.inference_mode(False):
            self._handle = torch.tensor(number, device="cpu")
            self.outline = prepared.map(lambda tensor: _blank(tensor.shape, tensor.dtype))

    def fetch(self, device: torch.device, dtype: torch.dtype) -> DeviceStack:
        tensors = torch.ops.loragraft.fetch_stack(self._handle, self.outline.tensors, device, self._dtype)
        stack = self.outline.with_tensors(tensors)
        return stack if dtype == self._dtype else stack.moved(device, dtype)


@lru_cache(maxsize=1024)
def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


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
