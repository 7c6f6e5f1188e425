"""Launching the kernels, eagerly or as operators of a compiled graph.

Tiles are fixed, never tuned at run time, so the same request gives the same image. They fit the shared memory of
consumer cards, as `benchmarks/resources.py` shows. Fused multiply-adds are asked for, since Triton's default changes
in 3.10.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loragraft.kernels import decoders, matmul, sketch, strips, weight
from loragraft.kernels.packing import TermKind


class Tile(NamedTuple):
    """The block of the output that one program makes, and Triton's options for it."""

    height: int
    width: int
    warps: int
    stages: int
    depth: int = 0
    """How much of a matrix product's inner dimension one step takes."""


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
STRIP_RANKS = 64
"""The most, over all of a strip's products, that fit in shared memory."""
INT8 = Tile(128, 128, 8, 3, 64)
"""With four warps, its main loop spills registers on Ampere."""
INT8_DEEP = Tile(128, 128, 4, 3, 128)
"""For cards with over 200 KB of shared memory."""
SKETCH_STAGES = 5


def weight_tile(products: bool, crowded: bool) -> Tile:
    if not products:
        return STREAMING
    return CROWDED if crowded or torch.version.hip else ONE_PRODUCT


def fits_strips(rank: int, svd_rank: int, hadamard_rank: int, counts: Sequence[int]) -> bool:
    """Whether a stack has products, but so few that `strips` can hold them. Each takes at least a short one's room."""
    hadamards, kroneckers, factored, gains = counts
    if kroneckers or factored or gains > 1 or max(svd_rank, hadamard_rank) > strips.SHORT.value:
        return False
    return bool(0 < rank + strips.SHORT.value * (bool(svd_rank) + 2 * hadamards) <= STRIP_RANKS)


@cache
def product_tile(device: torch.device) -> Tile:
    return INT8_DEEP if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10) else INT8


def adapted_weight(
    format: int,
    rows: int,
    columns: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    svd_up: Tensor | None,
    svd_down: Tensor | None,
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
    bits, group, run = decoders.addressing(format, rows, columns, codes, scales)
    svd: tuple[Any, ...] = (None,) * 5
    if svd_up is not None and svd_down is not None:
        svd = (svd_up.contiguous(), svd_down, svd_down.shape[0], *svd_down.stride())
    rank = 0 if up is None else up.shape[1]
    low_rank = (None,) * 4 if up is None else (up, down, rank_strengths, rank)
    if run == strips.RUN.value and not columns % STRIP.width and fits_strips(rank, svd[2] or 0, hadamard_rank, counts):
        tile = STRIP_ON_AMD if torch.version.hip else STRIP
        tiles, steps = columns // tile.width, STRIP_TILES
        with _current(codes.device):
            strips.adapted_weight[math.ceil(tiles / steps), math.ceil(rows / tile.height)](
                out, codes, scales, zeros, rows, tiles, steps, group, *svd, *low_rank, factors, table, strengths,
                format, bits, max(rank, strips.SHORT.value),
                counts[TermKind.HADAMARD], counts[TermKind.GAIN], tile.stages,
                num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
            )  # fmt: skip
        return out
    second_product = bool(counts[TermKind.HADAMARD] or counts[TermKind.FACTORED_KRONECKER])
    tile = weight_tile(
        products=second_product or up is not None or svd_up is not None,
        crowded=second_product
        or bool(counts[TermKind.KRONECKER] or (svd[0] is not None and counts[TermKind.GAIN]))
        or run < 32,
    )
    with _current(codes.device):
        weight.adapted_weight[math.ceil(columns / tile.width), math.ceil(rows / tile.height)](
            out, codes, scales, zeros, rows, columns, group, *svd, *low_rank,
            factors, table, strengths, *[count or None for count in counts],
            format, bits, run, kronecker_run, tile.height, tile.width,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
        )  # fmt: skip
    return out


def adapted_product(
    x: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    up: Tensor,
    strengths: Tensor,
) -> Tensor:
    """The scaled product of int8 `x` (tokens, in) and `codes` (in, out), plus hidden · diag(strengths) · upᵀ.

    `bias` is (out,) or (tokens, out).
    """
    (tokens, columns), (rows, rank) = x.shape, up.shape
    out = up.new_empty((tokens, rows))
    tile = product_tile(x.device)
    with _current(x.device):
        matmul.adapted_product[(math.ceil(tokens / tile.height) * math.ceil(rows / tile.width),)](
            out, x.contiguous(), x_scales.contiguous(), codes.T.contiguous(), scales.contiguous(),
            None if bias is None else bias.contiguous(), hidden.contiguous(), up, strengths,
            tokens, rows, columns, rank,
            bias is not None and bias.ndim == 2, columns % tile.depth == 0, tile.height, tile.width, tile.depth,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
        )  # fmt: skip
    return out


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
        with _current(self._device):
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


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


# Compiled graphs call these as opaque operators. Eager code calls the functions, and skips the dispatcher.
weight_operator = torch.library.custom_op("loragraft::adapted_weight", adapted_weight, mutates_args=())
product_operator = torch.library.custom_op("loragraft::adapted_product", adapted_product, mutates_args=())


@weight_operator.register_fake
def _fake_weight(format: int, rows: int, columns: int, codes: Tensor, *rest: Any) -> Tensor:
    *_, dtype = rest
    return codes.new_empty((rows, columns), dtype=dtype)


@product_operator.register_fake
def _fake_product(x: Tensor, *rest: Any) -> Tensor:
    *_, up, _ = rest
    return up.new_empty((x.shape[0], up.shape[0]))
