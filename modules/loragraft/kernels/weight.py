"""The Triton kernel that decodes a quantized weight and adds a stack of terms, one tile at a time.

It takes any stack; `strips` is faster for short ones. Shapes, ranks, strengths and the number of terms are run-time
values. A variant is compiled only for the codes' layout, the dtype, the alignment and the kinds of term present: None
in place of a kind leaves its code out.
Sums are float32 and are rounded once. `packing` describes `factors` and `table`.

A run is a stretch of columns that share a scale or an entry of a Kronecker's w1. Runs of 1 fit any shape.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from loragraft.kernels.decoders import decode, load_stored
from loragraft.kernels.packing import ENTRY_SIZE
from loragraft.kernels.rotation import rotate
from loragraft.kernels.tiles import (
    add_low_rank,
    add_product,
    aligned,
    load_block,
    load_gains,
    spread,
)

ENTRY = tl.constexpr(ENTRY_SIZE)


@triton.jit
def _source(table, field, index, size):
    """The positions of a Kronecker product that a layer's rows or columns show."""
    index = tl.minimum(index, size - 1)
    listed = tl.load(field + 1)
    return tl.where(listed >= 0, tl.load(table + listed + index, mask=listed >= 0, other=0), tl.load(field) + index)


@triton.jit
def _total_gain(factors, entries, strengths, count, row, column, rows, columns):
    by_row, by_column = tl.full(row.shape, 1.0, tl.float32), tl.full(column.shape, 0.0, tl.float32)
    for term in range(count):
        entry = entries + term * ENTRY
        strength = tl.load(strengths + tl.load(entry))
        by_row += strength * load_gains(factors, aligned(entry + 1), row, rows, 0.0)
        by_column += strength * load_gains(factors, aligned(entry + 2), column, columns, 0.0)
    return by_row[:, None] + by_column[None, :]


@triton.jit
def _hadamard(factors, entry, strengths, row, column, rows, columns):
    rank = aligned(entry + 1)
    one = tl.full((row.shape[0], column.shape[0]), 0.0, tl.float32)
    two = one
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        up_one = load_block(factors + aligned(entry + 2), row, r, rows, rank, rank, 1)
        down_one = load_block(factors + aligned(entry + 3), r, column, rank, columns, columns, 1)
        up_two = load_block(factors + aligned(entry + 4), row, r, rows, rank, rank, 1)
        down_two = load_block(factors + aligned(entry + 5), r, column, rank, columns, columns, 1)
        one, two = tl.dot(up_one, down_one, one), tl.dot(up_two, down_two, two)
    return tl.load(strengths + tl.load(entry)) * one * two


@triton.jit
def _kronecker(
    factors, table, entry, strengths, row, first, rows, columns,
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
    w1 = factors + aligned(entry + 7) + (source_row // height * tl.load(entry + 8))[:, None]
    outer = tl.load(w1 + (source_run // width)[None, :]).to(tl.float32)
    w2 = factors + aligned(entry + 11)
    if FACTORED:
        down, rank = factors + aligned(entry + 12), aligned(entry + 13)
        inner = tl.full((row.shape[0], WIDTH), 0.0, tl.float32)
        inner = add_product(inner, w2, down, source_row % height, within, height, width, rank, rank, width, 1)
    else:
        inner = tl.load(w2 + (source_row % height * width)[:, None] + within[None, :]).to(tl.float32)
    by_row = tl.load(strengths + tl.load(entry)) * load_gains(factors, aligned(entry + 1), row, rows, 1.0)
    return spread(outer * by_row[:, None], RUN) * (
        inner * load_gains(factors, aligned(entry + 2), column, columns, 1.0)[None, :]
    )


@triton.jit(
    do_not_specialize=["rows", "group", "scale_stride", "hadamards", "kroneckers", "factored", "gains", "first_gain"]
)
def adapted_weight(
    out, codes, scales, zeros, levels, svd_up, svd_down, up, down, rank_strengths, factors, table, strengths,
    group, scale_stride, rows, columns, svd_rank, svd_rank_stride, svd_column_stride, rank,
    hadamards, kroneckers, factored, gains, first_gain,
    FORMAT: tl.constexpr, BITS: tl.constexpr, EXPONENT: tl.constexpr, RUN: tl.constexpr,
    ROTATION: tl.constexpr, KRONECKER_RUN: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """out = rotate(decoded codes + svd_up · svd_down) ⊙ (1 + Σ gains) + Σ terms."""
    first = tl.program_id(0) * WIDTH
    column = first + tl.arange(0, WIDTH)
    row = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    word, scale, zero = load_stored(
        codes, scales, zeros, row, first, rows, columns, group, scale_stride, FORMAT, BITS, WIDTH, RUN
    )
    # Where they can be, the codes are decoded last: they arrive meanwhile, and packed they take few registers.
    DECODE_FIRST: tl.constexpr = ROTATION > 0 or (gains is not None and svd_up is not None)
    tile = tl.full((HEIGHT, WIDTH), 0.0, tl.float32)
    if DECODE_FIRST:
        tile = decode(word, scale, zero, zeros, levels, FORMAT, BITS, EXPONENT, RUN)
    if svd_up is not None:
        tile = add_product(
            tile, svd_up, svd_down, row, column, rows, columns, svd_rank, svd_rank, svd_rank_stride, svd_column_stride
        )
    if ROTATION > 0:
        tile = rotate(tile, out.dtype.element_ty, ROTATION)
    if DECODE_FIRST and gains is not None:
        tile *= _total_gain(factors, table + first_gain * ENTRY, strengths, gains, row, column, rows, columns)
    if up is not None:
        tile = add_low_rank(tile, up, down, rank_strengths, row, column, rows, columns, rank, rank, columns, 1)
    entry = table
    if hadamards is not None:
        for _ in range(hadamards):
            tile += _hadamard(factors, entry, strengths, row, column, rows, columns)
            entry += ENTRY
    if kroneckers is not None:
        for _ in range(kroneckers):
            tile += _kronecker(factors, table, entry, strengths, row, first, rows, columns, False, WIDTH, KRONECKER_RUN)
            entry += ENTRY
    if factored is not None:
        for _ in range(factored):
            tile += _kronecker(factors, table, entry, strengths, row, first, rows, columns, True, WIDTH, KRONECKER_RUN)
            entry += ENTRY
    if not DECODE_FIRST:
        base = decode(word, scale, zero, zeros, levels, FORMAT, BITS, EXPONENT, RUN)
        if gains is not None:
            base *= _total_gain(factors, table + first_gain * ENTRY, strengths, gains, row, column, rows, columns)
        tile += base
    at = out + row[:, None].to(tl.int64) * columns + column[None, :]
    tl.store(at, tile.to(out.dtype.element_ty), mask=(row[:, None] < rows) & (column[None, :] < columns))
