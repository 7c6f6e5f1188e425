"""GLoRA: s · (W · a1 · a2 + b1 · b2). The older layout numbers each pair the other way round."""

import math

import torch

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, LowRank


def _layout(group: KeyGroup, shape: shapes.Shape) -> tuple[str, str, str, str]:
    """The roles in the order in which they are multiplied."""
    shapes.need(group, "a1", "a2", "b1", "b2")
    newer = shapes.matrix(group, "a1")[0] == shape[1] and shapes.matrix(group, "b1")[0] == shape[0]
    return ("a1", "a2", "b1", "b2") if newer else ("a2", "a1", "b2", "b1")


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    if len(shape) < 2:
        raise Misfit(f"shape mismatch: GLoRA needs a matrix, and the layer is {list(shape)}")
    mix_up, mix_down, up, down = _layout(group, shape)
    if "bm" in group:
        rows, rank = shapes.matrix(group, up)
        shapes.fit(shapes.tucker(group, "bm", (rank, rows), shapes.matrix(group, down)), shape)
    else:
        shapes.fit(shapes.product(group, up, down), shape)
    shapes.fit(shapes.product(group, mix_up, mix_down), (shape[1], shape[1]))


def build(values: GroupValues) -> Delta:
    mix_up, mix_down, up, down = _layout(values.group, values.shape)
    scale = values.scale(values.group.shape(down)[0])
    added = LowRank(values.matrix(up), values.with_core("bm", down), scale=scale)
    mixing = LowRank(values.matrix(mix_up).float(), values.matrix(mix_down).float())
    terms = [] if values.any_zero(up, down) else [added]
    if not values.any_zero(mix_up, mix_down):
        terms.append(_through_weight(values, mixing).scaled(scale))
    return Delta(tuple(terms))


def _through_weight(values: GroupValues, mixing: LowRank) -> LowRank:
    """W · mixing, where `mixing` acts on a convolution's channels at each place of its kernel."""
    kernel, weight = math.prod(values.shape[2:]), values.weight()
    up = torch.einsum("oik,ir->ork", weight.unflatten(1, (-1, kernel)), mixing.up.to(weight.device))
    down = torch.einsum("ri,kl->rkil", mixing.down, torch.eye(kernel, device=mixing.device))
    return LowRank(up.flatten(1).to(mixing.device), down.reshape(-1, values.size[1]))
