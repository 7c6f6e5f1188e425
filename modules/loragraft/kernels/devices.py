"""Whether the kernels run on a device. Triton is imported only once a suitable GPU has been seen."""

from __future__ import annotations

import importlib.util
import logging
from functools import cache

import torch

from loragraft.kernels.codes import INTEGERS, StoredWeight

logger = logging.getLogger("loragraft")

AMD_WITH_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def has_matrix_units(device: torch.device) -> bool:
    """Those that Triton can use. For Turing and RDNA 2 it emits scalar code, which spills and loses to a branch."""
    if device.type != "cuda":
        return False
    if torch.version.hip:
        return str(torch.cuda.get_device_properties(device).gcnArchName).startswith(AMD_WITH_MATRIX_UNITS)
    return torch.cuda.get_device_capability(device) >= (8, 0)


def has_full_rate_floats(device: torch.device) -> bool:
    """Whether 16-bit products run at half of int8's rate, as on an A100 or H100. A GeForce card's run at a quarter."""
    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    return capability == (8, 0) or capability[0] in (9, 10)


@cache
def runs_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """An installed Triton may still lack its C compiler, or not know the card. So one small weight is tried."""
    if not has_matrix_units(device) or importlib.util.find_spec("triton") is None:
        return False
    try:
        _try_kernel(device, dtype)
    except Exception as error:
        if "out of memory" in str(error):  # in torch's words or the driver's; that is no verdict to remember
            raise
        logger.warning("Triton does not work on %s, so adapters take slower routes: %s", device, error)
        return False
    return True


def _try_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """This is the variant that a LoRA on uint4 takes, so its compilation is seldom wasted."""
    from loragraft.kernels import launch, packing

    size, rank = 64, 32
    codes = torch.full((size * size // 2,), 0x33, dtype=torch.uint8, device=device)
    ones, up = torch.ones(size, device=device), torch.eye(size, rank, dtype=dtype, device=device)
    down = torch.eye(rank, size, dtype=dtype, device=device)
    no_terms = (None, None, None, (0,) * len(packing.TermKind), 0, packing.KRONECKER_RUN)
    stored = StoredWeight(INTEGERS, size, size, codes, scales=ones, zeros=ones)
    weight = launch.adapted_weight(*stored, up, down, ones, *no_terms, dtype)
    if not torch.equal(weight, torch.diag((torch.arange(size, device=device) < rank).to(dtype)) + 4):
        raise RuntimeError("a kernel gave a wrong result")
