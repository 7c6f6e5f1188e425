"""Running a component again when its own work finds no room beside the adapters' factors.

How much a forward needs is not known until it runs: a video takes many times what a picture does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from loragraft.routes.intercept import Interceptor, Stage
from loragraft.routes.residency import Residency

PLAIN_ARGUMENTS = (torch.Tensor, int, float, str, type(None))
"""Any other argument, such as a language model's cache, may hold a half-finished call's state."""


class RetryFromRam(Interceptor):
    """On a component with adapters. If its forward runs out of memory, the stacks leave, and it runs once more."""

    stage = Stage.OBSERVE

    def __init__(self, residency: Residency) -> None:
        self._residency = residency

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        try:
            return call(*args, **kwargs)
        except torch.OutOfMemoryError:
            devices = self._residency.devices
            for device in devices:
                self._residency.evict(device)
            if not devices or not all(isinstance(each, PLAIN_ARGUMENTS) for each in tree_leaves((args, kwargs))):
                raise
        return call(*args, **kwargs)  # out here, the error no longer holds the first call's tensors
