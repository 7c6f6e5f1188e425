"""optimum-quanto's linears and convolutions, frozen or not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.subclasses import class_names, comes_from, plain_tensors
from loragraft.routes import offload
from loragraft.routes.layer import Layer

PORTABLE = {"WeightQBitsTensor": "weight_qbits_tensor", "WeightQBytesTensor": "weight_qbytes_tensor"}
"""On a GPU a weight becomes a subclass that is packed for one kernel. This method of it gives the base class back."""


class QuantoLayer(Layer):
    kind = "quanto"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return getattr(module, "weight_qtype", None) is not None and comes_from(module, "optimum.quanto")

    @property
    def dtype(self) -> torch.dtype:
        return self.module.weight.dtype

    def dequantize(self) -> Tensor:
        with torch.no_grad():  # until it is frozen, `weight` is the float original, and the forward uses `qweight`
            return self.module.qweight.dequantize()

    def identity(self) -> Sequence[Tensor]:
        weight = offload.stored(self.module, "weight")
        for name, portable in PORTABLE.items():
            if name in class_names(weight) and name != type(weight).__name__:
                weight = getattr(weight, portable)()
        return plain_tensors(weight)[:1]
