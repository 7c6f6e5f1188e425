"""One adapter's change of one layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from loragraft.deltas.axis import Index, put, take
from loragraft.deltas.relative import MixesParts
from loragraft.deltas.term import Term


@dataclass(frozen=True, eq=False)
class Delta:
    """At strength 1: W' = W + Σ terms, b' = b + bias. Terms wider than the layer widen its input."""

    terms: tuple[Term, ...] = ()
    bias: Tensor | None = None

    def select(self, rows: Index, cols: Index, weight: Callable[[], Tensor]) -> Delta:
        """The change of W[rows, cols]. `weight` gives the whole W, for a term that mixes across the cut."""
        terms = []
        for term in self.terms:
            try:
                terms.append(term.select(rows, cols))
            except MixesParts:
                terms.append(term.bind(weight).select(rows, cols))
        return Delta(tuple(terms), None if self.bias is None else take(self.bias, rows, 0))

    def place(self, shape: tuple[int, int], rows: Index = None, cols: Index = None) -> Delta:
        """The change of a layer of `shape` that holds this one at `rows`, `cols`."""
        if rows is None and cols is None:
            return self
        bias = None if self.bias is None else put(self.bias, rows, 0, shape[0])
        return Delta(tuple(term.place(shape, rows, cols) for term in self.terms), bias)
