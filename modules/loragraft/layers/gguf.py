"""diffusers' GGUF linears."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.routes import offload
from loragraft.routes.layer import Layer


class GGUFLayer(Layer):
    kind = "gguf"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "GGUFLinear" in class_names(module) and hasattr(module.weight, "quant_type")

    @property
    def dtype(self) -> torch.dtype:
        return self.module.compute_dtype or super().dtype

    def dequantize(self) -> Tensor:
        from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

        return dequantize_gguf_tensor(self.module.weight.to(self.device))

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(offload.stored(self.module, "weight"))
