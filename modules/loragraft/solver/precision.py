"""Control over the precision of torch's products, for the solver, capture and the graft."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

_tf32_lock = threading.RLock()


@contextmanager
def no_autocast() -> Iterator[None]:
    """Turn off the caller's autocast on every kind of device, so that a product keeps its operands' dtype."""
    with ExitStack() as undo:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps")):
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def no_tf32() -> Iterator[None]:
    """Hosts turn on TF32, which has the 10 bits of float16. torch has no switch for it but the global one."""
    backends: Any = torch.backends
    with _tf32_lock, ExitStack() as undo:
        if hasattr(backends, "fp32_precision"):  # from torch 2.9 the old switch can't be read once these are in use
            for owner, coarse in ((backends.cuda.matmul, "tf32"), (backends.mkldnn.matmul, "bf16")):
                if owner.fp32_precision == coarse:
                    undo.callback(setattr, owner, "fp32_precision", coarse)
                    owner.fp32_precision = "ieee"
        else:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@cache
def supports_out_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `bmm` and `mm` can return float32 from `dtype` there: CUDA from torch 2.8, and some builds for ROCm."""
    probe = torch.ones((2, 8, 8), dtype=dtype, device=device)
    try:
        wide = torch.bmm(probe, probe, out_dtype=torch.float32)
        torch.mm(probe[0], probe[0], out_dtype=torch.float32, out=wide[0])
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def bmm_float32(a: Tensor, b: Tensor) -> Tensor:
    """A batched product whose sums stay in float32, whatever the operands' dtype."""
    if a.dtype == torch.float32:
        return torch.bmm(a, b)
    if supports_out_dtype(a.device, a.dtype):
        return torch.bmm(a, b, out_dtype=torch.float32)
    product = a.new_empty((len(a), a.shape[1], b.shape[2]), dtype=torch.float32)
    for left, right, place in zip(a, b, product, strict=True):
        torch.mm(left.float(), right.float(), out=place)
    return product
