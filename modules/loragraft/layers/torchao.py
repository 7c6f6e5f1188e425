"""torchao. The module stays a torch layer and needs no config: only its weight's class tells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.plain import STOCK
from loragraft.layers.probe import probed_weight
from loragraft.layers.subclasses import comes_from, plain_tensors
from loragraft.routes import offload
from loragraft.routes.layer import Layer


class TorchAOLayer(Layer):
    kind = "torchao"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return isinstance(module, STOCK) and comes_from(module._parameters.get("weight"), "torchao")

    @property
    def dtype(self) -> torch.dtype:
        return self.module.weight.dtype

    def dequantize(self) -> Tensor:
        weight = self.module.weight
        # The int4 classes have no dequantizer (0.18), and the others' leaves out AWQ's and SmoothQuant's input scale.
        if type(weight).dequantize is Tensor.dequantize or getattr(weight, "act_pre_scale", None) is not None:
            return probed_weight(self)
        return weight.dequantize()

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(offload.stored(self.module, "weight"))
