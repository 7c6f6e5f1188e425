"""How a quantizer describes its codes to the fused route. Importing this does not import Triton."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16)
"""What the kernels compute in."""

INTEGERS = "integers"
"""A format: integers of 2 to 8 bits, each times a scale. The width follows from the tensors' sizes.

With `zeros`, a value is code · scale + zero. Without, codes are signed: 8-bit ones in two's complement, and narrower
ones as offsets from their least value. Codes that divide a byte fill it from the lowest bits; the others are packed as
SDNQ packs them, and need groups of a multiple of 8 columns.
"""
FLOATS = "floats"
"""A format: as INTEGERS, but a code is a finite float with `exponent` bits, and a sign unless there are `zeros`."""
LEVELS = "levels"
"""A format: 4-bit indices into 16 float32 `levels`, each times a scale. A byte's high bits come first."""
GGUF_FORMATS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS")
"""Formats whose `codes` are GGUF's blocks as bytes, with the scales inside."""

FP8_EXPONENTS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}
ROTATIONS = (4, 8, 16, 32, 64, 128, 256)


class StoredWeight(NamedTuple):
    """A linear's weight as a kernel reads it in one call: W = (decode(codes, scales, zeros) + svd_up · svd_down) · H.

    `codes`, `scales` and `zeros` lie row by row in memory, whatever their shapes. There is one scale in all, or one for
    each of a row's equal groups of columns. `svd_up` is (rows, rank) and `svd_down` is (rank, columns).
    H is SDNQ's Hadamard matrix with blocks of `rotation` columns, one of `ROTATIONS`; or the identity, for 0.
    """

    format: str
    rows: int
    columns: int
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    svd_up: Tensor | None = None
    svd_down: Tensor | None = None
    levels: Tensor | None = None
    exponent: int = 0
    rotation: int = 0


def fp8_weight(weight: Tensor, scales: Tensor | None = None) -> StoredWeight | None:
    """A matrix in one of `FP8_EXPONENTS`, with no scale, one, or one for each row. None for any other."""
    if weight.dtype not in FP8_EXPONENTS or not weight.is_contiguous():
        return None
    rows, columns = weight.shape
    return StoredWeight(FLOATS, rows, columns, weight.view(torch.uint8), scales, exponent=FP8_EXPONENTS[weight.dtype])


class CodeReader(ABC):
    """Finds the codes in one quantizer's linears. The quantizer gives one to `Fused`, which does the rest.

    It is asked on every call, since a host may move, cast or reconfigure a layer at any time. So it keeps no tensor,
    and can be traced by `torch.compile`.
    """

    def dtype(self, module: Any, x: Tensor) -> torch.dtype:
        """What the layer decodes its weight to, for this input."""
        return x.dtype

    @abstractmethod
    def decodable(self, module: Any) -> bool:
        """Whether a decoder knows the layer's format. The planner asks too, while the tensors may be offloaded."""

    @abstractmethod
    def read(self, module: Any) -> StoredWeight | None:
        """A decodable layer's tensors, during its forward. None if they don't lie in memory as the kernels need."""

    def lend(self, module: Any, x: Tensor, use: Callable[[StoredWeight, Tensor | None], Tensor]) -> Tensor | None:
        """`use(weight, bias)`, or None for the layer's own forward to run.

        A layer whose forward fetches its own tensors to x's device overrides this, to hold them there meanwhile.
        """
        stored = self.read(module)
        return None if stored is None or stored.codes.device != x.device else use(stored, module.bias)
