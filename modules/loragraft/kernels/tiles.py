"""Triton functions that the kernels share: reading and decoding a tile of SDNQ's codes, and low-rank products.

A run is a stretch of columns that share a scale. Runs of 1 fit any shape; longer ones need rows of whole 32-bit words.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl


@triton.jit
def spread(values, RUN: tl.constexpr):
    """Repeat each column `RUN` times."""
    wide = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], RUN))
    return tl.reshape(wide, (values.shape[0], values.shape[1] * RUN))


@triton.jit
def load_block(matrix, row, column, rows, columns, row_stride, column_stride):
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(matrix + row[:, None] * row_stride + column[None, :] * column_stride, mask=inside, other=0)


@triton.jit
def load_stored(
    codes, scales, zeros, row, first, rows, columns, group, BITS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr
):
    """A tile's words, scales and zeros, for `decode`. With runs of 1, each code has a word of its own."""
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
def decode(word, scale, zero, SIGNED: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):
    """The tile in float32. A word's lowest bits are its first code."""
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


@triton.jit
def add_product(tile, up, down, row, column, rows, columns, rank, down_rank_stride, down_column_stride):
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        left = load_block(up, row, r, rows, rank, rank, 1)
        tile = tl.dot(left, load_block(down, r, column, rank, columns, down_rank_stride, down_column_stride), tile)
    return tile


@triton.jit
def peak_strength(up, strengths, rank):
    """What to take out of the strengths, so that none makes a factor leave float16's range."""
    peak = 1.0
    if up.dtype.element_ty == tl.float16:
        peak = 1e-12
        for start in range(0, rank, 256):
            some = start + tl.arange(0, 256)
            peak = tl.maximum(peak, tl.max(tl.abs(tl.load(strengths + some, mask=some < rank, other=0.0))))
    return peak


@triton.jit
def load_scaled(up, strengths, shrink, row, r, rows, rank):
    """A block of up · diag(strengths) · shrink, in up's dtype."""
    strength = tl.load(strengths + r, mask=r < rank, other=0.0) * shrink
    return (load_block(up, row, r, rows, rank, rank, 1).to(tl.float32) * strength[None, :]).to(up.dtype.element_ty)


@triton.jit
def add_low_rank(tile, up, down, strengths, row, column, rows, columns, rank, down_rank_stride, down_column_stride):
    """tile + up · diag(strengths) · down."""
    peak = peak_strength(up, strengths, rank)
    shrink = 1 / peak
    tile *= shrink
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        left = load_scaled(up, strengths, shrink, row, r, rows, rank)
        tile = tl.dot(left, load_block(down, r, column, rank, columns, down_rank_stride, down_column_stride), tile)
    return tile * peak


@triton.jit
def aligned(field):
    """A rank or an offset from `packing`'s table."""
    return tl.multiple_of(tl.load(field), 16)


@triton.jit
def load_gains(pool, offset, index, size, absent):
    return tl.load(pool + offset + index, mask=(offset >= 0) & (index < size), other=absent).to(tl.float32)
