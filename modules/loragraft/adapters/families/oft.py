"""OFT: blocks of output rows are rotated, then optionally rescaled."""

import torch
from torch import Tensor

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import BlockDiagonal, Chain, Delta, Diagonal, Relative, Term


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    if "oft_blocks" in group and "oft_diag" in group:
        raise Misfit("it holds both oft_blocks and oft_diag")
    check_blocks(group, group.shape("oft_diag" if "oft_diag" in group else "oft_blocks"), shape)


def check_blocks(group: KeyGroup, blocks: shapes.Shape, shape: shapes.Shape) -> None:
    if len(blocks) != 3 or blocks[1] != blocks[2] or blocks[0] * blocks[1] != shape[0]:
        raise Misfit(f"shape mismatch: blocks of {list(blocks)} do not tile the layer's {shape[0]} rows")
    shapes.fit_vector(group, "rescale", shape[0])


def build(values: GroupValues) -> Delta:
    role = "oft_diag" if "oft_diag" in values else "oft_blocks"
    offsets = _stored_offsets(values) if role == "oft_diag" else rotations(values)
    return rescaled(values, None if values.any_zero(role) else BlockDiagonal(offsets.mT.contiguous()))


def rotations(values: GroupValues) -> Tensor:
    """R − I for each block, by Cayley's transform. Alpha bounds the angle; it is not a scale."""
    blocks = values.read("oft_blocks").float()
    skew = blocks - blocks.mT
    if (bound := values.number("alpha", 0.0) * values.size[0]) > 0:
        skew = skew * (bound / (torch.linalg.vector_norm(skew) + 1e-8)).clamp(max=1)
    return cayley_offsets(skew)


def cayley_offsets(skew: Tensor) -> Tensor:
    """(I + Q)(I − Q)⁻¹ − I = 2(I − Q)⁻¹Q, in a form that loses nothing for small Q."""
    if skew.is_meta:
        return skew
    return torch.linalg.solve_ex(torch.eye(skew.shape[-1], device=skew.device) - skew, 2 * skew)[0]


def rescaled(values: GroupValues, offset: Term | None) -> Delta:
    if "rescale" in values:
        gain = Diagonal(values.vector("rescale") - 1)
        offset = gain if offset is None else Chain(offset, gain)
    return Delta() if offset is None else Delta((Relative(values.size, left=offset),))


def _stored_offsets(values: GroupValues) -> Tensor:
    """Old files hold R − I, which shows in diagonals near 0, or else R itself."""
    blocks = values.read("oft_diag").float()
    if blocks.is_meta or blocks.diagonal(dim1=-2, dim2=-1).mean().abs() < 0.5:
        return blocks
    return blocks - torch.eye(blocks.shape[-1], device=blocks.device)
