"""Undoing SDNQ's Hadamard rotation: of a tile's columns inside a weight kernel, or on a few input vectors.

A block of the matrix is a Kronecker power: of J − 2·(the reversed identity) at size 4 if its own size is a power of 4,
and otherwise of Sylvester's 2×2 matrix. So sums between 64-column slices and one 64×64 product for each do it all.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl


@triton.jit
def rotate(tile, DTYPE: tl.constexpr, SIZE: tl.constexpr):
    """The tile is max(SIZE, 64) columns wide. It is rounded to DTYPE on the way, as in SDNQ's own rotation."""
    HEIGHT: tl.constexpr = tile.shape[0]
    signs = first_signs(SIZE).to(DTYPE)
    if SIZE == 256:
        even, odd = tl.split(tl.permute(tl.reshape(tile, (HEIGHT, 2, 2, 64)), (0, 3, 1, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        total = a + b + c + d
        even = tl.join(tl.dot((total - 2 * d).to(DTYPE), signs), tl.dot((total - 2 * b).to(DTYPE), signs))
        odd = tl.join(tl.dot((total - 2 * c).to(DTYPE), signs), tl.dot((total - 2 * a).to(DTYPE), signs))
        tile = tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 3, 1)), (HEIGHT, 256))
    elif SIZE == 128:
        a, b = tl.split(tl.permute(tl.reshape(tile, (HEIGHT, 2, 64)), (0, 2, 1)))
        halves = tl.join(tl.dot((a + b).to(DTYPE), signs), tl.dot((a - b).to(DTYPE), signs))
        tile = tl.reshape(tl.permute(halves, (0, 2, 1)), (HEIGHT, 128))
    else:
        tile = tl.dot(tile.to(DTYPE), signs)
    return tile * SIZE**-0.5


@triton.jit
def source_slice(index, SIZE: tl.constexpr):
    """Which of a row's 64-column slices `rotate_slice` needs, to make the one at `index`."""
    return index ^ 3 if SIZE == 256 else index


@triton.jit
def rotate_slice(source, total, index, signs, SIZE: tl.constexpr):
    """One slice of what `rotate` gives, in a quarter of the registers. `total` sums a wider block's slices, or is 0."""
    share = -2.0 if SIZE == 256 else index % 2 * -2.0 if SIZE == 128 else 1.0
    return tl.dot(((total + share * source) * SIZE**-0.5).to(signs.dtype), signs)


@triton.jit
def rotate_vectors(out, x, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """A kernel that rotates inputs instead, in float32. A program makes WIDTH values of one block."""
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.program_id(0) * WIDTH // SIZE * SIZE + tl.arange(0, SIZE)
    signed = tl.load(x + row).to(tl.float32)[None, :] * _signs(column[:, None], row[None, :], SIZE)
    tl.store(out + column, tl.sum(signed, 1) * SIZE**-0.5)


@triton.jit
def first_signs(SIZE: tl.constexpr):
    """The matrix's first 64 rows and columns."""
    return _signs(tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :], SIZE)


@triton.jit
def _signs(row, column, SIZE: tl.constexpr):
    """The matrix's entries, as 1, -1 and 0."""
    differing = row ^ column
    flips = row & column & (SIZE - 1)
    if SIZE & 0x155:  # a base-4 digit flips the sign where the row's and the column's add up to 3
        flips = differing & (differing >> 1) & 0x55
    odd = (0x6996 >> ((flips ^ flips >> 4) & 15)) & 1  # bit n of the constant is the parity of n
    return tl.where(differing < SIZE, 1.0 - 2.0 * odd, 0.0)
