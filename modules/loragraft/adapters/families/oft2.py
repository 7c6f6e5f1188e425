"""OFTv2, as PEFT and OneTrainer write it: blocks of input channels are rotated."""

import math

import torch
from torch import Tensor

from loragraft.adapters.families import Misfit, oft, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import BlockDiagonal, Delta, Relative
from loragraft.files.header import refusal

MAX_SERIES_TERMS = 32


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    if "oft_R" in group and "oft_embedding_R" in group:
        raise Misfit("it holds both oft_R and oft_embedding_R")
    count, entries = shapes.matrix(group, _role(group))
    size, cols = _block_size(entries), math.prod(shape[1:])
    if size * (size - 1) // 2 != entries or cols % size or count not in (1, cols // size):
        raise Misfit(f"shape mismatch: {count} triangles of {entries} do not tile the layer's {cols} inputs")


def build(values: GroupValues) -> Delta:
    role = _role(values.group)
    triangles = values.matrix(role).float()
    size = _block_size(triangles.shape[1])
    if values.any_zero(role):
        return Delta()
    if "scaled_oft" in values:
        triangles = triangles / (2 * math.sqrt(size - 1))
    offsets = _offsets(values, _skew(triangles, size)).expand(values.size[1] // size, -1, -1)
    # A linear layer turns its input, which is W·Rᵀ. An embedding turns its output, and OneTrainer's
    # convolutions their weight: both are W·R.
    by_onetrainer = "scaled_oft" in values or values.group.module.startswith("lora_")
    as_it_is = role == "oft_embedding_R" or (by_onetrainer and len(values.shape) > 2)
    blocks = offsets if as_it_is else offsets.mT
    return Delta((Relative(values.size, right=BlockDiagonal(blocks.contiguous())),))


def _role(group: KeyGroup) -> str:
    return "oft_R" if "oft_R" in group else "oft_embedding_R"


def _block_size(entries: int) -> int:
    return (1 + math.isqrt(1 + 8 * entries)) // 2


def _skew(triangles: Tensor, size: int) -> Tensor:
    upper = triangles.new_zeros(triangles.shape[0], size, size)
    if not upper.is_meta:
        rows, cols = torch.triu_indices(size, size, 1, device=upper.device)
        upper[:, rows, cols] = triangles
    return upper - upper.mT


def _offsets(values: GroupValues, skew: Tensor) -> Tensor:
    """R − I: by default PEFT's series 2Q + 2Q² + 2Q³ + Q⁴; else the exact transform, which turns the other way."""
    config = values.config
    if config and config.flag("coft"):
        bound = (config.number("eps") or 6e-5) / math.sqrt(skew.shape[0])
        skew = skew * (bound / torch.linalg.matrix_norm(skew, keepdim=True)).clamp(max=1)
    if config and not config.flag("use_cayley_neumann", default=True):
        return oft.cayley_offsets(-skew)
    count = int((config.number("num_cayley_neumann_terms") if config else None) or 5)
    if count > MAX_SERIES_TERMS:
        raise refusal(values.path, f"num_cayley_neumann_terms is {count}; the limit is {MAX_SERIES_TERMS}")
    total, power = torch.zeros_like(skew), skew
    for weight in _series(count):
        total, power = total + weight * power, power @ skew
    return total


def _series(count: int) -> list[int]:
    """The weights of Q, Q², ... as PEFT 0.22 sums them; it reads three terms as four."""
    return [2] * max(count - 1, 0) if count < 3 else [2] * max(count - 2, 2) + [1]
