"""Where Nunchaku stores each element, as offsets: written apart from the library's permutations."""

from functools import cache

import torch


def _vector(i):
    return 16 * (i // 16) + 4 * (i % 8 // 2) + 2 * (i % 16 // 8) + i % 2


def _tile(i, j):
    return 32 * (i % 8) + 8 * (j % 8 // 2) + 4 * (i % 16 // 8) + 2 * (j % 16 // 8) + j % 2


@cache
def offsets(kind, shape):
    """For each logical element, its place in the flattened stored tensor (codes: in nibbles)."""
    with torch.inference_mode(False):
        if kind == "vector":
            return _vector(torch.arange(shape[0]))
        return _matrix_offsets(kind, *shape)


def _matrix_offsets(kind, rows, columns):
    i, j = torch.arange(rows)[:, None], torch.arange(columns)
    if kind == "up":
        return 256 * (i // 16 * (columns // 16) + j // 16) + _tile(i, j)
    if kind == "down":
        return 256 * (j // 16 * (rows // 16) + i // 16) + _tile(i, j)
    if kind == "scales":
        return 128 * (i // 128 * columns + j) + _vector(i % 128)
    if kind == "fp4 scales":
        block = 512 * (i // 128 * (columns // 4) + j // 4)
        return block + 64 * (i % 8) + 16 * (i % 32 // 8) + 4 * (i % 128 // 32) + j % 4
    if kind == "codes":
        block = 8192 * (i // 128 * (columns // 64) + j // 64)
        row = 1024 * (i % 128 // 16) + 128 * (i % 8) + 16 * (i % 16 // 8)
        return block + row + 32 * (j % 32 // 8) + 8 * (j % 64 // 32) + j % 8
    assert kind == "awq codes"
    block = 256 * (i // 4 * (columns // 64) + j // 64) + 64 * (i % 4)
    return block + 32 * (j % 64 // 32) + 8 * (j % 8 // 2) + 4 * (j % 2) + j % 32 // 8


def read(kind, stored, *shape):
    return stored.flatten()[offsets(kind, shape or tuple(stored.shape)).to(stored.device)]


def write(kind, logical):
    """The flattened stored tensor."""
    stored = logical.new_empty(logical.numel())
    stored[offsets(kind, tuple(logical.shape)).flatten()] = logical.flatten()
    return stored


def to_nibbles(packed):
    octets = packed.view(torch.uint8)
    return torch.stack([octets % 16, octets // 16], dim=-1).flatten(-2)


def from_nibbles(nibbles):
    nibbles = (nibbles.long() % 16).to(torch.uint8)
    return nibbles[..., 0::2] + 16 * nibbles[..., 1::2]
