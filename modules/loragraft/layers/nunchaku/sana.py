"""The layers of `NunchakuSanaTransformer2DModel`, whose C++ blocks have no API for adapters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from loragraft.errors import AdapterError
from loragraft.layers.nunchaku import diffusers_names
from loragraft.layers.nunchaku.cpp_layer import CppLayer, cpp_blocks_location
from loragraft.routes.base import Route
from loragraft.routes.layer import Layer, Location, Part


class SanaLayer(CppLayer):
    """A layer in Sana's C++ blocks, listed so that the planner refuses an adapter for it by name.

    Without it, a Sana adapter would be reported as made for another model.
    """

    refusal = "NunchakuSanaTransformer2DModel keeps this layer in compiled code that takes no adapter"

    @property
    def routes(self) -> Sequence[Route]:
        return ()

    def dequantize(self) -> Tensor:
        raise AdapterError(f"{self.key}: {self.refusal}")


def sana_layers(root: Any, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    """Add the layers inside the C++ object, if `root` is Nunchaku's Sana."""
    blocks = cpp_blocks_location(root, top, "NunchakuSanaTransformerBlocks")
    return layers if blocks is None else [*layers, *_block_layers(root, blocks)]


def _block_layers(root: Any, blocks: Location) -> Iterator[Layer]:
    """The shapes come from the model's config, and the names are diffusers'."""
    config = root.config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    hidden = int(width * config["mlp_ratio"])
    shapes: dict[str, tuple[int, ...]] = {
        f"attn{index}.{name}": (width, width) for index in (1, 2) for name in (*diffusers_names.IMAGE_QKV, "to_out.0")
    }
    shapes |= {"ff.conv_inverted": (2 * hidden, width, 1, 1), "ff.conv_point": (width, hidden, 1, 1)}
    for index in range(config["num_layers"]):
        for leaf, shape in shapes.items():
            name = f"transformer_blocks.{index}.{leaf}"
            yield SanaLayer(replace(blocks, name=name), shape, [Part(name, shape)])
