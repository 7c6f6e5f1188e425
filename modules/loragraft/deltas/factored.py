"""Terms that stand alone: dense, Kronecker and Hadamard."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas.axis import Index, gain, take
from loragraft.deltas.term import LowRank, Term


@dataclass(frozen=True, eq=False)
class Dense(Term):
    """The matrix itself."""

    values: Tensor
    parts = ("values",)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def flops(self) -> int:
        return self.values.numel()

    def product(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.values.to(x.dtype))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def transposed(self) -> Dense:
        return Dense(self.values.T, scale=self.scale)

    def select(self, rows: Index = None, cols: Index = None) -> Dense:
        return Dense(take(take(self.values, rows, 0), cols, 1), scale=self.scale)

    def gained(self, rows: Tensor | None = None, cols: Tensor | None = None) -> Dense:
        return Dense(gain(gain(self.values, rows, 0), cols, 1), scale=self.scale)


@dataclass(frozen=True, eq=False)
class Kronecker(Term):
    """w1 (a, c) ⊗ w2 (out/a, in/c). A w2 that the file holds as two factors stays so, with scale 1."""

    w1: Tensor
    w2: Tensor | LowRank
    parts = ("w1", "w2")

    @property
    def block(self) -> Term:
        return Dense(self.w2) if isinstance(self.w2, Tensor) else self.w2

    @property
    def shape(self) -> tuple[int, int]:
        return self.w1.shape[0] * self.w2.shape[0], self.w1.shape[1] * self.w2.shape[1]

    @property
    def flops(self) -> int:
        return self.w1.shape[1] * (self.block.flops + self.shape[0])

    @property
    def max_rank(self) -> int:
        return min(self.w1.shape) * self.block.max_rank

    def product(self, x: Tensor) -> Tensor:
        mixed = self.block.apply(x.unflatten(-1, (self.w1.shape[1], self.w2.shape[1])))
        return torch.matmul(self.w1.to(mixed.dtype), mixed).flatten(-2)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return _kron(self.w1.to(dtype), self.block.dense(dtype))

    def transposed(self) -> Kronecker:
        return Kronecker(
            self.w1.T, self.w2.T if isinstance(self.w2, Tensor) else self.w2.transposed(), scale=self.scale
        )

    def as_low_rank(self) -> LowRank:
        outer, inner = Dense(self.w1).as_low_rank(), self.block.as_low_rank()
        return LowRank(_kron(outer.up, inner.up), _kron(outer.down, inner.down), scale=self.scale * inner.scale)

    def select(self, rows: Index = None, cols: Index = None) -> Term:
        if not isinstance(rows, slice):
            return super().select(rows, cols)
        height = self.w2.shape[0]
        start, stop, _ = rows.indices(self.shape[0])
        first, last = start // height, -(-stop // height)
        covering = Kronecker(self.w1[first:last], self.w2, scale=self.scale)
        trim = slice(start - first * height, stop - first * height)
        return Term.select(covering, None if stop - start == covering.shape[0] else trim, cols)


def _kron(a: Tensor, b: Tensor) -> Tensor:
    """`torch.kron`, which fails on transposed operands."""
    return (a[:, None, :, None] * b[None, :, None, :]).reshape(a.shape[0] * b.shape[0], a.shape[1] * b.shape[1])


@dataclass(frozen=True, eq=False)
class Hadamard(Term):
    """first ⊙ second, each with scale 1."""

    first: LowRank
    second: LowRank
    parts = ("first", "second")

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def max_rank(self) -> int:
        return min(self.first.rank * self.second.rank, *self.shape)

    @property
    def flops(self) -> int:
        return min(self.first.rank * self.second.rank * sum(self.shape), self.shape[0] * self.shape[1])

    def product(self, x: Tensor) -> Tensor:
        a, b = self.first, self.second
        if x.numel() // x.shape[-1] < min(a.rank, b.rank):
            # (U₁D₁ ⊙ U₂D₂) x = diag(U₁ · D₁ diag(x) D₂ᵀ · U₂ᵀ): for a few rows, far less than pairing all ranks.
            core = functional.linear(a.down.to(x.dtype) * x.unsqueeze(-2), b.down.to(x.dtype))
            return (torch.matmul(a.up.to(x.dtype), core) * b.up.to(x.dtype)).sum(-1)
        if self.flops < self.shape[0] * self.shape[1]:
            return self._expanded(x.dtype).product(x)
        return functional.linear(x, self.matrix(x.dtype))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.first.dense(dtype) * self.second.dense(dtype)

    def transposed(self) -> Hadamard:
        return Hadamard(self.first.transposed(), self.second.transposed(), scale=self.scale)

    def as_low_rank(self) -> LowRank:
        if self.first.rank * self.second.rank > self.max_rank:
            return super().as_low_rank()
        return self._expanded(torch.float32).scaled(self.scale)

    def _expanded(self, dtype: torch.dtype) -> LowRank:
        """One rank for every pair of ranks."""
        a, b = self.first, self.second
        up = a.up.to(dtype)[:, :, None] * b.up.to(dtype)[:, None, :]
        down = a.down.to(dtype)[:, None] * b.down.to(dtype)[None]
        return LowRank(up.flatten(1), down.flatten(0, 1))

    def select(self, rows: Index = None, cols: Index = None) -> Hadamard:
        return Hadamard(self.first.select(rows, cols), self.second.select(rows, cols), scale=self.scale)

    def place(self, shape: tuple[int, int], rows: Index = None, cols: Index = None) -> Hadamard:
        return Hadamard(self.first.place(shape, rows, cols), self.second.place(shape, rows, cols), scale=self.scale)

    def gained(self, rows: Tensor | None = None, cols: Tensor | None = None) -> Hadamard:
        return Hadamard(self.first.gained(rows, cols), self.second, scale=self.scale)
