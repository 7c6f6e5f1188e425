"""Copying a tensor from the host to a device, for the solver and for a layer's stack."""

from __future__ import annotations

import torch
from torch import Tensor

PINNED_BYTES = range(1 << 20, 1 << 25)
"""Below these sizes pinned memory gains nothing. Above them it costs too much, since torch never frees its blocks."""


def upload(tensor: Tensor, device: torch.device, all_cores: bool = False) -> Tensor:
    """As `tensor.to(device)`. On CUDA and ROCm the copy is only queued, and the caller may drop or change `tensor`.

    all_cores: stage it in pinned memory, which all cores fill where the driver uses one. That is twice as fast while
    they are idle, and twice as slow while threads are reading a file.
    """
    if device.type != "cuda" or not tensor.is_cpu or tensor.is_pinned():
        return tensor.to(device)
    if all_cores and tensor.nbytes in PINNED_BYTES:
        tensor = tensor.pin_memory()
        torch.cuda.current_stream(device).synchronize()  # the last such copy ends, so that its block can be used again
    return tensor.to(device, non_blocking=True)
