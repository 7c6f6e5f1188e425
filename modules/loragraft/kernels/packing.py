"""A stack's terms in the form that one compiled kernel can read, however many they are.

All their tensors lie end to end in one flat tensor, `factors`. An int32 `table` has one entry per term, sorted by
`TermKind`, and then any lists of positions. An entry starts with the index of the term's strength; its other fields
are sizes, and offsets into `factors` (-1 for none):

    Hadamard   rank, up, down, up, down
    Kronecker  row gains, column gains, first row, listed rows, first column, listed columns,
               w1, w1's width, w2's height, w2's width, then w2, or its up, down and rank
    gain       row gains, column gains
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Axis, Diagonal, Framed, Hadamard, Kronecker, LowRank, Relative, Term
from loragraft.routes.stack import DeviceStack

ENTRY_SIZE = 16
ALIGNMENT = 16
"""Of offsets and ranks, in elements. The kernel's vector loads rely on it."""
KRONECKER_RUN = 8
"""The kernel reads one entry of a Kronecker term's w1 for so many columns, where the term's sizes allow it."""
KRONECKER_TILE = 64
"""And for so many, a whole tile of `strips`, if the term is also as large as the layer and has no gains."""


class TermKind(IntEnum):
    """The terms, other than low-rank ones, that the weight kernel has code for."""

    HADAMARD = 0
    KRONECKER = 1
    FACTORED_KRONECKER = 2
    GAIN = 3


def kind_of(term: Term) -> TermKind | None:
    """None for a term that has no entry in the table."""
    if isinstance(term, Hadamard):
        return TermKind.HADAMARD
    if isinstance(term, Relative):
        return TermKind.GAIN if term.is_gain and (term.left is None) != (term.right is None) else None
    inner = term.inner if isinstance(term, Framed) else term
    if isinstance(inner, Kronecker):
        return TermKind.KRONECKER if isinstance(inner.w2, Tensor) else TermKind.FACTORED_KRONECKER
    return None


def gain_sides(terms: Sequence[Term]) -> list[str]:
    """On which sides of the weight the terms have gains: "left" for its rows, "right" for its columns."""
    gains = [term for term in terms if isinstance(term, Relative)]
    left, right = any(term.left is not None for term in gains), any(term.right is not None for term in gains)
    return ["left"] * left + ["right"] * right


def unframed(term: Term) -> tuple[Kronecker, Axis, Axis]:
    inner = term.inner if isinstance(term, Framed) else term
    assert isinstance(inner, Kronecker)
    if isinstance(term, Framed):
        return inner, term.rows, term.cols
    return inner, Axis(term.shape[0]), Axis(term.shape[1])


def has_runs(term: Term) -> bool:
    """Whether a Kronecker term's columns come in whole, aligned runs."""
    inner, _, cols = unframed(term)
    sizes = (_first(cols), cols.size, inner.w2.shape[1])
    return not isinstance(cols.index, Tensor) and all(size % KRONECKER_RUN == 0 for size in sizes)


@dataclass(frozen=True, eq=False)
class PackedStack(DeviceStack):
    """A device stack with the `factors` and `table` that the kernels read. `counts` is by `TermKind`.

    Its `terms` are views of `factors`, so a branch can run them at no cost in memory.
    """

    factors: Tensor | None = None
    table: Tensor | None = None
    counts: tuple[int, ...] = (0,) * len(TermKind)
    hadamard_rank: int = 0
    kronecker_run: int = KRONECKER_RUN


def pack(stack: DeviceStack) -> PackedStack:
    if not stack.terms:
        return PackedStack(**vars(stack))
    factors, terms = _flattened([_normalized(term) for term in stack.terms])
    kinds = [kind_of(term) for term in terms]
    entries: list[int] = []
    listed = _PositionLists(len(terms) * ENTRY_SIZE)
    for index in (index for kind in TermKind for index, its in enumerate(kinds) if its is kind):
        fields = [index, *_fields(terms[index], listed)]
        entries += fields + [0] * (ENTRY_SIZE - len(fields))
    runs = [_longest_run(term) for term in terms if not isinstance(term, Hadamard | Relative)]
    return PackedStack(
        **vars(replace(stack, terms=tuple(terms))),
        factors=factors,
        table=torch.cat([torch.tensor(entries).to(factors.device), *listed.vectors]).int(),
        counts=tuple(kinds.count(kind) for kind in TermKind),
        hadamard_rank=max((term.first.rank for term in terms if isinstance(term, Hadamard)), default=0),
        kronecker_run=min(runs, default=KRONECKER_RUN),
    )


def _longest_run(term: Term) -> int:
    if isinstance(term, Kronecker) and term.w2.shape[1] % KRONECKER_TILE == 0:
        return KRONECKER_TILE
    return KRONECKER_RUN if has_runs(term) else 1


def _normalized(term: Term) -> Term:
    """The same term, with aligned ranks and no scale inside it."""
    if isinstance(term, Hadamard):
        rank = max(term.first.rank, term.second.rank)
        return Hadamard(_padded(term.first, rank), _padded(term.second, rank))
    if isinstance(term, Relative):
        return Relative(term.size, _unscaled(term.left), _unscaled(term.right))
    if isinstance(term, Framed):
        return replace(term, inner=_normalized(term.inner))
    if isinstance(term, Kronecker) and isinstance(term.w2, LowRank):
        return Kronecker(term.w1, _padded(term.w2, term.w2.rank))
    return term


def _padded(term: LowRank, rank: int) -> LowRank:
    missing = rank + -rank % ALIGNMENT - term.rank
    if not missing:
        return term
    return LowRank(functional.pad(term.up, (0, missing)), functional.pad(term.down, (0, 0, 0, missing)))


def _unscaled(side: Term | None) -> Term | None:
    return Diagonal(side.values * side.scale) if isinstance(side, Diagonal) and side.scale != 1 else side


def _flattened(terms: Sequence[Term]) -> tuple[Tensor, list[Term]]:
    floats = [tensor for term in terms for tensor in term.tensors if tensor.is_floating_point()]
    factors = floats[0].new_empty(sum(tensor.numel() + ALIGNMENT for tensor in floats))
    used = 0

    def moved(tensor: Tensor) -> Tensor:
        nonlocal used
        if not tensor.is_floating_point():
            return tensor
        start = used + -used % ALIGNMENT
        used = start + tensor.numel()
        return factors[start:used].view(tensor.shape).copy_(tensor)

    return factors, [term.map(moved) for term in terms]


class _PositionLists:
    """The lists of positions that follow the table's entries."""

    def __init__(self, start: int) -> None:
        self.end = start
        self.vectors: list[Tensor] = []

    def add(self, axis: Axis) -> int:
        if not isinstance(axis.index, Tensor):
            return -1
        self.vectors.append(axis.index)
        self.end += axis.size
        return self.end - axis.size


def _fields(term: Term, listed: _PositionLists) -> list[int]:
    if isinstance(term, Hadamard):
        return [term.first.rank, *map(_offset, term.tensors)]
    if isinstance(term, Relative):
        return [-1 if side is None else _offset(side.tensors[0]) for side in (term.left, term.right)]
    inner, rows, cols = unframed(term)
    frame = [_offset(rows.gain), _offset(cols.gain), _first(rows), listed.add(rows), _first(cols), listed.add(cols)]
    rank = [inner.w2.rank] if isinstance(inner.w2, LowRank) else []
    return [*frame, _offset(inner.w1), inner.w1.shape[1], *inner.w2.shape, *map(_offset, inner.block.tensors), *rank]


def _offset(tensor: Tensor | None) -> int:
    return -1 if tensor is None else int(tensor.storage_offset())


def _first(axis: Axis) -> int:
    return axis.index.indices(axis.inner)[0] if isinstance(axis.index, slice) else 0
