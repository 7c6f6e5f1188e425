"""Copying tensors from the host to a device, for the solver and for a layer's stack."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

PINNED_BYTES = range(1 << 20, 1 << 25)
"""Sizes that go through pinned memory, which all cores fill where the driver uses one. torch never frees its blocks."""
JOINED_BYTES = 1 << 24
"""Smaller tensors of one shape are joined into copies of about this size."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`. On CUDA and ROCm the copy is only queued, and the caller may drop or change `tensor`."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.is_pinned():
        return tensor.to(device)
    if tensor.nbytes in PINNED_BYTES:
        tensor = tensor.pin_memory()
        _free_pinned_blocks(device)
    return tensor.to(device, non_blocking=True)


def upload_stacked(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """As `torch.stack` of each one's `upload`, in a few copies."""
    first = tensors[0]
    alike = all(tensor.is_cpu and tensor.dtype == first.dtype for tensor in tensors)
    if device.type != "cuda" or not alike or not 0 < first.nbytes <= JOINED_BYTES:
        return torch.stack([upload(tensor, device) for tensor in tensors])
    stacked = torch.empty((len(tensors), *first.shape), dtype=first.dtype, device=device)
    count = JOINED_BYTES // first.nbytes
    for start in range(0, len(tensors), count):
        place = stacked[start : start + count]
        pinned = torch.empty(place.shape, dtype=place.dtype, device="cpu", pin_memory=True)
        torch.stack(list(tensors[start : start + count]), out=pinned)
        _free_pinned_blocks(device)
        place.copy_(pinned, non_blocking=True)
    return stacked


def _free_pinned_blocks(device: torch.device) -> None:
    """Wait for the copies before, so that torch uses their blocks again and pins no more."""
    torch.cuda.current_stream(device).synchronize()
