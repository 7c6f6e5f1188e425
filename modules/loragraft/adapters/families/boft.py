"""BOFT: stages of block rotations, each over the output rows in another butterfly order."""

import functools

import torch
from torch import Tensor

from loragraft.adapters.families import Misfit, oft, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import BlockDiagonal, Chain, Delta, Term


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    stages, *blocks = group.shape("oft_blocks")
    oft.check_blocks(group, tuple(blocks), shape)
    if "oft_diag" in group or blocks[1] % 2 or stages > 32 or blocks[0] % 2 ** (stages - 1):
        raise Misfit(f"shape mismatch: {stages} stages of {blocks} make no butterfly")


def build(values: GroupValues) -> Delta:
    stages = [_stage(index, blocks) for index, blocks in enumerate(oft.rotations(values))]
    return oft.rescaled(values, None if values.any_zero("oft_blocks") else functools.reduce(Chain, stages))


def _stage(index: int, blocks: Tensor) -> Term:
    rows, stride = blocks.shape[0] * blocks.shape[1], 2**index * blocks.shape[1] // 2
    order = torch.arange(rows, device="cpu").view(-1, 2, stride).mT.flatten()
    back = order.argsort()
    return BlockDiagonal(blocks).select(back, back)
