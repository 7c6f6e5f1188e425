"""Reading and decoding a tile of codes: all that the kernels know of the formats in `codes`.

`load_stored` brings every format into one form: 32-bit words of codes, lowest bits first, and a scale and a zero for
each run. `decode` is separate so that a kernel can work on its terms while the codes arrive.

A run is a stretch of columns that share a scale. Runs of 1 fit any shape; longer ones need rows of whole words.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loragraft.kernels import codes as formats
from loragraft.kernels.gguf_blocks import SHORT_RUNS, load_blocks
from loragraft.kernels.tiles import load_along_rows, load_block, spread

INTEGERS, FLOATS, LEVELS = map(tl.constexpr, (formats.INTEGERS, formats.FLOATS, formats.LEVELS))


class Addressing(NamedTuple):
    """Where a weight's codes and scales lie, for the kernels' arguments."""

    bits: int
    run: int
    """The longest that the kernels may read at once."""
    group: int
    """The columns that share a scale."""
    scale_stride: int
    """From one row's scales to the next's."""


class CodeSizes(NamedTuple):
    """A `StoredWeight`'s codes and scales by their sizes alone, which is all that planning a launch needs of them."""

    format: str
    rows: int
    columns: int
    code_bytes: int
    scale_count: int

    @classmethod
    def of(cls, format: str, rows: int, columns: int, codes: Tensor, scales: Tensor | None) -> "CodeSizes":
        return cls(format, rows, columns, codes.numel(), 0 if scales is None else scales.numel())


def addressing(sizes: CodeSizes) -> Addressing:
    format, rows, columns, code_bytes, scale_count = sizes
    if format in formats.GGUF_FORMATS:
        return Addressing(8, 16 if format in SHORT_RUNS else 32, 0, 0)
    bits = 8 * code_bytes // (rows * columns)
    scale_stride = scale_count // rows
    group = columns // max(scale_stride, 1)
    run = min(group & -group, 32)
    if 8 % bits == 0 and (run < 8 or columns % 16):
        run = 1
    return Addressing(bits, run, group, scale_stride)


@triton.jit
def load_stored(
    codes, scales, zeros, row, first, rows, columns, group, scale_stride,
    FORMAT: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The words, scales and zeros of the tile that starts at column `first`, for `decode`."""
    if FORMAT == INTEGERS or (FORMAT == FLOATS or FORMAT == LEVELS):  # noqa: SIM109 (Triton has no `in`)
        word = _load_words(codes, row.to(tl.int64), first, rows, columns, FORMAT == LEVELS, BITS, WIDTH, RUN)
        in_group = tl.minimum(first + tl.arange(0, WIDTH // RUN) * RUN, columns - 1) // group
        at = (tl.minimum(row, rows - 1) * scale_stride)[:, None] + in_group[None, :]
        scale = tl.full((row.shape[0], WIDTH // RUN), 1.0, tl.float32)
        if scales is not None:
            scale = load_along_rows(scales + at)
        zero = scale
        if zeros is not None:
            zero = load_along_rows(zeros + at)
    else:
        word, scale, zero = load_blocks(codes, row, first, rows, columns, FORMAT, WIDTH, RUN)
    return word, scale, zero


@triton.jit
def decode(
    word, scale, zero, zeros, levels,
    FORMAT: tl.constexpr, BITS: tl.constexpr, EXPONENT: tl.constexpr, RUN: tl.constexpr, PTX: tl.constexpr = False,
):  # fmt: skip
    """The tile in float32. PTX says that NVIDIA's assembly may be used."""
    SIGNED: tl.constexpr = zeros is None and (FORMAT == INTEGERS or (FORMAT == FLOATS or FORMAT == LEVELS))  # noqa: SIM109
    PER_WORD: tl.constexpr = scale.shape[1] * RUN // word.shape[1]
    if SIGNED and (FORMAT == INTEGERS and BITS == 8):  # into offsets from the least value, as narrower codes are
        word ^= -0x7F7F7F80
    if PER_WORD > 1:
        shifted = word[:, :, None] >> (tl.arange(0, PER_WORD) * (32 // PER_WORD))[None, None, :]
        word = tl.reshape(shifted, (word.shape[0], word.shape[1] * PER_WORD))
    if FORMAT == LEVELS and PTX:  # a `tl.load` has a layout of its own, so its result would go through shared memory
        at = levels.to(tl.int64) + ((word & 15) * 4).to(tl.uint32)
        value = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [at], tl.float32, True, 1)
    elif FORMAT == LEVELS:
        value = tl.load(levels + (word & 15)).to(tl.float32)
    elif FORMAT == FLOATS:
        value = _small_float(word, SIGNED, BITS, EXPONENT)
    else:
        # A code in the mantissa of 2²³ converts exactly, and several times as fast as by the conversion unit.
        biased = (word & (2**BITS - 1) | 0x4B000000).to(tl.float32, bitcast=True)
        value = biased - (2.0**23 + SIGNED * 2 ** (BITS - 1))
    value *= spread(scale.to(tl.float32), RUN)
    if not SIGNED:
        value += spread(zero.to(tl.float32), RUN)
    return value


@triton.jit
def _small_float(word, SIGNED: tl.constexpr, BITS: tl.constexpr, EXPONENT: tl.constexpr):
    """Its bits in float32's places are its value but for the exponent's bias, for subnormal codes too.

    Triton's own fp8 types would do for two formats only, and not before Ada.
    """
    SHIFT: tl.constexpr = 23 - (BITS - SIGNED - EXPONENT)
    MAGNITUDE: tl.constexpr = (2 ** (BITS - SIGNED) - 1) * 2**SHIFT
    bits = (word << SHIFT) & MAGNITUDE
    if SIGNED:  # shifting right repeats the sign, which so stays in the top bit
        bits = (word << (32 - BITS) >> (8 - EXPONENT)) & (MAGNITUDE - 2**31)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))


@triton.jit
def _load_words(
    codes, row, first, rows, columns,
    HIGH_FIRST: tl.constexpr, BITS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """With runs of 1, each code has a word of its own."""
    if 8 % BITS != 0:
        word = _load_straddling(codes, row, first, rows, columns, BITS, WIDTH)
    elif RUN > 1:
        PER_WORD: tl.constexpr = 32 // BITS
        per_row, at = columns // PER_WORD, first // PER_WORD + tl.arange(0, WIDTH // PER_WORD)
        word = load_block(codes.to(tl.pointer_type(tl.int32)), row, at, rows, per_row, per_row, 1)
        if HIGH_FIRST:
            word = (word >> 4) & 0x0F0F0F0F | (word & 0x0F0F0F0F) << 4
    else:  # a row may start in the middle of a byte
        column = first + tl.arange(0, WIDTH)
        bit = (row[:, None] * columns + column[None, :]) * BITS
        byte = tl.load(codes + bit // 8, mask=(row[:, None] < rows) & (column[None, :] < columns), other=0)
        word = byte.to(tl.int32) >> (bit % 8 ^ 4 * HIGH_FIRST).to(tl.int32)
    return word


@triton.jit
def _load_straddling(codes, row, first, rows, columns, BITS: tl.constexpr, WIDTH: tl.constexpr):
    """SDNQ's 3, 5, 6 and 7 bits: eight codes take BITS bytes, whose spare high bits make up the last codes.

    A word gets four codes. Past the weight's edges, its last codes are read again.
    """
    eights = columns // 8
    eight = tl.minimum(first // 8 + tl.arange(0, WIDTH // 8), eights - 1)
    at = codes + (tl.minimum(row, rows - 1) * eights * BITS)[:, None] + (eight * BITS)[None, :]
    if BITS == 3:
        three = _bytes(at, 3)
        low, high = three | (three << 21 & 0x07000000), (three >> 11 & 0x0707) | (three << 10 & 0x03030000)
        high |= (three >> 4 & 0x040000) | (three << 3 & 0x04000000)
    elif BITS == 5:
        low, fifth = _bytes(at, 4), _bytes(at + 4, 1)
        high = fifth | (low << 3 & 0x070700) | (low >> 18 & 0x1800) | (fifth << 14 & 0x180000)
        high |= (low << 3 & 0x07000000) | (low >> 3 & 0x10000000) | (fifth << 20 & 0x08000000)
    elif BITS == 6:
        low, high = _with_sixes_fourth(_bytes(at, 3)), _with_sixes_fourth(_bytes(at + 3, 3))
    else:
        low, high = _bytes(at, 4), _bytes(at + 4, 3)
        high |= _top_bits(low) << 27 | _top_bits(high) >> 1 << 24
    return tl.reshape(tl.join(low, high), (row.shape[0], WIDTH // 4))


@triton.jit
def _with_sixes_fourth(three):
    return three | (three << 22 & 0x30000000) | (three << 12 & 0x0C000000) | (three << 2 & 0x03000000)


@triton.jit
def _top_bits(word):
    """Each byte's highest bit, as a 4-bit number in which the first byte counts most."""
    return ((word >> 7 & 0x01010101) * 0x08040201) >> 24 & 15


@triton.jit
def _bytes(at, COUNT: tl.constexpr):
    word = load_along_rows(at).to(tl.int32)
    for index in tl.static_range(1, COUNT):
        word |= load_along_rows(at + index).to(tl.int32) << 8 * index
    return word
