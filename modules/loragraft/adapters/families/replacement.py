"""A new weight N in place of W, read as the difference N − W so that a strength can blend it."""

from loragraft.adapters.families import Misfit, diff, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, Dense

_WEIGHTS = ("set_weight", "weight", "scale")


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    roles = [role for role in _WEIGHTS if role in group]
    if len(roles) > 1:
        raise Misfit(f"it holds both {roles[0]} and {roles[1]}")
    for role in roles:
        shapes.fit_whole(group, role, shape)


def build(values: GroupValues) -> Delta:
    new = [values.read(role).reshape(values.size) for role in _WEIGHTS if role in values]
    delta = Delta(tuple(Dense(weight - values.weight().to(weight.device)) for weight in new))
    return diff.added(delta, diff.new_bias(values, "bias")) if "bias" in values else delta
