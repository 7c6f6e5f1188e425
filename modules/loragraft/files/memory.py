"""A tensor's memory as a NumPy array, for threads that read or copy a model's thousands of tensors.

Every torch operation, even a view, releases the GIL. While other threads are busy, getting it back takes far longer
than the view does. So this runs none.
"""

from __future__ import annotations

from types import SimpleNamespace

import numpy
from numpy.typing import NDArray
from torch import Tensor


def bytes_of(tensor: Tensor) -> NDArray[numpy.uint8]:
    """Of a contiguous tensor on the CPU, of any dtype. The array shares its memory and keeps it alive."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("only a contiguous tensor on the CPU has its bytes in a row")
    if not tensor.nbytes:
        return numpy.empty(0, numpy.uint8)
    # A wrapper's storage raises, where its `data_ptr` would give an address without memory.
    address = tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize
    layout = {"data": (address, False), "shape": (tensor.nbytes,), "typestr": "|u1", "version": 3}
    return numpy.asarray(SimpleNamespace(__array_interface__=layout, tensor=tensor))
