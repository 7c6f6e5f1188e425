"""The table of layer kinds. A new quantizer is a `Layer` subclass and a line in `KINDS`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn

from loragraft.layers.bnb import Bnb4BitLayer, BnbInt8Layer
from loragraft.layers.comfy import COMFY_KINDS
from loragraft.layers.fp8 import CastLayer, ScaledLayer
from loragraft.layers.generic import FakeQuantizedLayer, GenericLayer
from loragraft.layers.gguf import GGUFLayer
from loragraft.layers.gptqmodel import AWQLayer, GPTQLayer
from loragraft.layers.higgs import HiggsLayer
from loragraft.layers.nunchaku import NUNCHAKU_FLAVOURS, NUNCHAKU_KINDS
from loragraft.layers.plain import PlainLayer
from loragraft.layers.quanto import QuantoLayer
from loragraft.layers.sdnq.layer import SDNQLayer
from loragraft.layers.torchao import TorchAOLayer
from loragraft.layers.transposed import TransposedLayer
from loragraft.routes.layer import Layer, Location

KINDS: tuple[type[Layer], ...] = (
    SDNQLayer,
    *NUNCHAKU_KINDS,
    *COMFY_KINDS,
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
    GenericLayer,
)
"""The first match wins. Most quantized layers subclass a torch layer, so the plain one comes late."""

REVISERS: tuple[Callable[[nn.Module, Location, list[Layer]], Sequence[Layer]], ...] = (*NUNCHAKU_FLAVOURS,)
"""For what no single module shows, such as weights inside a compiled block or layers that were renamed.

Each is given a component, its location and the layers that `KINDS` found in it, and returns the corrected list.
"""
