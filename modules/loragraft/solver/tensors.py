"""Small tensor tools of the solver: stacking, and control over the precision of products."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

_flags = threading.RLock()


def stacked(tensors: Sequence[Tensor], size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensors, with the last repeated to make `size`."""
    there = [tensor.to(device) for tensor in tensors]
    return torch.stack(there + there[-1:] * (size - len(there))).to(dtype)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """A batched product whose sums stay in float32."""
    if a.dtype == torch.float32:
        return torch.bmm(a, b)
    if widens(a.device, a.dtype):
        return torch.bmm(a, b, out_dtype=torch.float32)
    product = a.new_empty((len(a), a.shape[1], b.shape[2]), dtype=torch.float32)
    for left, right, place in zip(a, b, product, strict=True):
        torch.mm(left.float(), right.float(), out=place)
    return product


@cache
def widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `bmm` and `mm` take `out_dtype` there: CUDA from torch 2.8, and only some builds for ROCm."""
    probe = torch.ones((2, 8, 8), dtype=dtype, device=device)
    try:
        wide = torch.bmm(probe, probe, out_dtype=torch.float32)
        torch.mm(probe[0], probe[0], out_dtype=torch.float32, out=wide[0])
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


@contextmanager
def true_float32() -> Iterator[None]:
    """Hosts turn on TF32, which has the 10 bits of float16. torch has no switch for it but the global one."""
    backends: Any = torch.backends
    with _flags, ExitStack() as undo:
        if hasattr(backends, "fp32_precision"):  # from torch 2.9 the old switch can't be read once these are in use
            for owner, coarse in ((backends.cuda.matmul, "tf32"), (backends.mkldnn.matmul, "bf16")):
                if owner.fp32_precision == coarse:
                    undo.callback(setattr, owner, "fp32_precision", coarse)
                    owner.fp32_precision = "ieee"
        else:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield
