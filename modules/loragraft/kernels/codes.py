"""How a quantizer describes its codes to the fused route. Importing this does not import Triton."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16)
"""What the kernels compute in."""

GROUPED_INTEGERS = 0
"""A format: 4-bit or 8-bit integers, lowest bits first, with a scale for each group of a row's columns.

With `zeros`, a value is code · scale + zero. Without, codes are signed: 8-bit ones in two's complement, and 4-bit ones
as offsets from -8. The width and the group's size follow from the tensors' sizes.
"""


class StoredWeight(NamedTuple):
    """A linear's weight as a kernel reads it in one call: W = decode(codes, scales, zeros) + svd_up · svd_down.

    `codes`, `scales` and `zeros` lie row by row in memory, whatever their shapes.
    `svd_up` is (rows, rank) and `svd_down` is (rank, columns).
    """

    format: int
    rows: int
    columns: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    svd_up: Tensor | None = None
    svd_down: Tensor | None = None


class CodeReader(ABC):
    """Finds the codes in one quantizer's linears. The quantizer gives one to `Fused`, which does the rest.

    It is asked on every call, since a host may move, cast or reconfigure a layer at any time. So it keeps no tensor,
    reads only attributes, and can be traced by `torch.compile`.
    """

    @abstractmethod
    def dtype(self, module: Any) -> torch.dtype:
        """What the layer decodes its weight to."""

    @abstractmethod
    def decodable(self, module: Any) -> bool:
        """Whether a decoder knows the layer's format. The planner asks too, while the tensors may be offloaded."""

    @abstractmethod
    def read(self, module: Any) -> StoredWeight | None:
        """A decodable layer's tensors, during its forward. None if they don't lie in memory as the kernels need."""
