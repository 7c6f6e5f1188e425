"""Low-rank factors in 8 bits: twice the rank in the memory of 16-bit ones."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas.term import LowRank, Term

LEAST_GAIN = 2.0**-14
"""The smallest normal float16: a smaller gain would lose precision."""


@dataclass(frozen=True, eq=False)
class PackedLowRank(Term):
    """up (out, r) · diag(gains) · down (r, in), with int8 factors.

    The codes are read as small fractions, and the gains are at most 1 and exact in both 16-bit types, so that the
    product neither overflows nor is rounded further, whatever the layer computes in.
    """

    up: Tensor
    down: Tensor
    gains: Tensor
    parts = ("up", "down", "gains")

    @classmethod
    def of(cls, factors: LowRank) -> PackedLowRank:
        """From non-zero factors, with one step for each column of `up` and each row of `down`."""
        up, down = factors.up.float(), factors.down.float()
        up_steps = up.abs().amax(0).clamp_min(1e-30) / 127
        sizes = up_steps * down.abs().amax(1) / 127
        peak = 2.0 ** math.frexp(float(sizes.max()))[1]
        gains = (sizes / peak * (1 + 2**-7)).clamp(LEAST_GAIN, 1).to(torch.bfloat16).float()  # rounded up: no clipping
        down_steps = gains * peak / up_steps
        codes = [(up / up_steps).round_().to(torch.int8), (down / down_steps[:, None]).round_().to(torch.int8)]
        return cls(codes[0], codes[1], gains, scale=factors.scale * peak / math.prod(_units(factors.shape[1])))

    @staticmethod
    def rank_within(rank: int, shape: tuple[int, int]) -> int:
        """The most that fits in the memory of 16-bit factors of `rank`, float32 gains included."""
        most = 2 * rank * sum(shape) // (sum(shape) + 4)
        return most if most < 256 else most // 8 * 8  # large products are much faster on aligned sizes

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def max_rank(self) -> int:
        return self.down.shape[0]

    @property
    def flops(self) -> int:
        return self.max_rank * sum(self.shape)

    def product(self, x: Tensor) -> Tensor:
        up, down = self._fractions(x.dtype)
        return functional.linear(functional.linear(x, down) * self.gains.to(x.dtype), up)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        up, down = self._fractions(dtype)
        return (up * self.gains.to(dtype)) @ down

    def transposed(self) -> PackedLowRank:
        change = math.prod(_units(self.shape[1])) / math.prod(_units(self.shape[0]))
        return PackedLowRank(self.down.T, self.up.T, self.gains, scale=self.scale * change)

    def as_low_rank(self) -> LowRank:
        up, down = self._fractions(torch.float32)
        return LowRank(up * self.gains, down, scale=self.scale)

    def balanced(self) -> PackedLowRank:
        return self

    def _fractions(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        up_unit, down_unit = _units(self.shape[1])
        return self.up.to(dtype).mul_(up_unit), self.down.to(dtype).mul_(down_unit)


def _units(width: int) -> tuple[float, float]:
    """What a code of 1 stands for in `up` and in `down`: a row of `down` then has a norm below 1."""
    return 2.0**-7, max(LEAST_GAIN, 2.0 ** -(7 + (width.bit_length() + 1) // 2))
