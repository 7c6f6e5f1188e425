"""Layers that aren't quantized: torch's linears, convolutions and embeddings, and all other float parameters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from loragraft.layers.subclasses import class_names
from loragraft.layers.weight_decoders import StoredWeightDecoder
from loragraft.routes.base import Route
from loragraft.routes.in_place import WeightDecoder
from loragraft.routes.layer import COMPUTE_DTYPES, Layer, Location
from loragraft.routes.override import Override, with_parameters

STOCK = (
    nn.Linear,
    nn.Embedding,
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
STOCK_FORWARDS = {kind.forward for kind in STOCK}
READ_THEIR_CHILDREN = {"MultiheadAttention", "TransformerEncoderLayer", "HunyuanDiTAttentionPool"}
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
        return self.original("weight")

    def contents(self) -> Sequence[Tensor]:
        bias = self.original("bias") if self.takes_bias and not self.quantized else None
        return (*self.identity(), *([] if bias is None else [bias]))

    @property
    def caller(self) -> Any:
        """The outermost module whose forward uses this weight."""
        lineage = self.lineage
        readers = [module for module in lineage[:3] if class_names(module) & READ_THEIR_CHILDREN]
        return readers[-1] if readers else next(module for module in lineage if not isinstance(module, CONTAINERS))

    @property
    def callers(self) -> list[Any]:
        lineage = self.lineage
        return [lineage[level] for level in self._caller_levels]

    @cached_property
    def _caller_levels(self) -> list[int]:
        """A module that reads a child's weight on one path may call the child on another."""
        lineage = self.lineage
        levels = range(lineage.index(self.caller) + 1)
        return [level for level in levels if not isinstance(lineage[level], CONTAINERS)]

    @property
    def routes(self) -> Sequence[Route]:
        # A subclass with its own forward may pad, scale or shift: only its weight can be trusted.
        is_stock = type(self.module).forward in STOCK_FORWARDS or self._acts_as_linear
        if is_stock and self._caller_levels == [0]:
            return self.torch_routes()
        return (Override("weight", "bias" if "bias" in self.module._parameters else None),)

    def weight_decoder(self) -> WeightDecoder | None:
        """Not for a float layer's own forward, which may compute in another dtype or fetch its weight."""
        is_known = type(self.module).forward in STOCK_FORWARDS or (self.quantized and self._acts_as_linear)
        return StoredWeightDecoder() if is_known else None

    @cached_property
    def _acts_as_linear(self) -> bool:
        """Whether its own forward gives x·Wᵀ + b for a small made-up weight, whose sums no dtype rounds differently."""
        if self.op != "linear":
            return False
        module, generator = self.module, torch.Generator().manual_seed(0)
        shapes = (2, 3, self.size[1]), (8, self.size[1]), (8,)
        x, weight, bias = (torch.randint(-3, 4, shape, generator=generator, device="cpu").float() for shape in shapes)
        made_up = {"weight": weight} if module.bias is None else {"weight": weight, "bias": bias}
        try:
            with torch.random.fork_rng([]):
                found = type(module).forward(with_parameters(module, made_up), x)
            return torch.equal(found, functional.linear(x, weight, made_up.get("bias")).to(found))
        except Exception:  # it needs more arguments, its real shape or its own device
            return False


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
        return self.original(self.parameter)

    def bias(self) -> Tensor | None:
        return super().bias() if self.takes_bias else None

    def identity(self) -> Sequence[Tensor]:
        return ()

    def contents(self) -> Sequence[Tensor]:
        return (self.original(self.parameter), *super().contents())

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
        return (Override(self.parameter, "bias" if self.takes_bias else None),)
