"""Launching a kernel with little Python, since on a fast card a step waits for that and not for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import triton

_TAKES_CONSTANTS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 3)
"""Before that, a compiled kernel takes other arguments than its source does."""
_launchers: dict[Hashable, tuple[Callable[..., None], tuple[Any, ...]]] = {}
_NO_SWITCH = nullcontext()


class Launch(NamedTuple):
    """All of a kernel's launch but its tensors. `numbers` are the arguments after those, and `options` are Triton's."""

    kernel: Any
    grid: tuple[int, int]
    numbers: tuple[Any, ...]
    options: dict[str, Any]


def run(plan: Callable[..., Launch], tensors: tuple[Any, ...], *sizes: Hashable) -> None:
    """Launch `plan(*sizes)` on the first tensor's device. The other tensors may be None.

    Only the first call with these sizes plans, and goes through Triton's dispatch. Each distinct call is remembered,
    so it suits sizes that are a layer's own.
    """
    device = tensors[0].device
    # Triton specializes on a pointer's type and alignment.
    key = (plan, device, sizes, *[None if each is None else (each.dtype, each.data_ptr() % 16) for each in tensors])
    known = _launchers.get(key)
    with current(device):
        if known is not None:
            launcher, numbers = known
            launcher(*tensors, *numbers)
            return
        kernel, grid, numbers, options = plan(*sizes)
        compiled = kernel[grid](*tensors, *numbers, **options)
        if compiled is not None and _TAKES_CONSTANTS:  # the interpreter compiles nothing
            _launchers[key] = compiled[(*grid, 1)], numbers


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else _NO_SWITCH
