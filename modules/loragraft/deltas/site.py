"""A model as an adapter file sees it: named weights, whatever holds them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class Site(ABC):
    """One weight that a key can address.

    name: the module's dotted path in its component; for a loose parameter, the parameter's path.
    shape: the logical weight's, such as (out, in), (out, in/groups, *kernel) or a norm's (width,).
    op: "linear", "conv", "conv_transpose", "embedding" or "parameter".
    takes_bias: whether a bias change can be hosted. A linear or a convolution takes one even if it has no bias.
    bias_size: the length of that change: the weight's rows, except on a transposed convolution.
    """

    component: str
    name: str
    shape: tuple[int, ...]
    op: str
    takes_bias: bool
    bias_size: int

    @property
    def size(self) -> tuple[int, int]:
        """The shape of its terms: the weight flattened to a matrix; a vector is one column."""
        return self.shape[0], math.prod(self.shape[1:])

    @abstractmethod
    def weight(self) -> Tensor:
        """The base weight without adapters: float32, of `size`, on the device that the layer runs on. Read only."""

    @abstractmethod
    def bias(self) -> Tensor | None:
        """The base bias, likewise."""


@dataclass(frozen=True, eq=False)
class Component:
    """A pipeline's part. A bare module is one component, named ""."""

    name: str
    class_name: str
    config: Mapping[str, Any]
    sites: Mapping[str, Site]
