"""LoRA, LoCon, rsLoRA and DyLoRA: s · up · down, with an optional Tucker core between."""

from loragraft.adapters.families import shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, LowRank


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    shapes.need(group, "down", "up")
    if "mid" in group:
        rows, rank = shapes.matrix(group, "up")
        size = shapes.tucker(group, "mid", (rank, rows), shapes.matrix(group, "down"))
    else:
        size = shapes.product(group, "up", "down")
    shapes.fit(size, shape)


def build(values: GroupValues) -> Delta:
    scale = values.scale(values.group.shape("down")[0])
    up = values.matrix("up")
    down = values.with_core("mid", "down")
    bias = values.vector("up_bias") * scale if "up_bias" in values else None
    if values.any_zero("up", "down", "mid"):
        return Delta(bias=bias)
    return Delta((LowRank(up, down, scale=scale),), bias)
