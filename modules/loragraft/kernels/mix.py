"""The Triton kernel for a LoKr beside a layer: it mixes the input's chunks by w1, in one pass.

One plain product with w2 then adds the whole term to the output. torch would mix by thousands of tiny products.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens", "chunks", "mixes", "runs"])
def mix_chunks(
    out, x, w1, strength, tokens, chunks, mixes, runs, RUN: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    """A chunk is `runs` runs wide. A program makes HEIGHT mixes at WIDTH places, which may belong to several tokens."""
    bands, width = tl.cdiv(mixes, HEIGHT), runs * RUN
    mix = tl.program_id(0) % bands * HEIGHT + tl.arange(0, HEIGHT)
    place = tl.program_id(0) // bands * WIDTH + tl.arange(0, WIDTH)
    token = (place // RUN // runs).to(tl.int64)
    within = tl.max_contiguous(tl.multiple_of(place % width, RUN), RUN)
    inside = token < tokens
    source = x + token * chunks * width + within
    total = tl.full((HEIGHT, WIDTH), 0.0, tl.float32)
    for chunk in range(chunks):
        shares = tl.load(w1 + mix * chunks + chunk, mask=mix < mixes, other=0).to(tl.float32)
        total += shares[:, None] * tl.load(source + chunk * width, mask=inside, other=0).to(tl.float32)[None, :]
    at = out + (token * mixes * width + within)[None, :] + (mix * width)[:, None]
    tl.store(at, (total * tl.load(strength)).to(out.dtype.element_ty), mask=(mix < mixes)[:, None] & inside[None, :])
