"""A stack of adapters in the form that a fold needs: two low-rank factors, row or column gains, and a bias."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from loragraft.deltas import Diagonal, LowRank, Relative, Term
from loragraft.layers.nunchaku.packing import TILE
from loragraft.routes.stack import Stack

MAX_RANK = 1024
"""The kernels' limit (`MAX_RANK` in lora.cuh). Nothing checks it there: past it they return garbage."""


def fold_cost(size: tuple[int, int], terms: Sequence[Term], free_ranks: int) -> float | None:
    """The share of a W4A4 layer's time that these terms add, or None if they can't be folded."""
    low_rank = [term for term in terms if isinstance(term, LowRank)]
    others = [term for term in terms if not isinstance(term, LowRank)]
    if any(term.shape != size for term in terms) or sum(term.rank for term in low_rank) > free_ranks:
        return None
    if others and not _are_gains(others):
        return None
    # The channel multiplies in 16 bits, at about a quarter of the 4-bit product's rate.
    return 4 * sum(term.flops for term in low_rank) / (size[0] * size[1])


def negates_inputs(terms: Sequence[Term]) -> bool:
    """Whether a column's gain is negative at strength 1. A layer with unsigned inputs can't fold that."""
    changes = [
        term.right.values.float() * (term.right.scale * term.scale)
        for term in terms
        if isinstance(term, Relative) and isinstance(term.right, Diagonal) and not term.right.values.is_meta
    ]
    return bool(changes) and bool((torch.stack(changes).sum(0) < -1).any())


def _are_gains(terms: Sequence[Term]) -> bool:
    """Whether W plus these terms is W with its rows, or its columns, rescaled. A mix of both sides is neither."""
    gains = [term for term in terms if isinstance(term, Relative) and term.is_gain]
    one_sided = all(t.right is None for t in gains) or all(t.left is None and t.right is not None for t in gains)
    return len(gains) == len(terms) and one_sided


class StackFactors:
    """One layer's stack as factors, gains and a bias at its present strengths. Both fold routes read it.

    Strength is multiplied into `down`, so that a change of strength rewrites only that factor. In a fused QKV layer it
    is the smaller of the two.
    """

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        terms = [(term, slot) for delta, slot in stack.deltas for term in delta.terms]
        self.gains = [(term, slot) for term, slot in terms if isinstance(term, Relative)]
        self.low_rank_terms = [(term, slot) for term, slot in terms if isinstance(term, LowRank) and term.rank]
        rank = sum(term.rank for term, _ in self.low_rank_terms)
        self.padded_rank = math.ceil(rank / TILE) * TILE
        self.is_low_rank = bool(self.low_rank_terms) and not self.gains and not stack.biases

    def up(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The terms' up factors side by side, (out, rank), not yet padded to whole tiles."""
        factors = [
            _scaled(term.up.to(device), _scale_for_up(term.scale, dtype), dtype) for term, _ in self.low_rank_terms
        ]
        return _cat(factors, 1)

    def down(self, device: torch.device, dtype: torch.dtype, unit_strength: bool = False) -> Tensor:
        """The terms' down factors, (rank, in), times their strengths unless `unit_strength` is set."""
        factors = []
        for term, slot in self.low_rank_terms:
            strength = 1 if unit_strength else self._strength(slot)
            scale = term.scale / _scale_for_up(term.scale, dtype) * strength
            factors.append(_scaled(term.down.to(device), scale, dtype))
        return _cat(factors, 0)

    def strengths(self) -> set[float]:
        return {self._strength(slot) for _, slot in self.stack.deltas}

    def gain(self, side: str, device: torch.device) -> Tensor | None:
        """What the base weight's rows ("left") or columns ("right") are multiplied by, in float32."""
        total = None
        for term, slot in self.gains:
            offset = _offset(term, side)
            if offset is not None:
                change = offset.values.to(device, torch.float32) * (offset.scale * term.scale * self._strength(slot))
                total = change + (1 if total is None else total)
        return total

    def bias(self, device: torch.device) -> Tensor | None:
        """The change of the bias, in float32."""
        changes = [
            delta.bias.to(device, torch.float32) * self._strength(slot)
            for delta, slot in self.stack.deltas
            if delta.bias is not None
        ]
        return sum(changes[1:], changes[0]) if changes else None

    def _strength(self, slot: int) -> float:
        return float(self.stack.strengths.values[slot])


def _offset(term: Relative, side: str) -> Diagonal | None:
    if term.left is None and term.right is None:  # a multiple of the whole weight
        return Diagonal(torch.ones(term.shape[0])) if side == "left" else None
    offset = term.left if side == "left" else term.right
    return cast("Diagonal | None", offset)  # `fold_cost` admits no other kind


def _cat(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def _scaled(factor: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """The scaled factor in `dtype`, rounded only once: torch multiplies 16-bit tensors by a number in float32."""
    if scale == 1:
        return factor.to(dtype)
    return factor * scale if factor.dtype == dtype else (factor.float() * scale).to(dtype)


def _scale_for_up(scale: float, dtype: torch.dtype) -> float:
    """The part of a term's scale that goes into `up`. float16 has little range, so there the factors share it."""
    return 2.0 ** (math.frexp(scale)[1] // 2) if dtype == torch.float16 else 1.0
