"""What every term can do, and the two forms that any term can take: low-rank and framed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas.axis import Axis, Index, gain, put, take
from loragraft.deltas.extreme import extreme

T = TypeVar("T", bound="Term")


@dataclass(frozen=True, eq=False)
class Term(ABC):
    """An (out, in) matrix, held in the form that its family gave it. A convolution's kernel is part of `in`.

    Tensors keep their own dtype, with `scale` apart, so that nothing is rounded before it is used.
    """

    scale: float = field(default=1.0, kw_only=True)
    parts: ClassVar[tuple[str, ...]]
    """The fields that hold tensors, terms or axes."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """Multiply-adds that `apply` spends on one row."""

    @abstractmethod
    def product(self, x: Tensor) -> Tensor:
        """`apply` without the scale."""

    @abstractmethod
    def transposed(self) -> Term: ...

    @property
    def max_rank(self) -> int:
        """The rank of `as_low_rank`."""
        return min(self.shape)

    def apply(self, x: Tensor) -> Tensor:
        """x · Dᵀ: (..., in) to (..., out), in x's dtype."""
        y = self.product(x)
        return y if self.scale == 1 else y * self.scale

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """`dense` without the scale."""
        return self.product(torch.eye(self.shape[1], dtype=dtype, device=self.device)).T

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The whole matrix. It may be the term's own tensor, so don't change it in place."""
        matrix = self.matrix(dtype)
        return matrix if self.scale == 1 else matrix * self.scale

    def as_low_rank(self) -> LowRank:
        """The same matrix exactly, at rank `max_rank`."""
        matrix, eye = self.matrix(torch.float32), torch.eye(min(self.shape), device=self.device)
        tall = self.shape[0] > self.shape[1]
        return LowRank(matrix, eye, scale=self.scale) if tall else LowRank(eye, matrix, scale=self.scale)

    def bind(self, weight: Callable[[], Tensor]) -> Term:
        """This term with no reference to the layer's weight left in it. `weight` is called only if there was one."""
        return self

    def select(self, rows: Index = None, cols: Index = None) -> Term:
        """The change of W[rows, cols]. An index vector also permutes."""
        return self if rows is None and cols is None else self._framed().select(rows, cols)

    def place(self, shape: tuple[int, int], rows: Index = None, cols: Index = None) -> Term:
        """The change of a matrix of `shape` that holds this term's W at `rows`, `cols`."""
        return self if rows is None and cols is None else self._framed().place(shape, rows, cols)

    def gained(self, rows: Tensor | None = None, cols: Tensor | None = None) -> Term:
        """diag(rows) · D · diag(cols)."""
        return self._framed().gained(rows, cols)

    def _framed(self) -> Framed:
        return Framed(self.with_scale(1.0), Axis(self.shape[0]), Axis(self.shape[1]), scale=self.scale)

    def with_scale(self: T, scale: float) -> T:
        return self if scale == self.scale else replace(self, scale=scale)

    def scaled(self: T, factor: float) -> T:
        return self.with_scale(self.scale * factor)

    def balanced(self: T) -> T:
        """The same matrix, with factors that neither grow nor shrink a row much. float16 has little range to spare."""
        changed: dict[str, Any] = {}
        scale = self.scale
        for name in self.parts:
            part = getattr(self, name)
            if isinstance(part, Term):
                part = part.balanced()
                changed[name], scale = part.with_scale(1.0), scale * part.scale
            elif isinstance(part, Tensor) and part.is_floating_point() and part.numel():
                width = part.shape[-1] if part.ndim > 1 else 1
                size = 2.0 ** math.frexp(abs(extreme(part)) * math.sqrt(width))[1]  # a power of 2 rounds nothing
                changed[name], scale = part / size, scale * size
        return replace(self, scale=scale, **changed)

    def map(self: T, change: Callable[[Tensor], Tensor]) -> T:
        """This term with every tensor replaced."""
        changed: dict[str, Any] = {}
        for name in self.parts:
            part = getattr(self, name)
            if part is not None:
                changed[name] = change(part) if isinstance(part, Tensor) else part.map(change)
        return replace(self, **changed)

    def to(self: T, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> T:
        """`dtype` is for floating-point tensors only."""
        return self.map(lambda tensor: tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None))

    @property
    def tensors(self) -> list[Tensor]:
        parts = [getattr(self, name) for name in self.parts]  # torch 2.11 can't trace `:=` in a comprehension
        held = [part for part in parts if part is not None]
        return [tensor for part in held for tensor in ([part] if isinstance(part, Tensor) else part.tensors)]

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def nbytes(self, dtype: torch.dtype | None = None) -> int:
        """Its memory, with floating-point tensors held in `dtype`."""
        return sum(t.numel() * (dtype if dtype and t.is_floating_point() else t.dtype).itemsize for t in self.tensors)


@dataclass(frozen=True, eq=False)
class LowRank(Term):
    """up (out, r) · down (r, in)."""

    up: Tensor
    down: Tensor
    parts = ("up", "down")

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def max_rank(self) -> int:
        return self.rank

    @property
    def flops(self) -> int:
        return self.rank * sum(self.shape)

    def product(self, x: Tensor) -> Tensor:
        return functional.linear(functional.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.up.to(dtype) @ self.down.to(dtype)

    def transposed(self) -> LowRank:
        return LowRank(self.down.T, self.up.T, scale=self.scale)

    def as_low_rank(self) -> LowRank:
        return self

    def select(self, rows: Index = None, cols: Index = None) -> LowRank:
        return LowRank(take(self.up, rows, 0), take(self.down, cols, 1), scale=self.scale)

    def place(self, shape: tuple[int, int], rows: Index = None, cols: Index = None) -> LowRank:
        return LowRank(put(self.up, rows, 0, shape[0]), put(self.down, cols, 1, shape[1]), scale=self.scale)

    def gained(self, rows: Tensor | None = None, cols: Tensor | None = None) -> LowRank:
        return LowRank(gain(self.up, rows, 0), gain(self.down, cols, 1), scale=self.scale)


@dataclass(frozen=True, eq=False)
class Framed(Term):
    """A term seen through a window and gains, where its own factors can't take them. `inner` has scale 1."""

    inner: Term
    rows: Axis
    cols: Axis
    parts = ("inner", "rows", "cols")

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.cols.size

    @property
    def flops(self) -> int:
        return self.inner.flops + sum(self.shape)

    @property
    def max_rank(self) -> int:
        return min(self.inner.max_rank, *self.shape)

    def product(self, x: Tensor) -> Tensor:
        return self.rows.read(self.inner.product(self.cols.write(x)))

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.rows.read(self.cols.read(self.inner.matrix(dtype)).T).T

    def transposed(self) -> Framed:
        return Framed(self.inner.transposed(), self.cols, self.rows, scale=self.scale)

    def as_low_rank(self) -> LowRank:
        if self.inner.max_rank > self.max_rank:
            return super().as_low_rank()
        inner = self.inner.as_low_rank().to(dtype=torch.float32)
        return LowRank(self.rows.read(inner.up.T).T, self.cols.read(inner.down), scale=self.scale * inner.scale)

    def select(self, rows: Index = None, cols: Index = None) -> Framed:
        return self._reframed(self.rows.select(rows), self.cols.select(cols))

    def place(self, shape: tuple[int, int], rows: Index = None, cols: Index = None) -> Framed:
        return self._reframed(self.rows.place(rows, shape[0]), self.cols.place(cols, shape[1]))

    def gained(self, rows: Tensor | None = None, cols: Tensor | None = None) -> Framed:
        return self._reframed(self.rows.gained(rows), self.cols.gained(cols))

    def _reframed(self, rows: Axis, cols: Axis) -> Framed:
        return Framed(self.inner, rows, cols, scale=self.scale).to(self.device)
