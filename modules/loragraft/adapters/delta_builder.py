"""Turns a bound group into terms: its family's product, then DoRA, then the cuts between layers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from loragraft.adapters import dialects
from loragraft.adapters.binding import Binding, BoundPiece
from loragraft.adapters.families import LORA, diff, dora, remainder
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.scales import Scales
from loragraft.adapters.target_rows import RowSpan, TargetRows
from loragraft.deltas import Delta, LowRank, Term
from loragraft.files.tensors import MetaTensorReader, TensorReader


@dataclass
class DeltaBuilder:
    """Reads each Binding's tensors and makes its Deltas, for one pass of an Adapter over its file."""

    contents: FileContents
    scales: Scales
    reader: TensorReader
    warn: Callable[[str], None]
    max_rank: int | None

    def read(self, bindings: Sequence[Binding]) -> Iterator[tuple[Binding, Mapping[str, Tensor]]]:
        """Each binding with its tensors, by key."""
        groups = ([entry for each in (whole, *whole.members) for entry in each.group.entries] for whole in bindings)
        return zip(bindings, self.reader.read_each(groups), strict=True)

    def build(self, binding: Binding, tensors: Mapping[str, Tensor]) -> list[tuple[RowSpan, Delta]]:
        """The rows that `binding` changes, each with its change. Rows that stay as they are are left out."""
        if binding.members:
            changes = self._under_one_magnitude(binding, tensors)
        else:
            changes = [self._whole(self._values_of(binding, piece, tensors)) for piece in binding.pieces]
        shares = [share for values, delta in changes for share in self._cut(values, delta)]
        return [(span, delta) for span, delta in shares if delta.terms or delta.bias is not None]

    def _values_of(self, binding: Binding, piece: BoundPiece, tensors: Mapping[str, Tensor]) -> GroupValues:
        named = [dialects.plainest(binding.group.module).component, binding.target.site.component]
        if not any(map(dialects.is_text, named)):
            named += ["transformer", "unet"]
        configs = self.contents.configs.of(*filter(None, named))
        outline = isinstance(self.reader, MetaTensorReader)
        return GroupValues(
            self.contents.path,
            piece.group,
            piece.target,
            piece.shape,
            binding.name,
            configs,
            self.scales,
            tensors,
            self.reader.measured,
            self.warn,
            outline,
        )

    def _whole(self, values: GroupValues) -> tuple[GroupValues, Delta]:
        decomposed = dora.role_in(values.group) is not None
        delta = self._product(values, decomposed)
        if decomposed:
            (delta,) = dora.decompose(values, [(values, delta)])
        return values, _with_diffs(values, delta)

    def _product(self, values: GroupValues, decomposed: bool) -> Delta:
        family = values.group.family
        assert family is not None
        delta: Delta = family.code.build(values)
        if decomposed:  # DoRA's norms must be those of the ranks that `max_rank` keeps
            delta = self._first_ranks(values, delta)
        if family.additive and ("bias" in values or "bias_values" in values):
            delta = diff.added(delta, remainder.build(values))
        if any(term.scale == 0 for term in delta.terms):
            delta = Delta(tuple(term for term in delta.terms if term.scale != 0), delta.bias)
        return delta

    def _under_one_magnitude(self, binding: Binding, tensors: Mapping[str, Tensor]) -> list[tuple[GroupValues, Delta]]:
        members = {member.target.spans[0]: member for member in binding.members}
        pieces = []
        for span in _covering_spans(binding.target, list(members)):
            if member := members.get(span):
                values = self._values_of(member, member.pieces[0], tensors)
                pieces.append((values, self._product(values, decomposed=True)))
            else:
                rest = TargetRows((span,))
                pieces.append((self._values_of(binding, BoundPiece(binding.group, rest, rest.shape), tensors), Delta()))
        deltas = dora.decompose(self._values_of(binding, binding.pieces[0], tensors), pieces)
        return [(values, _with_diffs(values, delta)) for (values, _), delta in zip(pieces, deltas, strict=True)]

    def _cut(self, values: GroupValues, delta: Delta) -> Iterator[tuple[RowSpan, Delta]]:
        target = values.target
        if values.shape[1:] < target.shape[1:]:  # made for fewer input channels than the model has
            delta = delta.place((values.size[0], target.site.size[1]), None, slice(0, values.size[1]))
        for span, share in target.cut(delta, functools.cache(values.weight)):
            if len(target.spans) > 1 and not values.outline:
                share = Delta(tuple(filter(None, map(_without_idle_ranks, share.terms))), share.bias)
            yield span, self._first_ranks(values, share)

    def _first_ranks(self, values: GroupValues, delta: Delta) -> Delta:
        kept = self.max_rank
        if kept is None or values.group.family is not LORA:
            return delta
        terms = (
            LowRank(t.up[:, :kept].contiguous(), t.down[:kept].clone(), scale=t.scale) if isinstance(t, LowRank) else t
            for t in delta.terms
        )
        return Delta(tuple(terms), delta.bias)


def _with_diffs(values: GroupValues, delta: Delta) -> Delta:
    family = values.group.family
    return delta if family and family.code is diff else diff.added(delta, diff.build(values))


def _without_idle_ranks(term: Term) -> Term | None:
    """A block-diagonal LoRA gives each part of a fused layer only some of its ranks. The scale stays."""
    if not isinstance(term, LowRank) or term.up[0].all():
        return term
    used = term.up.any(0)
    if used.all():
        return term
    return LowRank(term.up[:, used], term.down[used], scale=term.scale) if used.any() else None


def _covering_spans(target: TargetRows, spans: list[RowSpan]) -> Iterator[RowSpan]:
    """`spans`, which are in order, and whatever else it takes to cover `target`."""
    for whole in target.spans:
        top = whole.start
        for span in filter(whole.overlaps, spans):
            if span.start > top:
                yield RowSpan(whole.site, top, span.start)
            yield span
            top = span.stop
        if top < whole.stop:
            yield RowSpan(whole.site, top, whole.stop)
