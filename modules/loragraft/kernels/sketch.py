"""A capture's sums of 16-bit rows in two Triton kernels. torch needs nine calls, which a fast card waits for.

`calibration.capture.sketch` describes the sums. Each is made by one program, so the same rows give the same bits.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from loragraft.kernels.tiles import load_block

ROWS, CHANNELS = tl.constexpr(16), tl.constexpr(32)
"""What a program of `project` takes, and one of `accumulate`."""
DEPTH = tl.constexpr(64)
COLUMNS, BLOCKS = tl.constexpr(64), tl.constexpr(128)
"""Omega's columns, and the most blocks of ROWS. As arguments, Triton's versions would take them differently."""
LARGEST = tl.constexpr(1e12)
"""Rows whose projections add up to more may overflow float32 when they are squared."""


@triton.jit(do_not_specialize=["skipped", "count"])
def project(projected, sizes, rows, omega, skipped, count, width, row_stride, channel_stride):
    """projected = rows · omega. `sizes` gets each block's Σ|projected|, which shows any NaN or Inf in its rows."""
    rows += skipped * width
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, width, DEPTH):
        channel = start + tl.arange(0, DEPTH)
        x = load_block(rows, row.to(tl.int64), channel, count, width, row_stride, channel_stride)
        total = tl.dot(x, load_block(omega, channel, column, width, COLUMNS, COLUMNS, 1), total)
    tl.store(projected + row[:, None] * COLUMNS + column[None, :], total.to(projected.dtype.element_ty))
    tl.store(sizes + tl.program_id(0), tl.sum(tl.abs(total)))


@triton.jit(do_not_specialize=["skipped", "count"])
def accumulate(sums, projected, sizes, rows, skipped, count, width, row_stride, channel_stride):
    """sums += projectedᵀ · rows, Σ rows² and their count, unless `sizes` shows that one is not finite."""
    rows += skipped * width
    block = tl.arange(0, BLOCKS)
    if tl.sum(tl.load(sizes + block, mask=block * ROWS < count, other=0.0)) < LARGEST:  # NaN compares false
        channel, column = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, COLUMNS)
        sketch, squares = tl.full((COLUMNS, CHANNELS), 0.0, tl.float32), tl.full((DEPTH, CHANNELS), 0.0, tl.float32)
        for start in range(0, count, DEPTH):
            row = start + tl.arange(0, DEPTH)
            x = load_block(rows, row.to(tl.int64), channel, count, width, row_stride, channel_stride)
            sketch = tl.dot(load_block(projected, column, row, COLUMNS, count, 1, COLUMNS), x, sketch)
            squares += x.to(tl.float32) * x.to(tl.float32)
        inside = channel < width
        _add(sums + column[:, None] * width + channel[None, :], sketch, inside[None, :])
        _add(sums + COLUMNS * width + channel, tl.sum(squares, 0), inside)
        _add(sums + (COLUMNS + 1) * width, count.to(tl.float32), tl.program_id(0) == 0)


@triton.jit
def _add(at, values, mask):
    tl.store(at, tl.load(at, mask=mask) + values, mask=mask)
