"""Differences of a weight or a bias, added as they are. They may stand beside any other family."""

from loragraft.adapters.families import shapes
from loragraft.adapters.keys import Group
from loragraft.adapters.source import Source
from loragraft.deltas import Delta, Dense


def check(group: Group, shape: shapes.Shape) -> None:
    if "diff" in group:
        shapes.fit_whole(group, "diff", shape)


def build(source: Source) -> Delta:
    delta = Delta()
    if "diff" in source:
        values = source.read("diff").reshape(source.size)
        delta = Delta(() if source.any_zero("diff") else (Dense(values),))
    if "diff_b" in source:
        bias = source.vector("diff_b")
        delta = Delta(delta.terms, None if source.any_zero("diff_b") else bias)
    if "set_bias" in source:
        delta = added(delta, new_bias(source, "set_bias"))
    return delta


def new_bias(source: Source, role: str) -> Delta:
    bias = source.bias()
    return Delta(bias=source.vector(role) - (0 if bias is None else bias))


def added(first: Delta, second: Delta) -> Delta:
    if first.bias is None or second.bias is None:
        return Delta(first.terms + second.terms, second.bias if first.bias is None else first.bias)
    return Delta(first.terms + second.terms, first.bias + second.bias)
