"""LoHa: s · (w1_a · w1_b) ⊙ (w2_a · w2_b), each product with an optional Tucker core."""

from loragraft.adapters.families import shapes
from loragraft.adapters.keys import Group
from loragraft.adapters.source import Source
from loragraft.deltas import Delta, Hadamard

_HALVES = (("hada_w1_a", "hada_t1", "hada_w1_b"), ("hada_w2_a", "hada_t2", "hada_w2_b"))


def check(group: Group, shape: shapes.Shape) -> None:
    for half in _HALVES:
        shapes.fit(shapes.factors(group, *half), shape)


def build(source: Source) -> Delta:
    first, second = (source.factors(*half) for half in _HALVES)
    scale = source.scale(source.group.shape("hada_w1_b")[0])
    if source.any_zero(*_HALVES[0], *_HALVES[1]):
        return Delta()
    return Delta((Hadamard(first, second, scale=scale),))
