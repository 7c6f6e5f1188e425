"""Summing what several sources do to each layer of the output, while holding only a few layers at a time."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Protocol

from torch import Tensor

from loragraft.convert.naming import OutputLayer
from loragraft.deltas import Delta, LowRank, Site, Term

Order = Callable[[Site], int]


class ChangeSource(Protocol):
    """An adapter at its strength, or the difference of two checkpoints.

    name: what messages call it. max_rank: the most that it may take of a layer's rank, if it has a limit of its own.
    """

    name: str
    max_rank: int | None

    def site_groups(self) -> Iterable[Collection[Site]]:
        """The layers that it may change. Those that one of its tensors spans stand together."""

    def deltas(self, order: Order) -> Iterator[tuple[Site, Delta]]:
        """Sorted by `order`, which gives one number to the layers of a group."""


@dataclass(eq=False)
class SummedChange:
    """The change of one output layer, by all the `sources` that have a part in it. No term refers to the weight."""

    layer: OutputLayer
    terms: list[Term] = field(default_factory=list)
    bias: Tensor | None = None
    sources: set[ChangeSource] = field(default_factory=set)

    @property
    def max_rank(self) -> int | None:
        """The sum of the sources' limits on its rank; None if one has no limit."""
        limits = [source.max_rank or 0 for source in self.sources]
        return sum(limits) if all(limits) else None

    def add(self, delta: Delta) -> None:
        for term in delta.terms:
            self._add_term(term)
        if delta.bias is not None:
            self.bias = delta.bias if self.bias is None else self.bias + delta.bias

    def _add_term(self, term: Term) -> None:
        """A fused LoRA that was cut for the model's layers, and is fused again here, gets its own rank back."""
        for index, other in enumerate(self.terms):
            if not (isinstance(term, LowRank) and isinstance(other, LowRank)):
                continue
            if term.down is other.down and term.scale == other.scale:
                self.terms[index] = LowRank(other.up + term.up, term.down, scale=term.scale)
                return
        self.terms.append(term)


def summed_changes(sources: Sequence[ChangeSource], layers: Sequence[OutputLayer]) -> Iterator[SummedChange]:
    """A change for every one of `layers`, with layers of one shape in a row so that the solver's batches fill."""
    groups = [group for source in sources for group in source.site_groups()]
    clusters = _clusters([*groups, *(_sites(layer) for layer in layers)])
    numbers = {site: number for number, cluster in enumerate(clusters) for site in cluster}
    waiting: dict[int, list[OutputLayer]] = {}
    for layer in layers:
        waiting.setdefault(numbers[layer.target.site], []).append(layer)

    def stream(source: ChangeSource) -> Iterator[tuple[int, ChangeSource, Site, Delta]]:
        return ((numbers[site], source, site, delta) for site, delta in source.deltas(numbers.__getitem__))

    merged = heapq.merge(*map(stream, sources), key=lambda item: item[0])
    for number, items in groupby(merged, key=lambda item: item[0]):
        yield from _sum(waiting.pop(number, []), (item[1:] for item in items))
    yield from (SummedChange(layer) for unchanged in waiting.values() for layer in unchanged)


def _sum(layers: Sequence[OutputLayer], deltas: Iterable[tuple[ChangeSource, Site, Delta]]) -> Iterator[SummedChange]:
    changes = [SummedChange(layer) for layer in layers]
    for source, site, delta in deltas:
        reached = [change for change in changes if site in _sites(change.layer)]
        weight = cache(site.weight)
        bound = Delta(tuple(term.bind(weight) for term in delta.terms if reached and term.max_rank), delta.bias)
        for change in reached:
            change.sources.add(source)
            for share in change.layer.shares_of(site, bound):
                change.add(share)
    for change in changes:
        # A control LoRA among them makes the layer wider.
        shape = max((term.shape for term in change.terms), default=change.layer.size)
        change.terms = [t if t.shape == shape else t.place(shape, cols=slice(t.shape[1])) for t in change.terms]
        yield change


def _clusters(groups: Iterable[Collection[Site]]) -> list[list[Site]]:
    """The smallest sets of layers that no group reaches out of, sorted by their shapes."""
    cluster_of: dict[Site, list[Site]] = {}
    for group in groups:
        joined = list(dict.fromkeys(member for site in group for member in cluster_of.get(site, [site])))
        cluster_of |= dict.fromkeys(joined, joined)
    clusters = {id(cluster): cluster for cluster in cluster_of.values()}
    return sorted(clusters.values(), key=lambda cluster: [site.size for site in cluster])


def _sites(layer: OutputLayer) -> list[Site]:
    return [span.site for span in layer.target.spans]
