"""PEFT's LoRA on an embedding, whose factors are those of the transposed table."""

from loragraft.adapters.families import shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, LowRank


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    width, entries = shapes.product(group, "embedding_up", "embedding_down")
    shapes.fit((entries, width), shape)


def build(values: GroupValues) -> Delta:
    up, down = values.matrix("embedding_down").T, values.matrix("embedding_up").T
    scale = values.scale(down.shape[0])
    if values.any_zero("embedding_down", "embedding_up"):
        return Delta()
    return Delta((LowRank(up.contiguous(), down.contiguous(), scale=scale),))
