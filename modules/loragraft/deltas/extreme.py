"""A tensor's value of largest size, found on one thread.

torch spreads a reduction over all cores, and waits for each. While other programs keep them busy that costs a time
slice, so checking an adapter's thousand small tensors would take many seconds.
"""

from __future__ import annotations

import math

import numpy
import torch
from torch import Tensor

from loragraft.files.memory import bytes_of


def extreme(tensor: Tensor) -> float:
    """Of floats with 16 bits or more. NaN if there is one."""
    first, second = _ends(tensor.contiguous()) if tensor.is_cpu else map(float, torch.aminmax(tensor))
    return float(first if math.isnan(first) or abs(first) > abs(second) else second)


def _ends(tensor: Tensor) -> list[float]:
    size = tensor.itemsize
    bits = bytes_of(tensor).view(f"u{size}")
    # Floats of one sign are ordered as their bits are, with NaN last. Read as unsigned, the negative ones are largest.
    ends = numpy.array([bits.view(f"i{size}").max().view(bits.dtype), bits.max()])
    if tensor.dtype == torch.bfloat16:  # the upper half of a float32
        ends, size = ends.astype(numpy.uint32) << 16, 4
    return list(ends.view(f"f{size}").tolist())
