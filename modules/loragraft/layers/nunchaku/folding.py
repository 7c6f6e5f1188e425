"""What a stack comes to in a low-rank channel, at its present strengths: two factors, gains and a bias."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from loragraft.deltas import Diagonal, LowRank, Relative, Term
from loragraft.layers.nunchaku.packing import TILE
from loragraft.routes.stack import Stack

MAX_RANK = 1024
"""The kernels have scales for 64 tiles of 16 ranks. Past that they return garbage."""


def fold_cost(size: tuple[int, int], terms: Sequence[Term], free_ranks: int, gains: bool) -> float | None:
    """The share of a W4A4 layer's time that these terms add, or None if they can't be folded."""
    low_rank = [term for term in terms if isinstance(term, LowRank)]
    others = [term for term in terms if not isinstance(term, LowRank)]
    if any(term.shape != size for term in terms) or sum(term.rank for term in low_rank) > free_ranks:
        return None
    if others and not (gains and _are_gains(others)):
        return None
    # The channel multiplies in 16 bits, at about a quarter of the 4-bit product's rate.
    return 4 * sum(term.flops for term in low_rank) / (size[0] * size[1])


def _are_gains(terms: Sequence[Term]) -> bool:
    """Whether W plus these terms is W with its rows, or its columns, rescaled. A mix of both sides is neither."""
    gains = [term for term in terms if isinstance(term, Relative) and term.is_gain]
    one_sided = all(t.right is None for t in gains) or all(t.left is None and t.right is not None for t in gains)
    return len(gains) == len(terms) and one_sided


class Folding:
    """Strength goes into `down`, the smaller factor of a fused layer, so that a change of it leaves `up` alone."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        terms = [(term, slot) for delta, slot in stack.deltas for term in delta.terms]
        self.gains = [(term, slot) for term, slot in terms if isinstance(term, Relative)]
        self.channels = [(term, slot) for term, slot in terms if isinstance(term, LowRank) and term.rank]
        self.rank = -(-sum(term.rank for term, _ in self.channels) // TILE) * TILE
        self.is_low_rank = bool(self.channels) and not self.gains and not stack.biases

    def up(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """(out, rank)."""
        factors = [_scaled(term.up.to(device), _share_of_up(term.scale, dtype), dtype) for term, _ in self.channels]
        return _cat(factors, 1)

    def down(self, device: torch.device, dtype: torch.dtype, at_one: bool = False) -> Tensor:
        """(rank, in); `at_one` leaves the strengths out."""
        factors = []
        for term, slot in self.channels:
            scale = term.scale / _share_of_up(term.scale, dtype) * (1 if at_one else self._strength(slot))
            factors.append(_scaled(term.down.to(device), scale, dtype))
        return _cat(factors, 0)

    def strengths(self) -> set[float]:
        return {self._strength(slot) for _, slot in self.stack.deltas}

    def gain(self, side: str, device: torch.device) -> Tensor | None:
        """What the base weight's rows ("left") or columns ("right") are multiplied by, in float32."""
        total = None
        for term, slot in self.gains:
            if (offset := _offset(term, side)) is not None:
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
    return getattr(term, side)


def _cat(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def _scaled(factor: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Rounded once: torch multiplies 16-bit tensors by a number in float32."""
    if scale == 1:
        return factor.to(dtype)
    return factor * scale if factor.dtype == dtype else (factor.float() * scale).to(dtype)


def _share_of_up(scale: float, dtype: torch.dtype) -> float:
    """float16 has little range, so there each factor takes half of the scale's exponent."""
    return 2.0 ** (math.frexp(scale)[1] // 2) if dtype == torch.float16 else 1.0
