"""DoRA: W + Δ is normalised along one axis, then given the file's magnitudes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from loragraft.adapters.families import MAGNITUDES, Misfit, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, Diagonal, Relative

_EPSILON = torch.finfo(torch.float32).eps
_BAND = 1 << 23


def role_in(group: KeyGroup) -> str | None:
    return next((role for role in MAGNITUDES if role in group), None)


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    if all(role in group for role in MAGNITUDES):
        raise Misfit("it holds two DoRA magnitudes")
    if role := role_in(group):
        if len(shape) < 2:
            raise Misfit(f"shape mismatch: DoRA needs a matrix, and the layer is {list(shape)}")
        shapes.fit_vector(group, role, shape[_axis(group, role, shape)])


def _axis(group: KeyGroup, role: str, shape: shapes.Shape) -> int:
    """0 for a magnitude per output row, 1 for one per input channel."""
    if role == "magnitude":
        return int("embedding_up" in group)  # PEFT works on the transposed table
    given = group.shape(role)
    if len(given) < 2:
        return int(math.prod(given) != shape[0])
    return int(given[0] == 1 and math.prod(given) == shape[1])


def decompose(values: GroupValues, blocks: Sequence[tuple[GroupValues, Delta]]) -> list[Delta]:
    """Each block's change under the magnitudes of `values`, whose rows are the blocks' in order.

    g·(W + Δ) − W = (g − 1)·W + g·Δ, so Δ keeps its form and W is not needed again.
    """
    role = role_in(values.group) or ""
    axis, magnitudes = _axis(values.group, role, values.shape), values.vector(role)
    squares = [_squared_norms(block, delta, axis).to(magnitudes.device) for block, delta in blocks]
    if axis == 0:
        gains = (magnitudes / (torch.cat(squares).sqrt() + _EPSILON)).split([len(each) for each in squares])
    else:
        shared = magnitudes / (torch.stack(squares).sum(0).sqrt() + _EPSILON)
        gains = (shared.repeat_interleave(math.prod(values.shape[2:])),) * len(blocks)
    return [_gained(block, delta, axis, gain) for (block, delta), gain in zip(blocks, gains, strict=True)]


def _squared_norms(values: GroupValues, delta: Delta, axis: int) -> Tensor:
    weight = values.weight()
    if weight.is_meta:
        return weight.new_empty(values.shape[axis])
    terms, step = [term.to(weight.device) for term in delta.terms], max(_BAND // weight.shape[1], 1)
    squares = []
    for top in range(0, weight.shape[0], step):  # in bands, so that no second copy of the layer is made
        rows = slice(top, top + step)
        band = sum((term.select(rows).dense() for term in terms), weight[rows])
        squares.append(torch.linalg.vector_norm(band, dim=1 - axis).square())
    return torch.cat(squares) if axis == 0 else torch.stack(squares).sum(0).view(values.shape[1], -1).sum(1)


def _gained(values: GroupValues, delta: Delta, axis: int, gains: Tensor) -> Delta:
    offsets = Diagonal(gains - 1)
    if axis == 0:
        return Delta(
            (*(term.gained(rows=gains) for term in delta.terms), Relative(values.size, left=offsets)), delta.bias
        )
    return Delta((*(term.gained(cols=gains) for term in delta.terms), Relative(values.size, right=offsets)), delta.bias)
