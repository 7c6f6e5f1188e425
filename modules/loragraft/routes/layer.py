"""The `Layer` protocol: what routes, hosting and calibration may ask of a layer, whatever quantized it."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from loragraft.deltas import Index
from loragraft.routes import offload
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import Branch
from loragraft.routes.in_place import InPlace, WeightDecoder

COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True, eq=False)
class Location:
    """Where a module is. `lineage` is the module, then its ancestors up to the component, all held weakly.

    `device` is where the host says the model runs, if it knows better than the weights do.
    `checkpoint_files` lists the files that the host says the component may have been loaded from.
    `original` is `Host.original`, and `dtype` is `Host.compute_dtype`.
    """

    component: str
    name: str
    lineage: tuple[weakref.ref[nn.Module], ...]
    device: torch.device | None = None
    checkpoint_files: Callable[[], Iterable[Path]] = tuple
    original: Callable[[nn.Module, str], Tensor | None] | None = None
    dtype: torch.dtype | None = None


@dataclass(frozen=True, eq=False)
class Part:
    """A weight that files name, or a cut of it, as held by a layer: layer[rows] = weight[span, cols].

    `shape` is the whole named weight's. It is cut one way at most; if by columns, the first layer takes its bias.
    """

    name: str
    shape: tuple[int, ...]
    rows: Index = None
    cols: slice | None = None
    span: slice | None = None

    @property
    def cut(self) -> slice | None:
        return self.span or self.cols


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


@dataclass(frozen=True, eq=False)
class InputView:
    """Where calibration can see a layer's input. A fused layer's own forward may never be given it.

    module: whose forward is watched. Calibration keeps only the two functions, so they must hold it weakly.
    pick: takes that forward's (args, kwargs) to a (..., channels) tensor; anything else is passed over.
    derive: takes some rows of it, (n, channels), to the layer's input for those rows.
    """

    module: nn.Module
    pick: Callable[[tuple[Any, ...], dict[str, Any]], Any] = first_argument
    derive: Callable[[Tensor], Tensor] | None = None


ReplayedInputs = Callable[[bool], Iterable[tuple[Sequence[str], Tensor]]]
"""One forward's inputs: rows (n, channels), each with the names of the layers that read them.

With False it gives only those that cost nothing. With True it runs a part of the model again for the rest.
"""


class InputReplay(Protocol):
    """How calibration gets the inputs of layers that no module shows. The layers of one component share it."""

    def watch(self, on_forward: Callable[[ReplayedInputs], None]) -> list[Mount]:
        """Mounts that call `on_forward` once in each forward of the component, and change no result."""


class Layer(ABC):
    """One weight of the model, as routes, hosting and calibration see it.

    Each quantizer has a subclass in `layers/`, which implements `matches` and `dequantize` and overrides what differs.
    It holds its module weakly, so it must not keep the module's tensors either.
    """

    kind: ClassVar[str]
    quantized: ClassVar[bool] = True
    refusal = "it offers no way in"
    """Why it has no routes, if it has none."""
    offload_mount: Callable[[], Mount] | None = None
    """Makes a mount that must be on whenever anything of ours is on this layer, such as one that steers offloading."""
    input_replay: InputReplay | None = None
    """Where calibration gets its input if it has no `input_view`."""
    input_note: str | None = None
    """For the report: how `input_view` arrives at the layer's input, where it can't see that directly."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.component, self.name = location.component, location.name
        self.op, self.shape = self.describe()
        self.size = (self.shape[0], math.prod(self.shape[1:]))

    @classmethod
    @abstractmethod
    def matches(cls, module: Any) -> bool:
        """Whether the module is of this kind. It imports no quantizer."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The base weight in its logical order, with no adapter in it. The module's tensors are resident."""

    def describe(self) -> tuple[str, tuple[int, ...]]:
        """The operation and the logical weight's shape. A quantized `weight` has neither."""
        module = self.module
        if isinstance(module, nn.modules.conv._ConvNd):
            wide, narrow = module.out_channels, module.in_channels
            if module.transposed:
                return "conv_transpose", (narrow, wide // module.groups, *module.kernel_size)
            return "conv", (wide, narrow // module.groups, *module.kernel_size)
        if isinstance(module, nn.Embedding):
            return "embedding", (module.num_embeddings, module.embedding_dim)
        return "linear", (module.out_features, module.in_features)

    @property
    def key(self) -> str:
        return f"{self.component}.{self.name}" if self.component else self.name

    @property
    def lineage(self) -> list[Any]:
        modules = [reference() for reference in self.location.lineage]
        if modules[0] is None:
            raise RuntimeError(f"{self.key} has been unloaded")
        return [module for module in modules if module is not None]

    @property
    def module(self) -> Any:
        module = self.location.lineage[0]()
        return self.lineage[0] if module is None else module

    @property
    def callers(self) -> list[Any]:
        """The modules whose forwards use this weight."""
        return [self.module]

    def original(self, name: str) -> Any:
        """One of the module's tensors as the checkpoint has it, even while the host has patched it; or None."""
        ask = self.location.original
        kept = None if ask is None else ask(self.module, name)
        return offload.stored(self.module, name) if kept is None else kept

    def remove_inherited(self) -> None:  # noqa: B027 (most layers carry adapters in interceptors only)
        """Undo a fold that no graft holds, as in a deep copy of an adapted model."""

    def input_view(self) -> InputView | None:
        """Where calibration can see this layer's input, or None if that is nowhere."""
        return InputView(self.module)

    def estimated_input_rms(self) -> Tensor | None:
        """An (in,) guess at the input's RMS from the stored tensors, which weights a compression until calibration."""
        return None

    @property
    def parts(self) -> Sequence[Part]:
        """The names under which files address it."""
        return (Part(self.name, self.shape),)

    @property
    def routes(self) -> Sequence[Route]:
        return self.torch_routes()

    def torch_routes(self) -> Sequence[Route]:
        """Those that need no kernel of ours, for a layer that is really called."""
        decoder = self.weight_decoder() if InPlace.suits(self) else None
        return (Branch(),) if decoder is None else (InPlace(decoder), Branch())

    def weight_decoder(self) -> WeightDecoder | None:
        """For a linear whose forward is to make a dense weight and multiply by it."""
        return None

    @property
    def takes_bias(self) -> bool:
        return self.op != "embedding"

    @property
    def device(self) -> torch.device:
        """Where it runs, which need not be where it rests."""
        device = self.location.device or offload.execution_device(self.lineage)
        if device is not None:
            return device
        tensors = chain(self.module._parameters.values(), self.module._buffers.values())
        return next((tensor.device for tensor in tensors if tensor is not None), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        """What it probably computes in. Routes follow the input if that turns out otherwise."""
        if self.location.dtype is not None:
            return self.location.dtype
        nearby = (parameter for module in self.lineage for parameter in module.parameters())
        return next((parameter.dtype for parameter in nearby if parameter.dtype in COMPUTE_DTYPES), torch.float32)

    def weight(self) -> Tensor:
        """The base weight: float32, of `size`, on `device`. Read only."""
        device = self.device
        if device.type == "meta":
            return torch.empty(self.size, device=device)
        with offload.resident(self.lineage):
            return self.dequantize().detach().to(device).float().reshape(self.size)

    def bias(self) -> Tensor | None:
        """The bias that the forward really adds: float32, on `device`."""
        with offload.resident(self.lineage):
            bias = self.original("bias")
            return bias.detach().to(self.device, torch.float32, copy=True) if isinstance(bias, Tensor) else None

    def identity(self) -> Sequence[Tensor]:
        """Stored tensors that tell this checkpoint from others, and that neither running nor hosting changes.

        Sample them within `offload.read_from_disk` if the model may be offloaded to disk.
        """
        tensor = self.original("weight")
        return (tensor,) if isinstance(tensor, Tensor) else ()

    def contents(self) -> Sequence[Tensor]:
        """Stored tensors that show a change of its weight or bias, and that neither running nor hosting changes."""
        return self.identity()

    @staticmethod
    def _tensors(module: nn.Module) -> list[Tensor]:
        return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]
