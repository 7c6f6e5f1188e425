"""diffusers' GGUF linears."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.kernels.codes import GGUF_FORMATS, CodeReader, StoredWeight
from loragraft.kernels.route import Fused
from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.layers.weight_decoders import GGUFDecoder
from loragraft.routes import offload
from loragraft.routes.base import Route
from loragraft.routes.in_place import WeightDecoder
from loragraft.routes.layer import Layer


class GGUFLayer(Layer):
    kind = "gguf"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "GGUFLinear" in class_names(module) and hasattr(module.weight, "quant_type")

    @property
    def dtype(self) -> torch.dtype:
        return self.module.compute_dtype or super().dtype

    @property
    def routes(self) -> Sequence[Route]:
        return (Fused(GGUFReader()), *super().routes)

    def weight_decoder(self) -> WeightDecoder:
        return GGUFDecoder()

    def dequantize(self) -> Tensor:
        from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

        return dequantize_gguf_tensor(self.module.weight.to(self.device))

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(offload.stored(self.module, "weight"))


class GGUFReader(CodeReader):
    """Finds the blocks of a `GGUFLinear` for the fused route."""

    def dtype(self, module: Any, x: Tensor) -> torch.dtype:
        return module.compute_dtype or x.dtype

    def decodable(self, module: Any) -> bool:
        return module.weight.quant_type.name in GGUF_FORMATS

    def read(self, module: Any) -> StoredWeight | None:
        blocks = module.weight.as_tensor()
        if not blocks.is_contiguous():
            return None
        return StoredWeight(module.weight.quant_type.name, module.out_features, module.in_features, blocks)
