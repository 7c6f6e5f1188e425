"""Terms that are multiples of the layer's own weight, and the square operators that they are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from loragraft.deltas.axis import Index, put, take
from loragraft.deltas.factored import Dense
from loragraft.deltas.term import Term


class MixesParts(ValueError):
    """An operator mixes the rows or columns that were to be cut apart. Bind the term first."""


@dataclass(frozen=True, eq=False)
class Diagonal(Term):
    """diag(values): a gain on each row or column, as DoRA and IA3 put on one side of a Relative."""

    values: Tensor
    parts = ("values",)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[0]

    @property
    def flops(self) -> int:
        return self.values.shape[0]

    def product(self, x: Tensor) -> Tensor:
        return x * self.values.to(x.dtype)

    def transposed(self) -> Diagonal:
        return self


@dataclass(frozen=True, eq=False)
class BlockDiagonal(Term):
    """blocks (n, p, p) along the diagonal."""

    blocks: Tensor
    parts = ("blocks",)

    @property
    def shape(self) -> tuple[int, int]:
        size = self.blocks.shape[0] * self.blocks.shape[1]
        return size, size

    @property
    def flops(self) -> int:
        return self.blocks.numel()

    def product(self, x: Tensor) -> Tensor:
        pieces = x.unflatten(-1, (self.blocks.shape[0], self.blocks.shape[1]))
        return torch.einsum("...ni,noi->...no", pieces, self.blocks.to(x.dtype)).flatten(-2)

    def transposed(self) -> BlockDiagonal:
        return BlockDiagonal(self.blocks.mT, scale=self.scale)


@dataclass(frozen=True, eq=False)
class Chain(Term):
    """(I + then) · (I + first) − I; nest it for more stages. Offsets from I keep their precision in 16 bits."""

    first: Term
    then: Term
    parts = ("first", "then")

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def flops(self) -> int:
        return self.first.flops + self.then.flops

    def product(self, x: Tensor) -> Tensor:
        offset = self.first.apply(x)
        return offset + self.then.apply(x + offset)

    def transposed(self) -> Chain:
        return Chain(self.then.transposed(), self.first.transposed(), scale=self.scale)


@dataclass(frozen=True, eq=False)
class Relative(Term):
    """left · W · right, for the layer's own weight W of shape `size`. A missing side is the identity.

    `left` acts on the layer's output and `right` on its input, so a route needs no dense W. Everything else does:
    call `bind` before any product.
    """

    size: tuple[int, int]
    left: Term | None = None
    right: Term | None = None
    parts = ("left", "right")

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def flops(self) -> int:
        return sum(side.flops for side in (self.left, self.right) if side is not None)

    @property
    def is_gain(self) -> bool:
        """Whether it only rescales rows or columns, as DoRA and IA3 do."""
        return all(side is None or isinstance(side, Diagonal) for side in (self.left, self.right))

    def product(self, x: Tensor) -> Tensor:
        raise TypeError("a relative term has no product until it is bound to a weight")

    def transposed(self) -> Term:
        raise TypeError("a relative term has no transpose until it is bound to a weight")

    def bind(self, weight: Callable[[], Tensor]) -> Dense:
        matrix = weight()
        if self.right is not None:
            matrix = self.right.to(matrix.device).transposed().apply(matrix)
        if self.left is not None:
            matrix = self.left.to(matrix.device).apply(matrix.T).T
        return Dense(matrix, scale=self.scale)

    def balanced(self) -> Relative:
        return self

    def select(self, rows: Index = None, cols: Index = None) -> Relative:
        size = (_count(rows, self.size[0]), _count(cols, self.size[1]))
        return Relative(size, _cut(self.left, rows), _cut(self.right, cols), scale=self.scale)

    def place(self, shape: tuple[int, int], rows: Index = None, cols: Index = None) -> Relative:
        left = self._embedded(self.left, rows, self.size[0], shape[0])
        return Relative(shape, left, self._embedded(self.right, cols, self.size[1], shape[1]), scale=self.scale)

    def _embedded(self, side: Term | None, index: Index, size: int, total: int) -> Term | None:
        if index is None or (side is None and size == total):
            return side
        side = Diagonal(torch.ones(size, device=self.device)) if side is None else side
        if isinstance(side, Diagonal):
            return Diagonal(put(side.values, index, 0, total), scale=side.scale)
        return side.place((total, total), index, index)

    def gained(self, rows: Tensor | None = None, cols: Tensor | None = None) -> Relative:
        return replace(self, left=_gained(self.left, rows, None), right=_gained(self.right, None, cols))


def _count(index: Index, size: int) -> int:
    return index.shape[0] if isinstance(index, Tensor) else len(range(size)[index or slice(None)])


def _cut(side: Term | None, index: Index) -> Term | None:
    if side is None or index is None:
        return side
    if isinstance(side, Diagonal):
        return Diagonal(take(side.values, index, 0), scale=side.scale)
    if _count(index, side.shape[0]) == side.shape[0]:
        return side.select(index, index) if isinstance(index, Tensor) else side
    if isinstance(side, BlockDiagonal) and isinstance(index, slice):
        start, stop, _ = index.indices(side.shape[0])
        width = side.blocks.shape[1]
        if start % width == stop % width == 0:
            return BlockDiagonal(side.blocks[start // width : stop // width], scale=side.scale)
    raise MixesParts("the operator mixes positions on both sides of the cut")


def _gained(side: Term | None, rows: Tensor | None, cols: Tensor | None) -> Term | None:
    gains = cols if rows is None else rows
    if gains is None:
        return side
    if side is None:
        return Diagonal(gains)
    if isinstance(side, Diagonal):
        return Diagonal(side.values * gains.to(side.device), scale=side.scale)
    return side.gained(rows, cols)
