"""LoHa: s · (w1_a · w1_b) ⊙ (w2_a · w2_b), each product with an optional Tucker core."""

from loragraft.adapters.families import shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, Hadamard

_HALVES = (("hada_w1_a", "hada_t1", "hada_w1_b"), ("hada_w2_a", "hada_t2", "hada_w2_b"))


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    for half in _HALVES:
        shapes.fit(shapes.factors(group, *half), shape)


def build(values: GroupValues) -> Delta:
    first, second = (values.factors(*half) for half in _HALVES)
    scale = values.scale(values.group.shape("hada_w1_b")[0])
    if values.any_zero(*_HALVES[0], *_HALVES[1]):
        return Delta()
    return Delta((Hadamard(first, second, scale=scale),))
