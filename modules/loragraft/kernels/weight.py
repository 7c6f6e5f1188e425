"""The Triton kernel that decodes a quantized weight and adds a stack of terms, one tile at a time.

Shapes, ranks, strengths and the number of terms are run-time values. A variant is compiled only for the codes'
layout, the dtype, the alignment and the kinds of term present: None in place of a kind leaves its code out.
Sums are float32 and are rounded once. `packing` describes `pool` and `table`.

A run is a stretch of columns that share a scale or an entry of a Kronecker's w1. Runs of 1 fit any shape.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from loragraft.kernels.packing import ENTRY_SIZE

ENTRY = tl.constexpr(ENTRY_SIZE)


@triton.jit
def _spread(values, RUN: tl.constexpr):
    """Repeat each column `RUN` times."""
    wide = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], RUN))
    return tl.reshape(wide, (values.shape[0], values.shape[1] * RUN))


@triton.jit
def _load_block(matrix, row, column, rows, columns, row_stride, column_stride):
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(matrix + row[:, None] * row_stride + column[None, :] * column_stride, mask=inside, other=0)


@triton.jit
def _load_codes(codes, row, first, rows, columns, BITS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr):
    """The tile's codes as int32. Of two 4-bit codes in a byte, the low half comes first."""
    column, row = first + tl.arange(0, WIDTH), row.to(tl.int64)
    if BITS == 8:
        return _load_block(codes, row, column, rows, columns, columns, 1).to(tl.int32)
    elif RUN > 1:
        pair = first // 2 + tl.arange(0, WIDTH // 2)
        byte = _load_block(codes, row, pair, rows, columns // 2, columns // 2, 1).to(tl.int32)
        return tl.interleave(byte & 15, byte >> 4)
    else:  # a row may start in the middle of a byte
        index = row[:, None] * columns + column[None, :]
        byte = tl.load(codes + index // 2, mask=(row[:, None] < rows) & (column[None, :] < columns), other=0)
        return (byte.to(tl.int32) >> (index % 2 * 4).to(tl.int32)) & 15


@triton.jit
def _decode(
    codes, scales, zeros, row, first, rows, columns, group, BITS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr
):
    code = _load_codes(codes, row, first, rows, columns, BITS, WIDTH, RUN)
    if BITS == 4 and zeros is None:  # signed codes are packed as offsets from -8
        code -= 8
    # Adding to the mantissa of 1.5 · 2²³ converts exactly, and several times as fast as the conversion unit.
    value = (code + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    groups, in_group = columns // group, (first + tl.arange(0, WIDTH // RUN) * RUN) // group
    value *= _spread(_load_block(scales, row, in_group, rows, groups, groups, 1).to(tl.float32), RUN)
    if zeros is not None:
        value += _spread(_load_block(zeros, row, in_group, rows, groups, groups, 1).to(tl.float32), RUN)
    return value


@triton.jit
def _add_product(tile, up, down, row, column, rows, columns, rank, down_rank_stride, down_column_stride):
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        left = _load_block(up, row, r, rows, rank, rank, 1)
        tile = tl.dot(left, _load_block(down, r, column, rank, columns, down_rank_stride, down_column_stride), tile)
    return tile


@triton.jit
def add_low_rank(tile, up, down, strengths, row, column, rows, columns, rank, down_rank_stride, down_column_stride):
    """tile + up · diag(strengths) · down."""
    peak = 1.0
    if up.dtype.element_ty == tl.float16:  # up · strength could leave its range, so the largest is taken out
        peak = 1e-12
        for start in range(0, rank, 256):
            some = start + tl.arange(0, 256)
            peak = tl.maximum(peak, tl.max(tl.abs(tl.load(strengths + some, mask=some < rank, other=0.0))))
    shrink = 1 / peak
    tile *= shrink
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        strength = tl.load(strengths + r, mask=r < rank, other=0.0) * shrink
        left = _load_block(up, row, r, rows, rank, rank, 1).to(tl.float32) * strength[None, :]
        right = _load_block(down, r, column, rank, columns, down_rank_stride, down_column_stride)
        tile = tl.dot(left.to(right.dtype), right, tile)
    return tile * peak


@triton.jit
def _aligned(field):
    return tl.multiple_of(tl.load(field), 16)


@triton.jit
def _gains(pool, field, index, size, absent):
    offset = _aligned(field)
    return tl.load(pool + offset + index, mask=(offset >= 0) & (index < size), other=absent).to(tl.float32)


@triton.jit
def _source(table, field, index, size):
    """The positions of a Kronecker product that a layer's rows or columns show."""
    index = tl.minimum(index, size - 1)
    listed = tl.load(field + 1)
    return tl.where(listed >= 0, tl.load(table + listed + index, mask=listed >= 0, other=0), tl.load(field) + index)


@triton.jit
def _total_gain(pool, entries, strengths, count, row, column, rows, columns):
    by_row, by_column = tl.full(row.shape, 1.0, tl.float32), tl.full(column.shape, 0.0, tl.float32)
    for term in range(count):
        entry = entries + term * ENTRY
        strength = tl.load(strengths + tl.load(entry))
        by_row += strength * _gains(pool, entry + 1, row, rows, 0.0)
        by_column += strength * _gains(pool, entry + 2, column, columns, 0.0)
    return by_row[:, None] + by_column[None, :]


@triton.jit
def _hadamard(pool, entry, strengths, row, column, rows, columns):
    rank = _aligned(entry + 1)
    one = tl.full((row.shape[0], column.shape[0]), 0.0, tl.float32)
    two = one
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        up_one = _load_block(pool + _aligned(entry + 2), row, r, rows, rank, rank, 1)
        down_one = _load_block(pool + _aligned(entry + 3), r, column, rank, columns, columns, 1)
        up_two = _load_block(pool + _aligned(entry + 4), row, r, rows, rank, rank, 1)
        down_two = _load_block(pool + _aligned(entry + 5), r, column, rank, columns, columns, 1)
        one, two = tl.dot(up_one, down_one, one), tl.dot(up_two, down_two, two)
    return tl.load(strengths + tl.load(entry)) * one * two


@triton.jit
def _kronecker(
    pool, table, entry, strengths, row, first, rows, columns,
    FACTORED: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    column = first + tl.arange(0, WIDTH)
    height, width = tl.load(entry + 9), tl.multiple_of(tl.load(entry + 10), RUN)
    source_row = _source(table, entry + 3, row, rows)
    if RUN == 1:
        source_run = _source(table, entry + 5, column, columns)
        within = source_run % width
    else:
        shift = tl.load(entry + 5)
        source_run = shift + tl.minimum(first + tl.arange(0, WIDTH // RUN) * RUN, columns - RUN)
        within = tl.max_contiguous(tl.multiple_of((shift + column) % width, RUN), RUN)
    w1 = pool + _aligned(entry + 7) + (source_row // height * tl.load(entry + 8))[:, None]
    outer = tl.load(w1 + (source_run // width)[None, :]).to(tl.float32)
    w2 = pool + _aligned(entry + 11)
    if FACTORED:
        down, rank = pool + _aligned(entry + 12), _aligned(entry + 13)
        inner = tl.full((row.shape[0], WIDTH), 0.0, tl.float32)
        inner = _add_product(inner, w2, down, source_row % height, within, height, width, rank, width, 1)
    else:
        inner = tl.load(w2 + (source_row % height * width)[:, None] + within[None, :]).to(tl.float32)
    by_row = tl.load(strengths + tl.load(entry)) * _gains(pool, entry + 1, row, rows, 1.0)
    return _spread(outer * by_row[:, None], RUN) * (inner * _gains(pool, entry + 2, column, columns, 1.0)[None, :])


@triton.jit(do_not_specialize=["rows", "group", "hadamards", "kroneckers", "factored", "gains"])
def adapted_weight(
    out, codes, scales, zeros, rows, columns, group,
    svd_up, svd_down, svd_rank, svd_rank_stride, svd_column_stride,
    up, down, rank_strengths, rank,
    pool, table, strengths, hadamards, kroneckers, factored, gains,
    BITS: tl.constexpr, RUN: tl.constexpr, KRONECKER_RUN: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """out = (codes · scales + zeros + svd_up · svd_down) ⊙ (1 + Σ gains) + Σ terms."""
    first = tl.program_id(0) * WIDTH
    column = first + tl.arange(0, WIDTH)
    row = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    # Products come first: their loops then keep no decoded weights in registers.
    tile = tl.full((HEIGHT, WIDTH), 0.0, tl.float32)
    if up is not None:
        tile = add_low_rank(tile, up, down, rank_strengths, row, column, rows, columns, rank, columns, 1)
    if svd_up is not None and gains is None:
        tile = _add_product(
            tile, svd_up, svd_down, row, column, rows, columns, svd_rank, svd_rank_stride, svd_column_stride
        )
    entry = table
    if hadamards is not None:
        for _ in range(hadamards):
            tile += _hadamard(pool, entry, strengths, row, column, rows, columns)
            entry += ENTRY
    if kroneckers is not None:
        for _ in range(kroneckers):
            tile += _kronecker(pool, table, entry, strengths, row, first, rows, columns, False, WIDTH, KRONECKER_RUN)
            entry += ENTRY
    if factored is not None:
        for _ in range(factored):
            tile += _kronecker(pool, table, entry, strengths, row, first, rows, columns, True, WIDTH, KRONECKER_RUN)
            entry += ENTRY
    base = _decode(codes, scales, zeros, row, first, rows, columns, group, BITS, WIDTH, RUN)
    if gains is not None:
        if svd_up is not None:
            base = _add_product(
                base, svd_up, svd_down, row, column, rows, columns, svd_rank, svd_rank_stride, svd_column_stride
            )
        base *= _total_gain(pool, entry, strengths, gains, row, column, rows, columns)
    at = out + row[:, None].to(tl.int64) * columns + column[None, :]
    tl.store(at, (base + tile).to(out.dtype.element_ty), mask=(row[:, None] < rows) & (column[None, :] < columns))
