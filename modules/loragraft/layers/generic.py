"""Any other module with `in_features` and `out_features`: a branch, and a probed weight if a family needs one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.plain import is_float
from loragraft.layers.probe import probed_bias, probed_weight
from loragraft.layers.subclasses import plain_tensors
from loragraft.routes import offload
from loragraft.routes.layer import COMPUTE_DTYPES, Layer

FAKE_QUANTIZERS = ("weight_quantizer", "weight_fake_quantizer", "weight_fake_quant")
"""NVIDIA ModelOpt's, torchao's and torch's names for the child that does it."""


class GenericLayer(Layer):
    """A linear whose codes we can't read: the last resort of discovery, and the base of kinds that are probed."""

    kind = "unknown"

    @classmethod
    def matches(cls, module: Any) -> bool:
        sizes = (getattr(module, name, None) for name in ("in_features", "out_features"))
        return all(isinstance(size, int) and size > 0 for size in sizes)

    @property
    def quantized(self) -> bool:  # type: ignore[override]
        """A wrapper around float layers must not make a float model pass for a quantized one."""
        tensors = [tensor for part in self.module.modules() for tensor in self._tensors(part) if tensor.ndim > 1]
        return not tensors or not all(map(is_float, tensors))

    @property
    def dtype(self) -> torch.dtype:
        return declared_dtype(self.module) or nearby_dtype(self.lineage) or super().dtype

    def dequantize(self) -> Tensor:
        return probed_weight(self)

    def bias(self) -> Tensor | None:
        with offload.resident(self.lineage):
            return probed_bias(self)

    def identity(self) -> Sequence[Tensor]:
        """Its largest tensor, which holds the codes."""
        module = self.module
        held = [offload.stored(module, name) for name in (*module._parameters, *module._buffers)]
        return sorted((plain for tensor in held for plain in plain_tensors(tensor)), key=Tensor.numel)[-1:]


class FakeQuantizedLayer(GenericLayer):
    """A float linear that quantizes its weight on each call. A change to that weight would be rounded with it."""

    quantized = True

    @classmethod
    def matches(cls, module: Any) -> bool:
        return super().matches(module) and any(module._modules.get(name) is not None for name in FAKE_QUANTIZERS)


def declared_dtype(module: Any) -> torch.dtype | None:
    """Not that of just any parameter: scales are often float32 whatever a layer computes in."""
    declared = (getattr(module, "compute_dtype", None), getattr(getattr(module, "bias", None), "dtype", None))
    return next((dtype for dtype in declared if dtype in COMPUTE_DTYPES), None)


def nearby_dtype(lineage: Sequence[Any]) -> torch.dtype | None:
    """That of the nearest float weight."""
    nearby = (part._parameters.get("weight") for module in lineage for part in module.modules())
    return next((weight.dtype for weight in nearby if is_float(weight)), None)
