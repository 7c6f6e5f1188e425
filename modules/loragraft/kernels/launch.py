"""Launching the kernels, eagerly or as operators of a compiled graph.

Tiles are fixed, never tuned at run time, so the same request gives the same image. They fit the shared memory of
consumer cards, as `benchmarks/resources.py` shows. Fused multiply-adds are asked for, since Triton's default changes
in 3.10.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from loragraft.kernels import decoders, dispatch, matmul, mix, sketch, strips, vector, weight
from loragraft.kernels.codes import LEVELS
from loragraft.kernels.decoders import CodeSizes
from loragraft.kernels.dispatch import Launch, current
from loragraft.kernels.packing import KRONECKER_RUN, KRONECKER_TILE, TermKind
from loragraft.kernels.rotation import rotate_vectors


class Tile(NamedTuple):
    """The block of the output that one program makes, and Triton's options for it."""

    height: int
    width: int
    warps: int
    stages: int
    depth: int = 0
    """How much of a matrix product's inner dimension one step takes."""

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


STREAMING = Tile(4, 256, 1, 1)
"""Without a matrix product, many small programs hide memory's latency best."""
ONE_PRODUCT = Tile(64, 128, 4, 4)
CROWDED = Tile(64, 64, 4, 1)
"""For several accumulators at once, for element-wise addressing, and for AMD: `ONE_PRODUCT` would spill registers."""
STRIP = Tile(64, 64, 4, 3)
STRIP_ON_AMD = STRIP._replace(warps=8)
"""With four warps, two products spill registers on RDNA 3."""
STRIP_TILES = 6
"""Longer strips spread the cost of their start, and shorter ones keep all of a large card busy."""
STRIP_RANKS = 96
"""The most, over all of a strip's products, that fit in shared memory."""
SCATTERED_SCALES = ("Q4_K", "Q5_K")
"""These take four reads for each scale. A LoRA on them is faster in tiles of `ONE_PRODUCT` than in strips."""
ROTATING = Tile(32, 256, 4, 1)
"""For Hadamard blocks of 256 columns. Narrower ones get a tile of the same area."""
ROTATING_ON_AMD = ROTATING._replace(warps=8)
VECTOR = Tile(4, 256, 1, 1)
ROTATED_VALUES = 8
"""Of an input vector, by one program."""
WIDEST = 512
"""Of a `STREAMING` or `VECTOR` tile. A wider one reads fewer scales and addresses for each value."""
MIX = Tile(8, 1024, 4, 1)
INT8 = Tile(128, 128, 8, 3, 64)
"""With four warps, its main loop spills registers on Ampere."""
INT8_DEEP = Tile(128, 128, 4, 3, 128)
"""For cards with over 200 KB of shared memory."""
SKETCH_STAGES = 5


def widened(tile: Tile, columns: int) -> Tile:
    """The tile of the same area that is `WIDEST`, if rows are whole ones of those."""
    return tile if columns % WIDEST else tile._replace(height=tile.height * tile.width // WIDEST, width=WIDEST)


def weight_tile(columns: int, products: bool, crowded: bool, rotation: int) -> Tile:
    if rotation > CROWDED.width:
        tile = ROTATING_ON_AMD if torch.version.hip else ROTATING
        return tile._replace(height=tile.height * tile.width // rotation, width=rotation)
    if rotation:
        return CROWDED
    if not products:
        return widened(STREAMING, columns)
    return CROWDED if crowded or torch.version.hip else ONE_PRODUCT


def fits_strips(
    rank: int, svd_rank: int, rotation: int, hadamard_rank: int, kronecker_run: int, counts: Sequence[int]
) -> bool:
    """Whether the products are so few that `strips` can hold them. Each takes at least a short one's room."""
    hadamards, kroneckers, factored, gains = counts
    if factored or max(hadamards, kroneckers, gains) > 1 or (kroneckers and kronecker_run < KRONECKER_TILE):
        return False
    if rank > strips.LONG or max(svd_rank, hadamard_rank) > strips.SHORT.value:
        return False
    ranks = rank + strips.SHORT.value * (bool(svd_rank) + 2 * hadamards)
    if torch.version.hip:  # more would spill registers there
        return not rotation and ranks <= strips.LONG
    return bool(ranks <= STRIP_RANKS)


def faster_in_strips(format: str, products: bool, counts: Sequence[int], ptx: bool) -> bool:
    if counts[TermKind.HADAMARD]:
        return True
    if counts[TermKind.KRONECKER]:
        return products or ptx
    return products and format not in SCATTERED_SCALES


@cache
def product_tile(device: torch.device) -> Tile:
    return INT8_DEEP if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10) else INT8


def adapted_weight(
    format: str,
    rows: int,
    columns: int,
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    svd_up: Tensor | None,
    svd_down: Tensor | None,
    levels: Tensor | None,
    exponent: int,
    rotation: int,
    up: Tensor | None,
    down: Tensor | None,
    rank_strengths: Tensor | None,
    factors: Tensor | None,
    table: Tensor | None,
    strengths: Tensor | None,
    counts: Sequence[int],
    hadamard_rank: int,
    kronecker_run: int,
    dtype: torch.dtype,
) -> Tensor:
    """The dense (rows, columns) weight with a stack added.

    It takes a `StoredWeight`'s fields and then a `PackedStack`'s, since an operator can take neither whole.
    """
    out = torch.empty((rows, columns), dtype=dtype, device=codes.device)
    svd: tuple[int | None, ...] = (None,) * 3
    if svd_up is not None and svd_down is not None:
        svd_up, svd = svd_up.contiguous(), (svd_down.shape[0], *svd_down.stride())
    low_rank, rank = ((None,) * 3, 0) if up is None else ((up, down, rank_strengths), up.shape[1])
    dispatch.run(
        _plan_weight,
        (out, _word_aligned(codes), scales, zeros, levels, svd_up, svd_down, *low_rank, factors, table, strengths),
        CodeSizes.of(format, rows, columns, codes, scales), exponent, rotation,
        svd, rank, tuple(counts), hadamard_rank, kronecker_run,
    )  # fmt: skip
    return out


def _plan_weight(
    sizes: CodeSizes,
    exponent: int,
    rotation: int,
    svd: tuple[int | None, ...],
    rank: int,
    counts: Sequence[int],
    hadamard_rank: int,
    kronecker_run: int,
) -> Launch:
    """`svd` is the rank and the strides of `svd_down`."""
    format, rows, columns, *_ = sizes
    bits, run, *grouping = decoders.addressing(sizes)
    ranks, decoder = (*svd, rank or None), (format, bits, exponent, run, rotation)
    products, ptx = bool(rank or svd[0]), format == LEVELS and _compiles_to_ptx()
    in_strips = run >= strips.SHORTEST_RUN and not columns % STRIP.width
    in_strips = in_strips and faster_in_strips(format, products or bool(rotation), counts, ptx)
    if in_strips and fits_strips(rank, svd[0] or 0, rotation, hadamard_rank, kronecker_run, counts):
        tile = STRIP_ON_AMD if torch.version.hip else STRIP
        tiles, steps = columns // tile.width, rotation // tile.width if rotation > tile.width else STRIP_TILES
        # Without PTX, only the factors are prefetched, or Triton would send each level through shared memory.
        stages = tile.stages if ptx or format != LEVELS else None
        kinds = counts[TermKind.HADAMARD], counts[TermKind.KRONECKER], counts[TermKind.GAIN]
        constants = (*decoder, max(rank, strips.SHORT.value), *kinds, tile.height, tile.width, stages, ptx)
        grid = math.ceil(tiles / steps), math.ceil(rows / tile.height)
        return Launch(strips.adapted_weight, grid, (*grouping, rows, tiles, steps, *ranks, *constants), tile.options)
    second_product = bool(counts[TermKind.HADAMARD] or counts[TermKind.FACTORED_KRONECKER])
    tile = weight_tile(
        columns,
        products=second_product or products,
        crowded=second_product or bool(counts[TermKind.KRONECKER]) or run < strips.SHORTEST_RUN,
        rotation=rotation,
    )
    terms = (*[count or None for count in counts], sum(counts[: TermKind.GAIN]))
    tiling = min(kronecker_run, KRONECKER_RUN), tile.height, tile.width
    numbers = (*grouping, rows, columns, *ranks, *terms, *decoder, *tiling)
    grid = math.ceil(columns / tile.width), math.ceil(rows / tile.height)
    return Launch(weight.adapted_weight, grid, numbers, tile.options)


def vector_product(
    x: Tensor,
    format: str,
    rows: int,
    columns: int,
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    svd_up: Tensor | None,
    svd_down: Tensor | None,
    levels: Tensor | None,
    exponent: int,
    rotation: int,
    gains: Tensor | None,
    bias: Tensor | None,
    hidden: Tensor | None,
    up: Tensor | None,
    strengths: Tensor,
    addend: Tensor | None,
) -> Tensor:
    """x · Wᵀ ⊙ (1 + gains) + bias + hidden · diag(strengths) · upᵀ + addend, with W as a `StoredWeight`'s fields.

    `x` is (tokens, columns), and each token decodes the weight anew. `addend` is (tokens, rows).
    """
    tokens = x.shape[0]
    out = x.new_empty((tokens, rows))
    x = _rotated(x.contiguous(), rotation) if rotation else x.contiguous()
    svd: tuple[Tensor | None, ...] = (None, None)
    svd_rank = 0
    if svd_up is not None and svd_down is not None:
        svd, svd_rank = (functional.linear(x.to(svd_down.dtype), svd_down), svd_up.contiguous()), svd_up.shape[1]
    addend = None if addend is None else addend.contiguous()
    dispatch.run(
        _plan_vector,
        (out, x, _word_aligned(codes), scales, zeros, levels, *svd, gains, bias, hidden, up, strengths, addend),
        tokens, CodeSizes.of(format, rows, columns, codes, scales), exponent,
        svd_rank, 0 if up is None else up.shape[1],
    )  # fmt: skip
    return out


def _plan_vector(
    tokens: int,
    sizes: CodeSizes,
    exponent: int,
    svd_rank: int,
    rank: int,
) -> Launch:
    format, rows, columns, *_ = sizes
    tile = widened(VECTOR, columns)
    bits, run, *grouping = decoders.addressing(sizes)
    numbers = (*grouping, rows, columns, svd_rank, rank, format, bits, exponent, run, tile.height, tile.width)
    return Launch(vector.product, (math.ceil(rows / tile.height), tokens), numbers, tile.options)


def _rotated(x: Tensor, size: int) -> Tensor:
    out, width = torch.empty_like(x, dtype=torch.float32), min(size, ROTATED_VALUES)
    with current(x.device):
        rotate_vectors[(x.numel() // width,)](out, x, size, width, enable_fp_fusion=True)
    return out


def adapted_product(
    x: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    hidden: Tensor | None,
    svd_up: Tensor | None,
    gains: Tensor | None,
    bias: Tensor | None,
    up: Tensor | None,
    strengths: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """(P + offsets + svd_hidden · svd_upᵀ) ⊙ (1 + gains) + bias + low_rank_hidden · diag(strengths) · upᵀ.

    P is the scaled product of int8 `x` (tokens, in) and `codes` (in, out), and `offsets` is of its shape.
    `hidden` is low_rank_hidden and svd_hidden side by side.
    """
    (tokens, columns), rows = x.shape, codes.shape[1]
    out = torch.empty((tokens, rows), dtype=dtype, device=x.device)
    thin = (None, None) if hidden is None else (hidden.contiguous(), hidden.shape[1])
    svd = (None,) * 4 if svd_up is None else (svd_up, svd_up.shape[1], *svd_up.stride())
    tile = product_tile(x.device)
    with current(x.device):
        matmul.adapted_product[(math.ceil(tokens / tile.height) * math.ceil(rows / tile.width),)](
            out, x.contiguous(), x_scales.contiguous(), codes.T.contiguous(), scales.contiguous(),
            None if offsets is None else offsets.contiguous(), tokens, rows, columns, *thin,
            *svd, gains, bias, up, strengths, 0 if up is None else up.shape[1],
            columns % tile.depth == 0, tile.height, tile.width, tile.depth,
            **tile.options,
        )  # fmt: skip
    return out


def mixed_chunks(x: Tensor, w1: Tensor, strength: Tensor) -> Tensor:
    """strength · w1 · x for each token, where `x` is (tokens, chunks, width) and `w1` is (mixes, chunks)."""
    (tokens, chunks, width), mixes = x.shape, len(w1)
    out = x.new_empty((tokens, mixes, width))
    height = min(MIX.height, 1 << (mixes - 1).bit_length())
    with current(x.device):
        mix.mix_chunks[(math.ceil(tokens * width / MIX.width) * math.ceil(mixes / height),)](
            out, x.contiguous(), w1, strength, tokens, chunks, mixes, width // math.gcd(width, 8),
            math.gcd(width, 8), height, MIX.width,
            **MIX.options,
        )  # fmt: skip
    return out


def _compiles_to_ptx() -> bool:
    interpreted = not isinstance(strips.adapted_weight, triton.JITFunction)
    return not interpreted and triton.runtime.driver.active.get_current_target().backend == "cuda"


def _word_aligned(codes: Tensor) -> Tensor:
    """The decoders read whole words, and a view into a larger buffer may start inside one."""
    return codes.clone() if codes.data_ptr() % 4 else codes


class Sketching:
    """Adds a capture's rows to sums. `projected` and `sizes` are scratch space.

    All calls must have rows of one dtype and alignment, since only the first goes through Triton's dispatch, which
    takes longer than the launch.
    """

    def __init__(self, omega: Tensor, projected: Tensor, sizes: Tensor, count: int, strides: tuple[int, int]) -> None:
        self._omega, self._projected, self._sizes, self._device = omega, projected, sizes, omega.device
        self._layout = (count, len(omega), *strides)
        self._project = _Relaunch(sketch.project, math.ceil(count / sketch.ROWS.value))
        self._accumulate = _Relaunch(sketch.accumulate, math.ceil(len(omega) / sketch.CHANNELS.value))

    def __call__(self, sums: Tensor, rows: Tensor, skipped: int) -> None:
        """The rows begin `skipped` widths into their tensor."""
        with current(self._device):
            self._project.run(self._projected, self._sizes, rows, self._omega, skipped, *self._layout)
            self._accumulate.run(sums, self._projected, self._sizes, rows, skipped, *self._layout)


class _Relaunch:
    """Launches a kernel through Triton's dispatch once, and directly from then on."""

    def __init__(self, kernel: Any, programs: int) -> None:
        self._kernel, self._grid = kernel, (programs, 1, 1)
        self.run: Callable[..., None] = self._dispatch

    def _dispatch(self, *args: Any) -> None:
        compiled = self._kernel[self._grid](*args, num_stages=SKETCH_STAGES, enable_fp_fusion=True)
        if compiled is not None:  # the interpreter compiles nothing
            self.run = compiled[self._grid]


# Compiled graphs call these as opaque operators. Eager code calls the functions, and skips the dispatcher.
weight_operator = torch.library.custom_op("loragraft::adapted_weight", adapted_weight, mutates_args=())
vector_operator = torch.library.custom_op("loragraft::vector_product", vector_product, mutates_args=())
product_operator = torch.library.custom_op("loragraft::adapted_product", adapted_product, mutates_args=())
mix_operator = torch.library.custom_op("loragraft::mixed_chunks", mixed_chunks, mutates_args=())


@weight_operator.register_fake
def _fake_weight(format: str, rows: int, columns: int, codes: Tensor, *rest: Any) -> Tensor:
    return codes.new_empty((rows, columns), dtype=rest[-1])


@vector_operator.register_fake
def _fake_vector(x: Tensor, format: str, rows: int, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], rows))


@product_operator.register_fake
def _fake_product(x: Tensor, x_scales: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], codes.shape[1]), dtype=rest[-1])


@mix_operator.register_fake
def _fake_mix(x: Tensor, w1: Tensor, strength: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], w1.shape[0], x.shape[2]))
