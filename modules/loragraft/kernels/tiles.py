"""Triton functions that the kernels share: reading blocks of matrices, and low-rank products."""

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
def load_along_rows(at):
    """Read a block whose addresses have gaps, with neighbouring threads in one row, where they share a cache line.

    Left to itself, Triton 3.6 gives each thread another row. A flat block leaves it no such choice.
    """
    flat = tl.reshape(at.to(tl.int64), (at.shape[0] * at.shape[1],))  # the compiler for AMD can't reshape pointers
    return tl.reshape(tl.load(flat.to(at.dtype)), at.shape)


@triton.jit
def add_product(tile, up, down, row, column, rows, columns, rank, up_stride, down_rank_stride, down_column_stride):
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        left = load_block(up, row, r, rows, rank, up_stride, 1)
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
def load_scaled(up, strengths, shrink, row, r, rows, rank, stride):
    """A block of up · diag(strengths) · shrink, in up's dtype."""
    strength = tl.load(strengths + r, mask=r < rank, other=0.0) * shrink
    return (load_block(up, row, r, rows, rank, stride, 1).to(tl.float32) * strength[None, :]).to(up.dtype.element_ty)


@triton.jit
def add_low_rank(
    tile, up, down, strengths, row, column, rows, columns, rank, up_stride, down_rank_stride, down_column_stride
):
    """tile + up · diag(strengths) · down."""
    peak = peak_strength(up, strengths, rank)
    shrink = 1 / peak
    tile *= shrink
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        left = load_scaled(up, strengths, shrink, row, r, rows, rank, up_stride)
        tile = tl.dot(left, load_block(down, r, column, rank, columns, down_rank_stride, down_column_stride), tile)
    return tile * peak


@triton.jit
def aligned(field):
    """A rank or an offset from `packing`'s table."""
    return tl.multiple_of(tl.load(field), 16)


@triton.jit
def load_gains(factors, offset, index, size, absent):
    return tl.load(factors + offset + index, mask=(offset >= 0) & (index < size), other=absent).to(tl.float32)
