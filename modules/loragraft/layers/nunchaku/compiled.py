"""Models whose blocks are one C++ object: FLUX v1, which takes factors by name, and Sana, which takes nothing."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.deltas import Term
from loragraft.errors import AdapterError
from loragraft.layers.base import Layer, Location, Part, class_names
from loragraft.layers.nunchaku import names, packing
from loragraft.layers.nunchaku.folding import MAX_RANK, Folding, fold_cost
from loragraft.layers.nunchaku.loading import Load
from loragraft.routes.base import Route

RENAMED = {
    "out_proj": "attn.to_out.0",
    "out_proj_context": "attn.to_add_out",
    "mlp_fc1": "ff.net.0.proj",
    "mlp_fc2": "ff.net.2",
    "mlp_context_fc1": "ff_context.net.0.proj",
    "mlp_context_fc2": "ff_context.net.2",
}
OWN_RANKS = 32
"""`set_lora_strength` scales every W4A4 rank past these, and every AWQ rank."""


class CompiledLayer(Layer):
    """A weight inside the C++ object. Its module is the wrapper of that object; its name is the C++ one."""

    kind = "nunchaku-compiled"

    def __init__(self, location: Location, shape: tuple[int, ...], parts: Sequence[Part]) -> None:
        self._shape, self._parts = shape, parts
        super().__init__(location)

    @classmethod
    def matches(cls, module: Any) -> bool:
        return False

    def describe(self) -> tuple[str, tuple[int, ...]]:
        return {1: "parameter", 2: "linear"}.get(len(self._shape), "conv"), self._shape

    @property
    def parts(self) -> Sequence[Part]:
        return self._parts

    @property
    def tap(self) -> None:
        return None

    @property
    def device(self) -> torch.device:
        return torch.device(self.module.device)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype

    def dequantize(self) -> Tensor:
        raise AdapterError(
            f"the adapter needs the weight of {self.key}, as DoRA, OFT and IA3 do, "
            f"and {type(self.lineage[-1]).__name__} keeps its weights where they can't be read"
        )


class SanaLayer(CompiledLayer):
    refusal = "NunchakuSanaTransformer2DModel keeps this layer in compiled code that takes no adapter"

    @property
    def routes(self) -> Sequence[Route]:
        return ()


class FluxLayer(CompiledLayer):
    """W4A4, with packed factors and a packed bias."""

    @property
    def routes(self) -> Sequence[Route]:
        return (Load(),)

    def kept(self, name: str) -> Tensor:
        """The checkpoint's tensor. The model keeps its factors and vectors in Python, and of the codes the shape."""
        return self.lineage[-1]._quantized_part_sd[f"{self.name}.{name}"]

    def identity(self) -> Sequence[Tensor]:
        return (self.kept("bias"),)

    def bias(self) -> Tensor | None:
        if self.name.endswith("fc2"):  # its stored bias includes a sum over the weight
            self.dequantize()
        return packing.unpack_vector(self.kept("bias").to(self.device, torch.float32))

    def stand_in(self) -> Tensor | None:
        """The input can't be seen, but SVDQuant's smoothing grows with it. AWQ layers have none."""
        smooth = self.lineage[-1]._quantized_part_sd.get(f"{self.name}.smooth")
        return None if smooth is None or bool((smooth == smooth[0]).all()) else packing.unpack_vector(smooth).abs()

    @property
    def free_ranks(self) -> int:
        return MAX_RANK - self.kept("lora_up").shape[1]

    def cost(self, terms: Sequence[Term]) -> float | None:
        return fold_cost(self.size, terms, self.free_ranks, gains=False)

    @property
    def follows_scale(self) -> bool:
        """Whether the model's own strength would scale just the ranks that we add."""
        return self.free_ranks == MAX_RANK - OWN_RANKS

    def folded(self, folding: Folding, with_up: bool, at_one: bool) -> dict[str, Tensor]:
        """The tensors that replace the checkpoint's."""
        tensors, device, dtype = {}, self.device, self.dtype
        if folding.channels:
            tensors["lora_down"] = self._widened("lora_down", folding.down(device, dtype, at_one))
            if with_up:
                tensors["lora_up"] = self._widened("lora_up", folding.up(device, dtype))
        if (change := folding.bias(device)) is not None:
            tensors["bias"] = self.kept("bias").to(device) + self._stored_order(change)
        return tensors

    def _widened(self, name: str, factor: Tensor) -> Tensor:
        added = packing.pack_up(factor) if name == "lora_up" else packing.pack_down(factor)
        return packing.join([self.kept(name).to(added), added])

    def _stored_order(self, vector: Tensor) -> Tensor:
        return packing.pack_vector(vector)


class FluxModulation(FluxLayer):
    """AWQ. In C++ it has a low-rank channel of its own, empty and in plain order."""

    @property
    def follows_scale(self) -> bool:
        return self.free_ranks == MAX_RANK

    def bias(self) -> Tensor | None:
        return names.without_ones(self.kept("bias").to(self.device, torch.float32))

    def _widened(self, name: str, factor: Tensor) -> Tensor:
        axis = 1 if name == "lora_up" else 0
        own = [self.kept(name).to(factor)] if self.kept(name).numel() else []
        factor = torch.cat([*own, factor], axis)
        spare = -factor.shape[axis] % packing.TILE
        return nn.functional.pad(factor, (0, spare) if axis else (0, 0, 0, spare))

    def _stored_order(self, vector: Tensor) -> Tensor:
        return vector


class FluxNorm(FluxLayer):
    quantized = False
    follows_scale = False

    @property
    def takes_bias(self) -> bool:
        return False

    @property
    def free_ranks(self) -> int:
        return MAX_RANK

    def identity(self) -> Sequence[Tensor]:
        return ()

    def dequantize(self) -> Tensor:
        return self.kept("weight")

    def bias(self) -> None:
        return None

    def cost(self, terms: Sequence[Term]) -> float:
        return 0.0

    def folded(self, folding: Folding, with_up: bool, at_one: bool) -> dict[str, Tensor]:
        weight, stack = self.weight(), folding.stack
        for delta, slot in stack.deltas:
            for term in delta.terms:
                weight = weight + term.bind(self.weight).dense().to(weight) * stack.strengths.values[slot]
        return {"weight": weight.flatten()}


def compiled_blocks(root: Any, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    blocks = getattr(root._modules.get("transformer_blocks"), "0", None)
    kinds = class_names(blocks)
    if blocks is None or not kinds & {"NunchakuFluxTransformerBlocks", "NunchakuSanaTransformerBlocks"}:
        return layers
    inside = replace(top, lineage=(weakref.ref(blocks), *top.lineage))
    found = _flux_layers if "NunchakuFluxTransformerBlocks" in kinds else _sana_layers
    return [*layers, *found(root, inside)]


def _flux_layers(root: Any, inside: Location) -> Iterator[Layer]:
    kept = root._quantized_part_sd
    for key in sorted(kept):
        name, _, tensor = key.rpartition(".")
        stack, index, leaf = name.split(".", 2)
        location, block = replace(inside, name=name), f"{stack}.{index}."
        if tensor == "weight" and leaf.startswith("norm_"):
            shape = tuple(kept[key].shape)
            yield FluxNorm(location, shape, [Part(f"{block}attn.{leaf}", shape)])
        elif tensor == "qweight" and leaf.endswith(".linear"):
            size = (kept[key].shape[0] * 4, kept[key].shape[1] * 2)
            yield FluxModulation(location, size, names.interleaved(name, size))
        elif tensor == "qweight":
            fc2 = kept[f"{block}mlp_fc2.qweight"].shape
            size = (kept[key].shape[0], kept[key].shape[1] * 2)
            yield FluxLayer(location, size, _flux_parts(block, leaf, size, (fc2[0], fc2[1] * 2)))


def _flux_parts(block: str, leaf: str, size: tuple[int, int], fc2: tuple[int, int]) -> list[Part]:
    if leaf.startswith("qkv_proj"):
        return names.stacked(f"{block}attn.", names.IMAGE_QKV if leaf == "qkv_proj" else names.TEXT_QKV, size)
    if not block.startswith("single"):
        return [Part(block + RENAMED[leaf], size)]
    if leaf == "mlp_fc1":
        return [Part(f"{block}proj_mlp", size)]
    return names.columns(f"{block}proj_out", fc2[0], fc2, is_mlp=leaf == "mlp_fc2")


def _sana_layers(root: Any, inside: Location) -> Iterator[Layer]:
    """Listed only so that an adapter for them is refused by name, and not taken for another model's."""
    config = root.config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    hidden = int(width * config["mlp_ratio"])
    shapes: dict[str, tuple[int, ...]] = {
        f"attn{index}.{name}": (width, width) for index in (1, 2) for name in (*names.IMAGE_QKV, "to_out.0")
    }
    shapes |= {"ff.conv_inverted": (2 * hidden, width, 1, 1), "ff.conv_point": (width, hidden, 1, 1)}
    for index in range(config["num_layers"]):
        for leaf, shape in shapes.items():
            name = f"transformer_blocks.{index}.{leaf}"
            yield SanaLayer(replace(inside, name=name), shape, [Part(name, shape)])
