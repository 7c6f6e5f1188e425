"""The table of layer kinds. A new quantizer is one file and one line here."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn

from loragraft.layers.base import Layer, Spot
from loragraft.layers.plain import PlainLayer
from loragraft.layers.sdnq import SDNQLayer

KINDS: tuple[type[Layer], ...] = (
    SDNQLayer,
    PlainLayer,
)
"""The first match wins. Most quantized layers subclass a torch layer, so the plain one comes late."""

FLAVOURS: tuple[Callable[[nn.Module, Spot, list[Layer]], Sequence[Layer]], ...] = ()
"""Each is given a component, its spot and the layers found in it, and returns the layers as they really are."""
