"""Layers that aren't quantized: torch's linears, convolutions and embeddings, and all other float parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.routes.base import Route
from loragraft.routes.branch import Branch
from loragraft.routes.layer import COMPUTE_DTYPES, Layer, Location
from loragraft.routes.override import Override

STOCK = (
    nn.Linear,
    nn.Embedding,
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
STOCK_FORWARDS = {kind.forward for kind in STOCK}
READ_THEIR_CHILDREN = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
"""These use their layers' weights without calling the layers."""
CONTAINERS = (nn.ParameterList, nn.ParameterDict, nn.ModuleList, nn.ModuleDict)


def is_float(tensor: object) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and tensor.dtype in COMPUTE_DTYPES  # type: ignore[attr-defined]


class PlainLayer(Layer):
    kind = "float"
    quantized = False

    @classmethod
    def matches(cls, module: Any) -> bool:
        return isinstance(module, STOCK) and is_float(module._parameters.get("weight"))

    def dequantize(self) -> Tensor:
        return self.module.weight

    @property
    def caller(self) -> Any:
        lineage = self.lineage
        readers = [module for module in lineage[:3] if isinstance(module, READ_THEIR_CHILDREN)]
        return readers[-1] if readers else next(module for module in lineage if not isinstance(module, CONTAINERS))

    @property
    def routes(self) -> Sequence[Route]:
        # A subclass with its own forward may pad, scale or shift: only its weight can be trusted.
        if type(self.module).forward in STOCK_FORWARDS and self.caller is self.module:
            return (Branch(),)
        return (self._override("weight", "bias"),)

    def _override(self, weight: str, bias: str | None) -> Override:
        module = self.module
        path = next(path for path, child in self.caller.named_modules() if child is module)
        return Override(path, weight, bias if bias in module._parameters else None)


class ParameterLayer(PlainLayer):
    """A norm's `weight` with its `bias`, named as its module; or any other parameter, named by its own path."""

    def __init__(self, location: Location, parameter: str) -> None:
        self.parameter = parameter
        super().__init__(location)
        if parameter != "weight":
            self.name = f"{location.name}.{parameter}".lstrip(".")

    @classmethod
    def all_of(cls, location: Location, module: nn.Module) -> list[Layer]:
        held = {name: value for name, value in module._parameters.items() if value is not None}
        if "weight" in held:
            held.pop("bias", None)
        return [cls(location, name) for name, value in held.items() if value.is_floating_point() and value.ndim]

    def describe(self) -> tuple[str, tuple[int, ...]]:
        return "parameter", tuple(getattr(self.module, self.parameter).shape)

    def dequantize(self) -> Tensor:
        return getattr(self.module, self.parameter)

    def bias(self) -> Tensor | None:
        return super().bias() if self.takes_bias else None

    def identity(self) -> Sequence[Tensor]:
        return ()

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def takes_bias(self) -> bool:
        return self.parameter == "weight" and "bias" in self.module._parameters

    def input_view(self) -> None:
        return None

    @property
    def routes(self) -> Sequence[Route]:
        return (self._override(self.parameter, "bias" if self.takes_bias else None),)
