"""What FLUX v1 and Sana share: all their blocks are one C++ object, which has no module for a layer."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from loragraft.layers.subclasses import class_names
from loragraft.routes.layer import Layer, Location, Part


class CppLayer(Layer):
    """A weight inside a C++ object: the base of FLUX v1's and Sana's layers.

    Its `module` is the Python wrapper of the whole object.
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


def cpp_blocks_location(root: nn.Module, top: Location, wrapper_class: str) -> Location | None:
    """Where the Python wrapper of the C++ object is, or None if the model has no module of that class.

    It starts as `transformer_blocks[0]`. IP-Adapter and the step caches put their own module there, with it inside.
    """
    blocks = root._modules.get("transformer_blocks")
    if blocks is None or len(blocks._modules) != 1:
        return None
    wrapper = next((module for module in blocks.modules() if wrapper_class in class_names(module)), None)
    return None if wrapper is None else replace(top, lineage=(weakref.ref(wrapper), *top.lineage))
