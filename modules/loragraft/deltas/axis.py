"""Picking, placing and weighting the positions along one side of a matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Index = slice | Tensor | None
"""Positions along an axis: a slice without a step, an int64 vector, or None for all."""


def positions(index: Index, size: int, device: torch.device | None = None) -> Tensor:
    if isinstance(index, Tensor):
        return index.to(device)
    return torch.arange(*(index or slice(None)).indices(size), device=device)


def take(tensor: Tensor, index: Index, dim: int) -> Tensor:
    if index is None:
        return tensor
    if isinstance(index, slice):
        start, stop, _ = index.indices(tensor.shape[dim])
        return tensor.narrow(dim, start, stop - start)
    return tensor.index_select(dim, index.to(tensor.device))


def put(tensor: Tensor, index: Index, dim: int, size: int) -> Tensor:
    """The inverse of `take`: `tensor` at `index`, among zeros."""
    if index is None:
        return tensor
    dim %= tensor.ndim
    if isinstance(index, slice):
        start, stop, _ = index.indices(size)
        return functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (start, size - stop))
    zeros = tensor.new_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    return zeros.index_add_(dim, index.to(tensor.device), tensor)


def gain(tensor: Tensor, gains: Tensor | None, dim: int) -> Tensor:
    """A matrix with its rows (dim 0) or columns (dim 1) multiplied; float32 if there are gains."""
    if gains is None:
        return tensor
    return tensor.float() * gains.to(tensor.device, torch.float32).unsqueeze(1 - dim)


@dataclass(frozen=True, eq=False)
class Axis:
    """One side of a Framed term: it maps `inner` positions to outer ones, outer[i] = gain[i] · inner[index[i]].

    A position that stands for nothing has gain 0, so any run of operations stays one Axis.
    window: the outer positions that hold the inner ones, if it does nothing but place them in one run.
    """

    inner: int
    index: Index = None
    gain: Tensor | None = None
    window: slice | None = None

    @property
    def is_identity(self) -> bool:
        return self.index is None and self.gain is None

    @property
    def size(self) -> int:
        if isinstance(self.index, Tensor):
            return self.index.shape[0]
        start, stop, _ = (self.index or slice(None)).indices(self.inner)
        return stop - start

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.index, self.gain) if isinstance(part, Tensor)]

    def read(self, inner: Tensor) -> Tensor:
        outer = take(inner, self.index, -1)
        return outer if self.gain is None else outer * self.gain.to(outer.dtype)

    def write(self, outer: Tensor) -> Tensor:
        """The transpose of `read`."""
        return put(outer if self.gain is None else outer * self.gain.to(outer.dtype), self.index, -1, self.inner)

    def select(self, index: Index) -> Axis:
        if index is None:
            return self
        gains = None if self.gain is None else take(self.gain, index, 0)
        if isinstance(index, slice) and not isinstance(self.index, Tensor):
            span = range(self.inner)[self.index or slice(None)][index]
            return Axis(self.inner, slice(span.start, span.stop), gains)
        return Axis(self.inner, take(positions(self.index, self.inner), index, 0), gains)

    def place(self, index: Index, size: int) -> Axis:
        if index is None:
            return self
        gains = torch.ones(self.size) if self.gain is None else self.gain
        window = index if isinstance(index, slice) and self.is_identity else None
        inner_positions = put(positions(self.index, self.inner), index, 0, size)
        return Axis(self.inner, inner_positions, put(gains, index, 0, size), window)

    def gained(self, gains: Tensor | None) -> Axis:
        if gains is None:
            return self
        return Axis(self.inner, self.index, gains if self.gain is None else gains * self.gain.to(gains.device))

    def map(self, change: Callable[[Tensor], Tensor]) -> Axis:
        index = change(self.index) if isinstance(self.index, Tensor) else self.index
        return Axis(self.inner, index, None if self.gain is None else change(self.gain), self.window)
