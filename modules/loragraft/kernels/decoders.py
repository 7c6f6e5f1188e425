"""Reading and decoding a tile of codes: all that the weight kernels know of the formats in `codes`.

A format has a case in each of `addressing`, `load_stored` and `decode`. Loading and decoding are separate so that a
kernel can work on its terms while the codes arrive.

A run is a stretch of columns that share a scale. Runs of 1 fit any shape; longer ones need rows of whole 32-bit words.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl
from torch import Tensor

from loragraft.kernels.codes import GROUPED_INTEGERS
from loragraft.kernels.tiles import load_block, spread

INTEGERS = tl.constexpr(GROUPED_INTEGERS)


def addressing(format: int, rows: int, columns: int, codes: Tensor, scales: Tensor) -> tuple[int, int, int]:
    """The bits of a code, the columns in a group, and the longest run that the kernels may read at once."""
    if format == GROUPED_INTEGERS:
        bits, group = 8 * codes.numel() // (rows * columns), rows * columns // scales.numel()
        if group % 8 or columns % 16 or codes.data_ptr() % 4:
            return bits, group, 1
        return bits, group, 8 if group % 32 else 32
    raise ValueError(f"no decoder for format {format}")


@triton.jit
def load_stored(
    codes, scales, zeros, row, first, rows, columns, group,
    FORMAT: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The words, scales and zeros of the tile that starts at column `first`, for `decode`."""
    if FORMAT == INTEGERS:
        word, scale, zero = _load_integers(codes, scales, zeros, row, first, rows, columns, group, BITS, WIDTH, RUN)
    return word, scale, zero


@triton.jit
def decode(word, scale, zero, NO_ZEROS: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):
    """The tile in float32."""
    if FORMAT == INTEGERS:
        tile = _decode_integers(word, scale, zero, NO_ZEROS, BITS, RUN)
    return tile


@triton.jit
def _load_integers(
    codes, scales, zeros, row, first, rows, columns, group, BITS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr
):
    """With runs of 1, each code has a word of its own."""
    if RUN > 1:
        PER_WORD: tl.constexpr = 32 // BITS
        per_row, at = columns // PER_WORD, first // PER_WORD + tl.arange(0, WIDTH // PER_WORD)
        word = load_block(codes.to(tl.pointer_type(tl.int32)), row.to(tl.int64), at, rows, per_row, per_row, 1)
    else:  # a row may start in the middle of a byte
        column = first + tl.arange(0, WIDTH)
        bit = (row[:, None].to(tl.int64) * columns + column[None, :]) * BITS
        byte = tl.load(codes + bit // 8, mask=(row[:, None] < rows) & (column[None, :] < columns), other=0)
        word = byte.to(tl.int32) >> (bit % 8).to(tl.int32)
    groups, in_group = columns // group, (first + tl.arange(0, WIDTH // RUN) * RUN) // group
    scale = load_block(scales, row, in_group, rows, groups, groups, 1)
    zero = scale
    if zeros is not None:
        zero = load_block(zeros, row, in_group, rows, groups, groups, 1)
    return word, scale, zero


@triton.jit
def _decode_integers(word, scale, zero, SIGNED: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):
    """A word's lowest bits are its first code."""
    if SIGNED and BITS == 8:  # into offsets from the least value, as signed 4-bit codes are stored
        word ^= -0x7F7F7F80
    if RUN > 1:
        shifted = word[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)[None, None, :]
        word = tl.reshape(shifted, (word.shape[0], word.shape[1] * 32 // BITS))
    # A code in the mantissa of 2²³ converts exactly, and several times as fast as by the conversion unit.
    biased = (word & (2**BITS - 1) | 0x4B000000).to(tl.float32, bitcast=True)
    value = (biased - (2.0**23 + SIGNED * 2 ** (BITS - 1))) * spread(scale.to(tl.float32), RUN)
    if not SIGNED:
        value += spread(zero.to(tl.float32), RUN)
    return value
