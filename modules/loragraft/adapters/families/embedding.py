"""PEFT's LoRA on an embedding, whose factors are those of the transposed table."""

from loragraft.adapters.families import shapes
from loragraft.adapters.keys import Group
from loragraft.adapters.source import Source
from loragraft.deltas import Delta, LowRank


def check(group: Group, shape: shapes.Shape) -> None:
    width, entries = shapes.product(group, "embedding_up", "embedding_down")
    shapes.fit((entries, width), shape)


def build(source: Source) -> Delta:
    up, down = source.matrix("embedding_down").T, source.matrix("embedding_up").T
    scale = source.scale(down.shape[0])
    if source.any_zero("embedding_down", "embedding_up"):
        return Delta()
    return Delta((LowRank(up.contiguous(), down.contiguous(), scale=scale),))
