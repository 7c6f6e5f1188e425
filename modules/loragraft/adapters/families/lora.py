"""LoRA, LoCon, rsLoRA and DyLoRA: s · up · down, with an optional Tucker core between."""

from loragraft.adapters.families import shapes
from loragraft.adapters.keys import Group
from loragraft.adapters.source import Source
from loragraft.deltas import Delta, LowRank


def check(group: Group, shape: shapes.Shape) -> None:
    shapes.need(group, "down", "up")
    if "mid" in group:
        rows, rank = shapes.matrix(group, "up")
        size = shapes.tucker(group, "mid", (rank, rows), shapes.matrix(group, "down"))
    else:
        size = shapes.product(group, "up", "down")
    shapes.fit(size, shape)


def build(source: Source) -> Delta:
    scale = source.scale(source.group.shape("down")[0])
    up = source.matrix("up")
    down = source.with_core("mid", "down")
    bias = source.vector("up_bias") * scale if "up_bias" in source else None
    if source.any_zero("up", "down", "mid"):
        return Delta(bias=bias)
    return Delta((LowRank(up, down, scale=scale),), bias)
