"""Small tensor tools of the solver: stacking, and control over the precision of products."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from loragraft.solver.precision import supports_out_dtype

widens = supports_out_dtype


def stacked(tensors: Sequence[Tensor], size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensors, with the last repeated to make `size`."""
    there = [tensor.to(device) for tensor in tensors]
    return torch.stack(there + there[-1:] * (size - len(there))).to(dtype)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """A batched product whose sums stay in float32."""
    if a.dtype == torch.float32:
        return torch.bmm(a, b)
    if supports_out_dtype(a.device, a.dtype):
        return torch.bmm(a, b, out_dtype=torch.float32)
    product = a.new_empty((len(a), a.shape[1], b.shape[2]), dtype=torch.float32)
    for left, right, place in zip(a, b, product, strict=True):
        torch.mm(left.float(), right.float(), out=place)
    return product
