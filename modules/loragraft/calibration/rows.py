"""A layer's input as rows of its matrix product: tokens for a linear, patches for a convolution."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.nn import functional


class Tokens:
    """(..., channels) is read as it is."""

    def items(self, x: Tensor) -> int:
        """The size of the batch."""
        return x.shape[0] if x.ndim > 1 else 1

    def count(self, x: Tensor) -> int:
        return math.prod(x.shape[:-1])

    def take(self, x: Tensor, stride: int, phase: int) -> Tensor:
        """About every `stride`-th row, from a start that `phase` moves. A view wherever the layout allows."""
        if x.ndim > 2 and x.shape[-2] >= 4 * stride:  # slicing first keeps a copy small, and every batch item in
            return (x if stride == 1 else x[..., phase % stride :: stride, :]).reshape(-1, x.shape[-1])
        return x.reshape(-1, x.shape[-1])[phase % stride :: stride]


class Patches(Tokens):
    """The windows that a convolution reads. Its groups share one matrix of terms, so each gives rows."""

    def __init__(self, module: Any) -> None:
        self.kernel, self.strides, self.dilation = module.kernel_size, module.stride, module.dilation
        self.groups = module.groups
        self.padding = tuple(module._reversed_padding_repeated_twice)
        self.mode = "constant" if module.padding_mode == "zeros" else module.padding_mode

    def items(self, x: Tensor) -> int:
        return len(x) if x.ndim > len(self.kernel) + 1 else 1

    def count(self, x: Tensor) -> int:
        dims = len(self.kernel)
        return max(1, x.numel() // x.shape[-dims - 1] * self.groups // math.prod(self.strides))

    def take(self, x: Tensor, stride: int, phase: int) -> Tensor:
        dims = len(self.kernel)
        windows = x.reshape(-1, *x.shape[-dims - 1 :])
        if any(self.padding):
            windows = functional.pad(windows, self.padding, self.mode)
        for axis, (size, step, gap) in enumerate(zip(self.kernel, self.strides, self.dilation, strict=True), 2):
            windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
        for axis in range(2, 2 + dims):  # thin the positions evenly, before anything is copied
            skip = min(windows.shape[axis], math.ceil(stride ** (1 / (2 + dims - axis))))
            windows = windows[(slice(None),) * axis + (slice(phase % skip, None, skip),)]
            stride, phase = -(-stride // skip), phase // skip
        rows = windows.movedim(1, 1 + dims).reshape(-1, windows.shape[1] // self.groups * math.prod(self.kernel))
        return rows[phase % stride :: stride]
