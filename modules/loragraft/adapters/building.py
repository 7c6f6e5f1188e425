"""Turns a bound group into terms: its family's product, then DoRA, then the cuts between layers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from loragraft.adapters import dialects
from loragraft.adapters.binding import Binding, Block
from loragraft.adapters.contents import Contents
from loragraft.adapters.families import LORA, diff, dora, remainder
from loragraft.adapters.source import Source
from loragraft.adapters.target import Span, Target
from loragraft.deltas import Delta, LowRank, Term
from loragraft.files.tensors import Outlines, TensorReader


@dataclass
class Builder:
    contents: Contents
    tensors: TensorReader
    warn: Callable[[str], None]
    max_rank: int | None

    def read(self, bindings: Sequence[Binding]) -> Iterator[tuple[Binding, Mapping[str, Tensor]]]:
        """Each with its values."""
        groups = ([entry for each in (whole, *whole.members) for entry in each.group.entries] for whole in bindings)
        return zip(bindings, self.tensors.read_each(groups), strict=True)

    def build(self, binding: Binding, values: Mapping[str, Tensor]) -> list[tuple[Span, Delta]]:
        """The rows that `binding` changes, each with its change. Rows that stay as they are are left out."""
        if binding.members:
            changes = self._under_one_magnitude(binding, values)
        else:
            changes = [self._whole(self._source(binding, block, values)) for block in binding.blocks]
        shares = [share for source, delta in changes for share in self._cut(source, delta)]
        return [(span, delta) for span, delta in shares if delta.terms or delta.bias is not None]

    def _source(self, binding: Binding, block: Block, values: Mapping[str, Tensor]) -> Source:
        named = [self.contents.readings[binding.group].component, binding.target.site.component]
        if not any(map(dialects.is_text, named)):
            named += ["transformer", "unet"]
        configs = self.contents.configs.of(*filter(None, named))
        outline = isinstance(self.tensors, Outlines)
        return Source(
            self.contents.path,
            block.group,
            block.target,
            block.shape,
            binding.name,
            configs,
            values,
            self.warn,
            outline,
        )

    def _whole(self, source: Source) -> tuple[Source, Delta]:
        decomposed = dora.role_in(source.group) is not None
        delta = self._product(source, decomposed)
        if decomposed:
            (delta,) = dora.decompose(source, [(source, delta)])
        return source, _with_diffs(source, delta)

    def _product(self, source: Source, decomposed: bool) -> Delta:
        family = source.group.family
        assert family is not None
        delta: Delta = family.code.build(source)
        if decomposed:  # the norms are those of what is kept
            delta = self._first_ranks(source, delta)
        if family.additive and ("bias" in source or "bias_values" in source):
            delta = diff.added(delta, remainder.build(source))
        if any(term.scale == 0 for term in delta.terms):
            delta = Delta(tuple(term for term in delta.terms if term.scale != 0), delta.bias)
        return delta

    def _under_one_magnitude(self, binding: Binding, values: Mapping[str, Tensor]) -> list[tuple[Source, Delta]]:
        members = {member.target.spans[0]: member for member in binding.members}
        blocks = []
        for span in _tiles(binding.target, list(members)):
            if member := members.get(span):
                source = self._source(member, member.blocks[0], values)
                blocks.append((source, self._product(source, decomposed=True)))
            else:
                rest = Target((span,))
                blocks.append((self._source(binding, Block(binding.group, rest, rest.shape), values), Delta()))
        deltas = dora.decompose(self._source(binding, binding.blocks[0], values), blocks)
        return [(source, _with_diffs(source, delta)) for (source, _), delta in zip(blocks, deltas, strict=True)]

    def _cut(self, source: Source, delta: Delta) -> Iterator[tuple[Span, Delta]]:
        target = source.target
        if source.shape[1:] < target.shape[1:]:  # made for fewer input channels than the model has
            delta = delta.place((source.size[0], target.site.size[1]), None, slice(0, source.size[1]))
        for span, share in target.cut(delta, functools.cache(source.weight)):
            if len(target.spans) > 1 and not source.outline:
                share = Delta(tuple(filter(None, map(_without_idle_ranks, share.terms))), share.bias)
            yield span, self._first_ranks(source, share)

    def _first_ranks(self, source: Source, delta: Delta) -> Delta:
        kept = self.max_rank
        if kept is None or source.group.family is not LORA:
            return delta
        terms = (
            LowRank(t.up[:, :kept].contiguous(), t.down[:kept].clone(), scale=t.scale) if isinstance(t, LowRank) else t
            for t in delta.terms
        )
        return Delta(tuple(terms), delta.bias)


def _with_diffs(source: Source, delta: Delta) -> Delta:
    family = source.group.family
    return delta if family and family.code is diff else diff.added(delta, diff.build(source))


def _without_idle_ranks(term: Term) -> Term | None:
    """A block-diagonal LoRA gives each part of a fused layer only some of its ranks. The scale stays."""
    if not isinstance(term, LowRank) or term.up[0].all():
        return term
    used = term.up.any(0)
    if used.all():
        return term
    return LowRank(term.up[:, used], term.down[used], scale=term.scale) if used.any() else None


def _tiles(target: Target, spans: list[Span]) -> Iterator[Span]:
    """`spans`, which are in order, and whatever else it takes to cover `target`."""
    for whole in target.spans:
        top = whole.start
        for span in filter(whole.overlaps, spans):
            if span.start > top:
                yield Span(whole.site, top, span.start)
            yield span
            top = span.stop
        if top < whole.stop:
            yield Span(whole.site, top, whole.stop)
