"""How much of a device's memory is free, for the solver, the adapters' factors and capture."""

from __future__ import annotations

import sys

import torch


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate there, within any cap set on it. Only CUDA and ROCm are asked."""
    if device.type != "cuda":
        return sys.maxsize
    index = torch.cuda.current_device() if device.index is None else device.index
    free, total = torch.cuda.mem_get_info(index)[0], torch.cuda.get_device_properties(index).total_memory
    cap = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free + torch.cuda.memory_reserved(index), cap) - torch.cuda.memory_allocated(index)
