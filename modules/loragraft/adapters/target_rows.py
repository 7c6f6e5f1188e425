"""The model's rows that one group of a file addresses: some layers stacked, perhaps reordered."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from loragraft.adapters.families import Misfit
from loragraft.deltas import Delta, Index, Site


class RowSpan(NamedTuple):
    """Rows `start` to `stop` of one layer: a part of a fused layer, or all of a plain one."""

    site: Site
    start: int
    stop: int

    @classmethod
    def whole(cls, site: Site) -> "RowSpan":
        return cls(site, 0, site.shape[0])

    @property
    def height(self) -> int:
        return self.stop - self.start

    @property
    def bias_size(self) -> int:
        """A transposed convolution's bias goes with its columns, not its rows."""
        return self.site.bias_size if self.height == self.site.shape[0] else self.height

    def overlaps(self, other: "RowSpan") -> bool:
        return self.site is other.site and self.start < other.stop and other.start < self.stop

    def place(self, delta: Delta) -> Delta:
        """`delta`, a change of these rows, as a change of the whole layer."""
        if self.height == self.site.shape[0]:
            return delta
        return delta.place(self.site.size, slice(self.start, self.stop))


@dataclass(frozen=True, eq=False)
class TargetRows:
    """The model's rows that one module name in a file stands for, as a lookup of that name gives them.

    A fused `qkv` in the file may span three layers. Row i of the stacked spans is the file's row `order[i]`.
    """

    spans: tuple[RowSpan, ...]
    order: Tensor | None = None

    @property
    def site(self) -> Site:
        return self.spans[0].site

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(span.height for span in self.spans), *self.site.shape[1:]

    def rows(self, start: int, stop: int) -> "TargetRows":
        """The target of the file's rows `start` to `stop`."""
        if self.order is not None:
            raise Misfit("it comes in pieces, for a layer whose rows are stored in another order")
        spans = []
        for span, top in self._tops():
            first, last = max(start - top, 0), min(stop - top, span.height)
            if first < last:
                spans.append(RowSpan(span.site, span.start + first, span.start + last))
        return TargetRows(tuple(spans))

    def weight(self) -> Tensor:
        return self._stacked([span.site.weight()[span.start : span.stop] for span in self.spans])

    def bias(self) -> Tensor | None:
        biases = [(span, span.site.bias()) for span in self.spans]
        if all(bias is None for _, bias in biases):
            return None
        parts = [
            torch.zeros(span.bias_size, device="cpu") if bias is None else bias[span.start :][: span.bias_size].cpu()
            for span, bias in biases
        ]
        return self._stacked(parts)

    def cut(self, delta: Delta, weight: Callable[[], Tensor]) -> Iterator[tuple[RowSpan, Delta]]:
        """Each span's share of `delta`. `weight` is called if a term mixes rows of several spans."""
        if len(self.spans) == 1 and self.order is None:
            yield self.spans[0], delta
            return
        for span, top in self._tops():
            rows: Index = slice(top, top + span.height)
            yield span, delta.select(rows if self.order is None else self.order[rows], None, weight)

    def _tops(self) -> Iterator[tuple[RowSpan, int]]:
        top = 0
        for span in self.spans:
            yield span, top
            top += span.height

    def _stacked(self, parts: list[Tensor]) -> Tensor:
        stacked = parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].device) for part in parts])
        return stacked if self.order is None else stacked[self.order.argsort().to(stacked.device)]


def stacked(spans: list[RowSpan], swapped: bool = False, head_size: int = 0) -> TargetRows:
    """`swapped`: the file's halves change places. `head_size`: its rows come from each span in turn."""
    if len({math.prod(span.site.shape[1:]) for span in spans}) > 1:
        raise Misfit("shape mismatch: the layers that it spans differ in width")
    height, order = sum(span.height for span in spans), None
    if swapped:
        order = torch.arange(height, device="cpu").roll(height // 2)
    elif head_size:
        if height % (head_size * len(spans)):
            raise Misfit(f"shape mismatch: the layers' {height} rows are not heads of {head_size}")
        order = torch.arange(height, device="cpu").view(-1, len(spans), head_size).transpose(0, 1).flatten()
    joined = spans[:1]
    for span in spans[1:]:
        if span.site is joined[-1].site and span.start == joined[-1].stop:
            joined[-1] = RowSpan(span.site, joined[-1].start, span.stop)
        else:
            joined.append(span)
    return TargetRows(tuple(joined), order)
