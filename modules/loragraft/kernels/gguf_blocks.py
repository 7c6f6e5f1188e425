"""Reading GGUF's blocks for `decoders`, which gets unsigned codes, a byte each, with a scale and a zero for each run.

A block holds 32 or 256 columns. Its layout is given here in bytes: the block's size, and where each field starts.
A quad is four neighbouring columns. Their codes lie in four neighbouring bytes, so one 32-bit word carries them all.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from loragraft.kernels.tiles import load_along_rows

SHORT_RUNS = ("Q2_K", "Q3_K", "Q6_K")
"""These have a scale for every 16 columns, and the others for every 32."""


@triton.jit
def load_blocks(codes, row, first, rows, columns, FORMAT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr):
    """Past the weight's edges, its last row and block are read again."""
    BLOCK: tl.constexpr = 256 if FORMAT[-1] == "K" or FORMAT == "IQ4_XS" else 32
    blocks = columns // BLOCK
    before = tl.minimum(row, rows - 1).to(tl.int64)[:, None] * blocks
    quad = first // 4 + tl.arange(0, WIDTH // 4)[None, :]
    run = first // RUN + tl.arange(0, WIDTH // RUN)[None, :]
    quad_block = before + tl.minimum(quad // (BLOCK // 4), blocks - 1)
    run_block = before + tl.minimum(run // (BLOCK // RUN), blocks - 1)
    quad, run = quad % (BLOCK // 4), run % (BLOCK // RUN)
    if FORMAT == "Q2_K":
        word, scale, zero = _q2_k(codes, quad_block, quad, run_block, run)
    elif FORMAT == "Q3_K":
        word, scale, zero = _q3_k(codes, quad_block, quad, run_block, run)
    elif FORMAT == "Q4_K":
        word = _bits(codes, quad_block, quad, SIZE=144, AT=16, BITS=4, SPAN=8)
        scale, zero = _six_bit_scales(codes + run_block * 144, run)
    elif FORMAT == "Q5_K":
        word = _bits(codes, quad_block, quad, SIZE=176, AT=48, BITS=4, SPAN=8)
        word |= _bits(codes, quad_block, quad, SIZE=176, AT=16, BITS=1, SPAN=8) << 4
        scale, zero = _six_bit_scales(codes + run_block * 176, run)
    elif FORMAT == "Q6_K":
        word, scale, zero = _q6_k(codes, quad_block, quad, run_block, run)
    elif FORMAT == "IQ4_XS":
        word, scale, zero = _iq4_xs(codes, quad_block, quad, run_block, run)
    else:
        word, scale, zero = _small_block(codes, quad_block, quad, run_block, FORMAT)
    return word, scale, zero


@triton.jit
def _small_block(codes, quad_block, quad, run_block, FORMAT: tl.constexpr):
    """A scale, in the `_1` formats a zero, in the 5-bit ones every code's fifth bit, and then the codes."""
    BITS: tl.constexpr = 8 if FORMAT == "Q8_0" else 4
    FIFTH: tl.constexpr = FORMAT[1] == "5"
    HEAD: tl.constexpr = 4 if FORMAT[-1] == "1" else 2
    SIZE: tl.constexpr = HEAD + 4 * FIFTH + 4 * BITS
    word = _bits(codes, quad_block, quad, SIZE, HEAD + 4 * FIFTH, BITS, BITS)
    if FIFTH:
        fifths = (_byte(codes + quad_block * SIZE + HEAD + quad // 2) >> quad % 2 * 4) & 15
        word |= (fifths * 0x204081 & 0x01010101) << 4  # the product moves bit n to bit 8n
    scale = _half(codes + run_block * SIZE)
    if FORMAT == "Q8_0":
        word, zero = word ^ -0x7F7F7F80, -128 * scale
    elif FORMAT == "IQ4_NL":
        word, zero = _iq4_levels(word), -128 * scale
    elif HEAD == 4:
        zero = _half(codes + run_block * SIZE + 2)
    else:
        zero = -(8 + 8 * FIFTH) * scale
    return word, scale, zero


@triton.jit
def _q2_k(codes, quad_block, quad, run_block, run):
    block = codes + run_block * 84
    both = _byte(block + run)
    word = _bits(codes, quad_block, quad, SIZE=84, AT=16, BITS=2, SPAN=8)
    return word, _half(block + 80) * (both & 15), _half(block + 82) * -(both >> 4)


@triton.jit
def _q3_k(codes, quad_block, quad, run_block, run):
    word = _bits(codes, quad_block, quad, SIZE=110, AT=32, BITS=2, SPAN=8)
    word |= _bits(codes, quad_block, quad, SIZE=110, AT=0, BITS=1, SPAN=8) << 2
    block = codes + run_block * 110
    low = (_byte(block + 96 + run % 8) >> run // 8 * 4) & 15
    high = (_byte(block + 104 + run % 4) >> run // 4 * 2) & 3
    scale = _half(block + 108) * ((low | high << 4) - 32)
    return word, scale, -4 * scale


@triton.jit
def _six_bit_scales(block, run):
    """Q4_K's and Q5_K's. The last four runs' high bits lie in the spare bits of the first four's."""
    words, shift = block.to(tl.pointer_type(tl.int32)), run % 4 * 8  # Triton prefetches nothing narrower
    both = load_along_rows(words)
    scale, least = (load_along_rows(words + 1) >> shift) & 255, (load_along_rows(words + 2) >> shift) & 255
    low_bits = (load_along_rows(words + 3) >> shift) & 255
    scale = tl.where(run < 4, scale & 63, low_bits & 15 | scale >> 6 << 4)
    least = tl.where(run < 4, least & 63, low_bits >> 4 | least >> 6 << 4)
    return _as_half(both) * scale, _as_half(both >> 16) * -least


@triton.jit
def _q6_k(codes, quad_block, quad, run_block, run):
    word = _bits(codes, quad_block, quad, SIZE=210, AT=0, BITS=4, SPAN=16)
    word |= _bits(codes, quad_block, quad, SIZE=210, AT=128, BITS=2, SPAN=8) << 4
    block = codes + run_block * 210
    scale = _half(block + 208) * (_byte(block + 192 + run) << 24 >> 24)
    return word, scale, -32 * scale


@triton.jit
def _iq4_xs(codes, quad_block, quad, run_block, run):
    block = codes + run_block * 136
    low = (_byte(block + 4 + run // 2) >> run % 2 * 4) & 15
    high = (_byte(block + 2 + run // 4) >> run % 4 * 2) & 3
    scale = _half(block) * ((low | high << 4) - 32)
    return _iq4_levels(_bits(codes, quad_block, quad, SIZE=136, AT=8, BITS=4, SPAN=4)), scale, -128 * scale


@triton.jit
def _iq4_levels(word):
    """Each byte's level, plus 128. The two constants hold the 16 levels, a byte each, from the lowest."""
    levels = word & 0
    for shift in tl.static_range(0, 32, 8):
        eight = tl.where((word >> shift) & 8 == 0, 0x766A5D4F3F2D1801, 0xF1D9C5B5A6998D81 - 2**64)
        levels |= ((eight >> ((word >> shift) & 7) * 8).to(tl.int32) & 255) << shift
    return levels


@triton.jit
def _bits(codes, block, quad, SIZE: tl.constexpr, AT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr):
    """A field of BITS for each column. SPAN quads fill their bytes' lowest bits, and the next SPAN the bits above."""
    PER_BYTE: tl.constexpr = 8 // BITS
    index = quad // (SPAN * PER_BYTE) * SPAN + quad % SPAN
    if SIZE % 4 == 0:
        word = tl.load(codes.to(tl.pointer_type(tl.int32)) + block * (SIZE // 4) + (AT // 4 + index))
    else:  # every other block starts in the middle of a word
        at = codes.to(tl.pointer_type(tl.uint16)) + block * (SIZE // 2) + (AT // 2 + 2 * index)
        word = load_along_rows(at).to(tl.int32) | load_along_rows(at + 1).to(tl.int32) << 16
    if BITS < 8:
        word = (word >> quad // SPAN % PER_BYTE * BITS) & (2**BITS - 1) * 0x01010101
    return word


@triton.jit
def _byte(at):
    return load_along_rows(at).to(tl.int32)


@triton.jit
def _as_half(word):
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _half(at):
    return load_along_rows(at.to(tl.pointer_type(tl.float16))).to(tl.float32)
