"""The Triton kernel for layers that multiply in int8. The adapter joins in its epilogue, so it is never quantized."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl

from loragraft.kernels.tiles import add_low_rank, add_product

BAND = tl.constexpr(8)
"""Neighbouring programs take this many tiles of tokens before they move on, and so share operands in the cache."""


@triton.jit(do_not_specialize=["tokens"])
def adapted_product(
    out, x, x_scales, codes, scales, offsets, tokens, rows, columns, hidden, hidden_stride,
    svd_up, svd_rank, svd_row_stride, svd_rank_stride, gains, bias, up, strengths, rank,
    EVEN: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`launch.adapted_product` gives the formula."""
    per_band = BAND * tl.cdiv(rows, WIDTH)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    band_height = tl.minimum(tl.cdiv(tokens, HEIGHT) - band * BAND, BAND)
    token = (band * BAND + within % band_height) * HEIGHT + tl.arange(0, HEIGHT)
    row = within // band_height * WIDTH + tl.arange(0, WIDTH)
    k = tl.arange(0, DEPTH)
    left_at = x + (token % tokens)[:, None].to(tl.int64) * columns + k[None, :]
    right_at = codes + (row % rows)[None, :].to(tl.int64) * columns + k[:, None]
    total = tl.full((HEIGHT, WIDTH), 0, tl.int32)
    for start in range(0, columns, DEPTH):
        if EVEN:
            left, right = tl.load(left_at), tl.load(right_at)
        else:
            left = tl.load(left_at, mask=k[None, :] < columns - start, other=0)
            right = tl.load(right_at, mask=k[:, None] < columns - start, other=0)
        total = tl.dot(left, right, total, out_dtype=tl.int32)
        left_at += DEPTH
        right_at += DEPTH
    tile = total.to(tl.float32) * tl.load(x_scales + token, mask=token < tokens, other=0).to(tl.float32)[:, None]
    tile *= tl.load(scales + row, mask=row < rows, other=0).to(tl.float32)[None, :]
    at = token[:, None].to(tl.int64) * rows + row[None, :]
    inside = (token[:, None] < tokens) & (row[None, :] < rows)
    if offsets is not None:
        tile += tl.load(offsets + at, mask=inside, other=0).to(tl.float32)
    if svd_up is not None:
        tile = add_product(
            tile, hidden + rank, svd_up, token, row, tokens, rows, svd_rank,
            hidden_stride, svd_rank_stride, svd_row_stride,
        )  # fmt: skip
    if gains is not None:
        tile *= 1 + tl.load(gains + row, mask=row < rows, other=0)[None, :]
    if bias is not None:
        tile += tl.load(bias + row, mask=row < rows, other=0).to(tl.float32)[None, :]
    if up is not None:
        tile = add_low_rank(tile, hidden, up, strengths, token, row, tokens, rows, rank, hidden_stride, 1, rank)
    tl.store(out + at, tile.to(out.dtype.element_ty), mask=inside)
