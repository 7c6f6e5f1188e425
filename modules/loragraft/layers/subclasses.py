"""Recognising quantizers' classes without importing them, and seeing through their tensor subclasses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def plain_tensors(tensor: Any) -> list[Tensor]:
    """The ordinary tensors that hold its values. Nothing is copied."""
    if not isinstance(tensor, Tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        return [plain for name in names for plain in plain_tensors(getattr(tensor, name))]
    with torch._C.DisableTorchFunctionSubclass():  # or GGUF's and bitsandbytes' classes wrap the result again
        return [tensor.detach().as_subclass(Tensor)]


def comes_from(value: object, package: str) -> bool:
    """Whether its class, or a base of it, is that package's."""
    return any(base.__module__.startswith(f"{package}.") for base in type(value).__mro__)


def class_names(value: object) -> set[str]:
    """The names along a class's MRO, for recognising it without importing it."""
    return {base.__name__ for base in type(value).__mro__}
