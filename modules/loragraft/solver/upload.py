"""Copying a tensor from the host to a device, for the solver and for a layer's stack."""

from __future__ import annotations

import torch
from torch import Tensor

PINNED_BYTES = range(1 << 20, 1 << 25)
"""Sizes that go through pinned memory, which all cores fill where the driver uses one. torch never frees its blocks."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`. On CUDA and ROCm the copy is only queued, and the caller may drop or change `tensor`."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.is_pinned():
        return tensor.to(device)
    if tensor.nbytes in PINNED_BYTES:
        tensor = tensor.pin_memory()
        torch.cuda.current_stream(device).synchronize()  # the last such copy ends, so that its block can be used again
    return tensor.to(device, non_blocking=True)
