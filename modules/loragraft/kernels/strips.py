"""`weight`'s kernel for the commonest stacks, whose factors are few enough to stay on the chip.

There a program that makes one tile spends most of its life waiting for memory. Here a program walks along a strip of
tiles: it reads the strip's `up` factors once, and the next tiles' codes and `down` factors arrive while it computes.
Triton prefetches only for a loop with no loop inside, so this takes at most one Hadamard term, one Kronecker term
and one gain.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from loragraft.kernels.decoders import decode, load_stored
from loragraft.kernels.packing import ENTRY_SIZE
from loragraft.kernels.rotation import first_signs, rotate_slice, source_slice
from loragraft.kernels.tiles import aligned, load_block, load_gains, load_scaled, peak_strength

ENTRY = tl.constexpr(ENTRY_SIZE)
SHORTEST_RUN = 16
SHORT = tl.constexpr(32)
"""The most ranks of the weight's own SVD factors, and of a Hadamard term."""
LONG = 64
"""The most ranks of the low-rank terms."""


@triton.jit(do_not_specialize=["rows", "tiles", "steps", "group", "scale_stride"])
def adapted_weight(
    out, codes, scales, zeros, levels, svd_up, svd_down, up, down, rank_strengths, factors, table, strengths,
    group, scale_stride, rows, tiles, steps, svd_rank, svd_rank_stride, svd_column_stride, rank,
    FORMAT: tl.constexpr, BITS: tl.constexpr, EXPONENT: tl.constexpr, RUN: tl.constexpr, ROTATION: tl.constexpr,
    RANKS: tl.constexpr, HADAMARD: tl.constexpr, KRONECKER: tl.constexpr, GAIN: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """A row has `tiles` tiles, and a program makes `steps` of them. `rank` is at most RANKS.

    A tile lies within one column of a Kronecker term's w1. If a rotation's block is wider than a tile, it is the strip.
    """
    columns, start = tiles * WIDTH, tl.program_id(0) * steps
    row = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    short = tl.arange(0, SHORT)
    svd_left = None
    if svd_up is not None:
        svd_left = load_block(svd_up, row, short, rows, svd_rank, svd_rank, 1)
    if ROTATION > 0:
        signs = first_signs(ROTATION).to(out.dtype.element_ty)
        # Zeros, but in a product's layout. Triton then decodes in that layout, and not through shared memory.
        total = tl.dot(tl.full((HEIGHT, WIDTH), 0.0, signs.dtype), signs)
    if ROTATION > WIDTH:
        for part in tl.range(start, start + steps, num_stages=STAGES):
            total += _base(
                codes, scales, zeros, levels, group, scale_stride, row, part * WIDTH, rows, columns,
                svd_left, svd_down, svd_rank, svd_rank_stride, svd_column_stride,
                FORMAT, BITS, EXPONENT, RUN, WIDTH, PTX,
            )  # fmt: skip
    if up is not None:
        r, peak = tl.arange(0, RANKS), peak_strength(up, rank_strengths, rank)
        left = load_scaled(up, rank_strengths, 1 / peak, row, r, rows, rank, rank)
    if HADAMARD:
        hadamard_strength, hadamard_rank = tl.load(strengths + tl.load(table)), aligned(table + 1)
        up_one = load_block(factors + aligned(table + 2), row, short, rows, hadamard_rank, hadamard_rank, 1)
        up_two = load_block(factors + aligned(table + 4), row, short, rows, hadamard_rank, hadamard_rank, 1)
        down_one, down_two = factors + aligned(table + 3), factors + aligned(table + 5)
    if KRONECKER:
        entry = table + HADAMARD * ENTRY
        kronecker_strength = tl.load(strengths + tl.load(entry))
        height, width, inside = tl.load(entry + 9), aligned(entry + 10), tl.minimum(row, rows - 1)
        w1 = factors + aligned(entry + 7) + inside // height * tl.load(entry + 8)
        w2 = factors + aligned(entry + 11) + inside % height * width
    if GAIN:
        entry = table + (HADAMARD + KRONECKER) * ENTRY
        gain_strength, column_gains = tl.load(strengths + tl.load(entry)), aligned(entry + 2)
        by_row = 1 + gain_strength * load_gains(factors, aligned(entry + 1), row, rows, 0.0)
    for step in tl.range(start, tl.minimum(start + steps, tiles), num_stages=STAGES):
        first = step * WIDTH
        column = first + tl.arange(0, WIDTH)
        tile = _base(
            codes, scales, zeros, levels, group, scale_stride, row, source_slice(step, ROTATION) * WIDTH, rows, columns,
            svd_left, svd_down, svd_rank, svd_rank_stride, svd_column_stride, FORMAT, BITS, EXPONENT, RUN, WIDTH, PTX,
        )  # fmt: skip
        if ROTATION > 0:
            tile = rotate_slice(tile, total, step, signs, ROTATION)
        if GAIN:
            tile *= by_row[:, None] + gain_strength * load_gains(factors, column_gains, column, columns, 0.0)[None, :]
        if up is not None:
            tile += peak * tl.dot(left, load_block(down, r, column, rank, columns, columns, 1))
        if HADAMARD:
            one = tl.dot(up_one, load_block(down_one, short, column, hadamard_rank, columns, columns, 1))
            two = tl.dot(up_two, load_block(down_two, short, column, hadamard_rank, columns, columns, 1))
            tile += hadamard_strength * one * two
        if KRONECKER:
            outer = kronecker_strength * tl.load(w1 + first // width).to(tl.float32)
            within = tl.multiple_of(first % width, WIDTH) + tl.arange(0, WIDTH)
            tile += outer[:, None] * tl.load(w2[:, None] + within[None, :]).to(tl.float32)
        at = out + row[:, None].to(tl.int64) * columns + column[None, :]
        tl.store(at, tile.to(out.dtype.element_ty), mask=row[:, None] < rows)


@triton.jit
def _base(
    codes, scales, zeros, levels, group, scale_stride, row, first, rows, columns,
    svd_left, svd_down, svd_rank, svd_rank_stride, svd_column_stride,
    FORMAT: tl.constexpr, BITS: tl.constexpr, EXPONENT: tl.constexpr, RUN: tl.constexpr,
    WIDTH: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """A tile of the stored weight, with its own SVD factors and before any rotation."""
    word, scale, zero = load_stored(
        codes, scales, zeros, row, first, rows, columns, group, scale_stride, FORMAT, BITS, WIDTH, RUN
    )
    tile = decode(word, scale, zero, zeros, levels, FORMAT, BITS, EXPONENT, RUN, PTX)
    if svd_down is not None:
        short, column = tl.arange(0, SHORT), first + tl.arange(0, WIDTH)
        right = load_block(svd_down, short, column, svd_rank, columns, svd_rank_stride, svd_column_stride)
        tile = tl.dot(svd_left, right, tile)
    return tile
