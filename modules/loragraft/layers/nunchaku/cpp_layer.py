"""What FLUX v1 and Sana share: all their blocks are one C++ object, which has no module for a layer."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.errors import AdapterError
from loragraft.layers.subclasses import class_names
from loragraft.routes.layer import Layer, Location, Part


class CppLayer(Layer):
    """A weight inside a C++ object: the base of FLUX v1's and Sana's layers.

    Its `module` is the Python wrapper of the whole object, and its `name` is the one that the C++ side knows.
    """

    kind = "nunchaku-compiled"

    def __init__(self, location: Location, shape: tuple[int, ...], parts: Sequence[Part]) -> None:
        self._shape, self._parts = shape, parts
        super().__init__(location)

    @classmethod
    def matches(cls, module: Any) -> bool:
        return False  # no module stands for it: `flux_v1_layers` and `sana_layers` list these

    def describe(self) -> tuple[str, tuple[int, ...]]:
        return {1: "parameter", 2: "linear"}.get(len(self._shape), "conv"), self._shape

    @property
    def parts(self) -> Sequence[Part]:
        return self._parts

    def input_view(self) -> None:
        return None

    @property
    def device(self) -> torch.device:
        return torch.device(self.module.device)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype

    def dequantize(self) -> Tensor:
        raise AdapterError(
            f"the adapter needs the weight of {self.key}, as DoRA, OFT and IA3 do, "
            f"and {type(self.lineage[-1]).__name__} keeps its weights where they can't be read"
        )


def cpp_blocks_location(root: nn.Module, top: Location, wrapper_class: str) -> Location | None:
    """Where the Python wrapper of the C++ object is, or None if `transformer_blocks[0]` is not of that class."""
    wrapper = getattr(root._modules.get("transformer_blocks"), "0", None)
    if wrapper is None or wrapper_class not in class_names(wrapper):
        return None
    return replace(top, lineage=(weakref.ref(wrapper), *top.lineage))
