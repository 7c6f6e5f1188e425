"""transformers' HIGGS. Its codes are packed for one GPU model, and its forward never adds `bias`: both are probed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.generic import GenericLayer
from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.routes import offload


class HiggsLayer(GenericLayer):
    kind = "higgs"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "HiggsLinear" in class_names(module)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.scales.dtype

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(offload.stored(self.module, "scales"))
