"""Launching a kernel without Triton's dispatch, which takes longer than a layer's other Python together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
from torch import Tensor

_TAKES_CONSTANTS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 3)
"""Before that, a compiled kernel takes other arguments than its source does."""
_launchers: dict[tuple[Any, ...], Callable[..., None]] = {}


def cached(kernel: Any, *grid: int) -> Callable[..., None]:
    """As `kernel[grid]`. Each distinct call is remembered, so it suits kernels whose numbers are a layer's sizes.

    The first argument is a tensor on the current device, and keywords are Triton's options.
    """
    return partial(_launch, kernel, grid) if _TAKES_CONSTANTS else kernel[grid]


def _launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    # Triton specializes on a pointer's type and alignment, and on other arguments' values.
    traits = [(each.dtype, each.data_ptr() % 16) if isinstance(each, Tensor) else each for each in args]
    key = (id(kernel), args[0].device, grid, *options.items(), *traits)
    launcher = _launchers.get(key)
    if launcher is not None:
        launcher(*args)
        return
    compiled = kernel[grid](*args, **options)
    if compiled is not None:  # the interpreter compiles nothing
        _launchers[key] = compiled[(*grid, 1, 1)[:3]]
