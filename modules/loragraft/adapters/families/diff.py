"""Differences of a weight or a bias, added as they are. They may stand beside any other family."""

from loragraft.adapters.families import shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, Dense


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    if "diff" in group:
        shapes.fit_whole(group, "diff", shape)


def build(values: GroupValues) -> Delta:
    delta = Delta()
    if "diff" in values:
        difference = values.read("diff").reshape(values.size)
        delta = Delta(() if values.any_zero("diff") else (Dense(difference),))
    if "diff_b" in values:
        bias = values.vector("diff_b")
        delta = Delta(delta.terms, None if values.any_zero("diff_b") else bias)
    if "set_bias" in values:
        delta = added(delta, new_bias(values, "set_bias"))
    return delta


def new_bias(values: GroupValues, role: str) -> Delta:
    bias = values.bias()
    return Delta(bias=values.vector(role) - (0 if bias is None else bias))


def added(first: Delta, second: Delta) -> Delta:
    if first.bias is None or second.bias is None:
        return Delta(first.terms + second.terms, second.bias if first.bias is None else first.bias)
    return Delta(first.terms + second.terms, first.bias + second.bias)
