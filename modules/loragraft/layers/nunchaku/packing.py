"""Nunchaku's tensor layouts.

The kernels read every tensor in the order of their matrix fragments, so a stored shape gives only
the size. Each layout here cuts the logical axes into digits and names the order they are stored in.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 16  # ranks come in whole tiles; the kernels abort the process on any other number


class _Layout(NamedTuple):
    """One tensor's storage order, for the functions below: the sizes of its digits, and their stored order."""

    digits: tuple[int, ...]
    order: tuple[int, ...]

    def pack(self, logical: Tensor) -> Tensor:
        return logical.reshape(self.digits).permute(self.order)

    def unpack(self, packed: Tensor) -> Tensor:
        stored = packed.reshape([self.digits[axis] for axis in self.order])
        return stored.permute([self.order.index(axis) for axis in range(len(self.order))])


def _up(rows: int, rank: int) -> _Layout:
    return _Layout((rows // TILE, 2, 8, rank // TILE, 2, 4, 2), (0, 3, 2, 5, 1, 4, 6))


def _down(rank: int, columns: int) -> _Layout:
    return _Layout((rank // TILE, 2, 8, columns // TILE, 2, 4, 2), (3, 0, 2, 5, 1, 4, 6))


_VECTOR = _Layout((-1, 2, 4, 2), (0, 2, 1, 3))


def pack_vector(vector: Tensor) -> Tensor:
    """For `bias`, `wcscales` and `smooth_factor`."""
    return _VECTOR.pack(vector).flatten()


def unpack_vector(packed: Tensor) -> Tensor:
    return _VECTOR.unpack(packed).flatten()


def up_tiles(up: Tensor) -> Tensor:
    """(out, rank) in stored order, as a view if the rank is whole tiles, else padded with zeros."""
    spare = -up.shape[1] % TILE
    if spare:
        up = torch.nn.functional.pad(up, (0, spare))
    return _up(*up.shape).pack(up)


def pack_up(up: Tensor) -> Tensor:
    """(out, rank) to `proj_up`, (out, padded rank)."""
    return up_tiles(up).contiguous().view(up.shape[0], -1)


def unpack_up(packed: Tensor) -> Tensor:
    return _up(*packed.shape).unpack(packed).reshape(packed.shape)


def down_tiles(down: Tensor) -> Tensor:
    """(rank, in) in stored order, as a view if the rank is whole tiles, else padded with zeros."""
    spare = -down.shape[0] % TILE
    if spare:
        down = torch.nn.functional.pad(down, (0, 0, 0, spare))
    return _down(*down.shape).pack(down)


def pack_down(down: Tensor) -> Tensor:
    """(rank, in) to `proj_down`, (in, padded rank)."""
    return down_tiles(down).contiguous().view(down.shape[1], -1)


def unpack_down(packed: Tensor) -> Tensor:
    columns, rank = packed.shape
    return _down(rank, columns).unpack(packed).reshape(rank, columns)


def join(factors: Sequence[Tensor]) -> Tensor:
    """Packed factors side by side along the rank. A plain `cat` would interleave their tiles."""
    size = factors[0].shape[0]
    strips = [factor.reshape(size // TILE, TILE * factor.shape[1]) for factor in factors]
    return torch.cat(strips, dim=1).view(size, -1)


def overwrite_last_ranks(factor: Tensor, tiles: Tensor) -> None:
    """Replace, in place, the factor that `join` was given last."""
    strips, count, *tile = tiles.shape
    factor.view(strips, -1, *tile)[:, -count:].copy_(tiles)


def first_ranks(factor: Tensor, rank: int) -> Tensor:
    """The packed factor that `join` was given first."""
    size = factor.shape[0]
    return factor.view(size // TILE, -1)[:, : TILE * rank].contiguous().view(size, rank)


def _nibbles(packed: Tensor) -> Tensor:
    octets = packed.view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1)


def unpack_codes(qweight: Tensor) -> Tensor:
    """A W4A4 layer's `qweight` as (out, in) nibbles, 0 to 15."""
    rows, columns = qweight.shape[0], qweight.shape[1] * 2
    layout = _Layout((rows // 128, 8, 2, 8, columns // 64, 2, 4, 8), (0, 4, 1, 3, 6, 2, 5, 7))
    return layout.unpack(_nibbles(qweight)).reshape(rows, columns)


def unpack_scales(wscales: Tensor) -> Tensor:
    """A W4A4 layer's `wscales` as float32 (out, groups). NVFP4's are 8-bit and ordered apart."""
    groups, rows = wscales.shape
    if wscales.element_size() == 1:
        layout = _Layout((rows // 128, 4, 4, 8, groups // 4, 4), (0, 4, 3, 2, 1, 5))
    else:
        layout = _Layout((rows // 128, 8, 2, 4, 2, groups), (0, 5, 1, 3, 2, 4))
    return layout.unpack(wscales.float()).reshape(rows, groups)


def unpack_awq_codes(qweight: Tensor) -> Tensor:
    """An AWQ layer's `qweight` as (out, in) nibbles, 0 to 15."""
    rows, columns = qweight.shape[0] * 4, qweight.shape[1] * 2
    layout = _Layout((rows // 4, 4, columns // 64, 2, 4, 4, 2), (0, 2, 1, 3, 5, 6, 4))
    return layout.unpack(_nibbles(qweight)).reshape(rows, columns)


def unpack_rotary(packed: Tensor) -> Tensor:
    """A fused QKV kernel's rotations as (padded tokens, 64, 2): a sine and a cosine for each pair of a head."""
    return _Layout((-1, 2, 8, 16, 4, 2), (0, 3, 2, 4, 1, 5)).unpack(packed).reshape(-1, 64, 2)


def attention_tiles(values: Tensor, role: str) -> Tensor:
    """(heads, tokens, 128) in the order in which the float16 attention reads its "q", "k" or "v"."""
    heads, tokens, _ = values.shape
    if role == "v":
        return _Layout((heads, tokens // TILE, 2, 4, 2, 8, 2, 8), (0, 1, 5, 7, 3, 6, 2, 4)).pack(values)
    order = (0, 1, 4, 3, 6, 5, 2, 7) if role == "q" else (0, 1, 4, 3, 6, 2, 5, 7)
    return _Layout((heads, tokens // TILE, 2, 8, 8, 2, 4, 2), order).pack(values)
