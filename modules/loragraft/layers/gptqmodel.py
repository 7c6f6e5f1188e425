"""GPTQModel's AWQ and GPTQ linears. The weight is probed: each kernel packs its codes in its own way.

An EoRA correction in a layer's `adapter` attribute runs within its forward, so it counts as part of the base weight.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.generic import GenericLayer, nearby_dtype
from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.routes import offload


class GPTQLayer(GenericLayer):
    kind = "gptq"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "GPTQQuantLinear" in class_names(module)

    @property
    def dtype(self) -> torch.dtype:
        return nearby_dtype(self.lineage) or super().dtype  # its own tensors are float16 in any model

    def dequantize(self) -> Tensor:
        with _copied_correction(self.module):
            return super().dequantize()

    def bias(self) -> Tensor | None:
        with _copied_correction(self.module):
            return super().bias()

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(offload.stored(self.module, "qweight"))


class AWQLayer(GPTQLayer):
    kind = "awq"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "AWQuantLinear" in class_names(module)

    @property
    def dtype(self) -> torch.dtype:
        dtype = nearby_dtype(self.lineage) or self.module.scales.dtype
        return dtype if dtype == torch.bfloat16 else torch.float16  # it computes float32 input in float16


@contextmanager
def _copied_correction(module: Any) -> Iterator[None]:
    """An EoRA correction recasts itself for good to each input's dtype (GPTQModel 7.7), so a probe runs a copy."""
    correction = module.adapter
    module.adapter = copy.copy(correction)
    try:
        yield
    finally:
        module.adapter = correction
