"""A tensor's value of largest size, found on one thread.

torch spreads a reduction over all cores, and waits for each. While other programs keep them busy that costs a time
slice, so checking an adapter's thousand small tensors would take many seconds.
"""

from __future__ import annotations

import math

import numpy
import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def extreme(tensor: Tensor) -> float:
    """Of floats with 16 bits or more. NaN if there is one."""
    first, second = _ends(tensor).tolist() if tensor.is_cpu else map(float, torch.aminmax(tensor))
    return float(first if math.isnan(first) or abs(first) > abs(second) else second)


def _ends(tensor: Tensor) -> Tensor:
    bits = tensor.detach().view(_INTEGERS[tensor.itemsize]).numpy()
    # Floats of one sign are ordered as their bits are, with NaN last. Read as unsigned, the negative ones are largest.
    ends = numpy.array([bits.max(), bits.view(f"u{tensor.itemsize}").max().view(bits.dtype)])
    return torch.from_numpy(ends).view(tensor.dtype)
