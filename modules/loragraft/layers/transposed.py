"""transformers' `Conv1D`, as in GPT-2: a float linear that stores its weight as (in, out)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from loragraft.layers.plain import is_float
from loragraft.layers.subclasses import class_names
from loragraft.routes.layer import Layer


class TransposedLayer(Layer):
    kind = "float"
    quantized = False

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "nf" in vars(module) and "Conv1D" in class_names(module) and is_float(module._parameters.get("weight"))

    def describe(self) -> tuple[str, tuple[int, ...]]:
        return "linear", tuple(self.module.weight.shape[::-1])

    def dequantize(self) -> Tensor:
        return self.module.weight.T
