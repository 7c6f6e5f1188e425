"""The Triton kernel for a layer that reads one vector per image, as modulation does: a quarter of FLUX.1's weights.

It multiplies while it decodes, so only the codes cross memory. Sums are float32 and are rounded once.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from loragraft.kernels.decoders import decode, load_stored
from loragraft.kernels.tiles import load_block


@triton.jit(do_not_specialize=["rows", "group", "scale_stride"])
def product(
    out, x, codes, scales, zeros, levels, svd_hidden, svd_up, gains, bias, hidden, up, strengths, addend,
    group, scale_stride, rows, columns, svd_rank, rank,
    FORMAT: tl.constexpr, BITS: tl.constexpr, EXPONENT: tl.constexpr, RUN: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`launch.vector_product` gives the formula."""
    row, token = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1)
    total = tl.full((HEIGHT, WIDTH), 0.0, tl.float32)
    for first in range(0, columns, WIDTH):
        word, scale, zero = load_stored(
            codes, scales, zeros, row, first, rows, columns, group, scale_stride, FORMAT, BITS, WIDTH, RUN
        )
        values = _load_vector(x + token * columns, first + tl.arange(0, WIDTH), columns)
        total += decode(word, scale, zero, zeros, levels, FORMAT, BITS, EXPONENT, RUN) * values[None, :]
    y = tl.sum(total, 1)
    if svd_up is not None:
        y += _thin_product(svd_up, svd_hidden + token * svd_rank, None, row, rows, svd_rank)
    if gains is not None:
        y *= 1 + _load_vector(gains, row, rows)
    if bias is not None:
        y += _load_vector(bias, row, rows)
    if up is not None:
        y += _thin_product(up, hidden + token * rank, strengths, row, rows, rank)
    if addend is not None:
        y += _load_vector(addend + token * rows, row, rows)
    tl.store(out + token * rows + row, y.to(out.dtype.element_ty), mask=row < rows)


@triton.jit
def _thin_product(up, hidden, strengths, row, rows, rank):
    total = tl.full((row.shape[0], 32), 0.0, tl.float32)
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        values = _load_vector(hidden, r, rank)
        if strengths is not None:
            values *= _load_vector(strengths, r, rank)
        total += load_block(up, row, r, rows, rank, rank, 1).to(tl.float32) * values[None, :]
    return tl.sum(total, 1)


@triton.jit
def _load_vector(vector, index, size):
    return tl.load(vector + index, mask=index < size, other=0).to(tl.float32)
