"""The table of layer kinds. A new quantizer is one file and one line here."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn

from loragraft.layers.base import Layer, Location
from loragraft.layers.bnb import Bnb4BitLayer, BnbInt8Layer
from loragraft.layers.fp8 import CastLayer, ScaledLayer
from loragraft.layers.gguf import GGUFLayer
from loragraft.layers.gptqmodel import AWQLayer, GPTQLayer
from loragraft.layers.higgs import HiggsLayer
from loragraft.layers.nunchaku import NUNCHAKU_FLAVOURS, NUNCHAKU_KINDS
from loragraft.layers.plain import PlainLayer
from loragraft.layers.quanto import QuantoLayer
from loragraft.layers.sdnq.layer import SDNQLayer
from loragraft.layers.torchao import TorchAOLayer
from loragraft.layers.transposed import TransposedLayer
from loragraft.layers.unknown import FakeQuantizedLayer, UnknownLayer

KINDS: tuple[type[Layer], ...] = (
    SDNQLayer,
    *NUNCHAKU_KINDS,
    GGUFLayer,
    Bnb4BitLayer,
    BnbInt8Layer,
    TorchAOLayer,
    QuantoLayer,
    ScaledLayer,
    CastLayer,
    AWQLayer,
    GPTQLayer,
    HiggsLayer,
    FakeQuantizedLayer,
    PlainLayer,
    TransposedLayer,
    UnknownLayer,
)
"""The first match wins. Most quantized layers subclass a torch layer, so the plain one comes late."""

FLAVOURS: tuple[Callable[[nn.Module, Location, list[Layer]], Sequence[Layer]], ...] = (*NUNCHAKU_FLAVOURS,)
"""Each is given a component, its spot and the layers found in it, and returns the layers as they really are."""
