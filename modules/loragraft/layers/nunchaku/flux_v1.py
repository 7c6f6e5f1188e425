"""The layers of `NunchakuFluxTransformer2dModel` (FLUX v1), the class that SD.Next and ComfyUI load.

All its blocks are one C++ object. Python keeps the checkpoint's factors and vectors, but not its codes, and can send
the object new tensors by name. So a layer here takes low-rank terms and a bias, and nothing that needs its weight.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.deltas import Term
from loragraft.layers.nunchaku import diffusers_names, packing
from loragraft.layers.nunchaku.cpp_layer import CppLayer, cpp_blocks_location
from loragraft.layers.nunchaku.flux_v1_fold import FluxV1FoldRoute
from loragraft.layers.nunchaku.stack_factors import MAX_RANK, StackFactors, fold_cost
from loragraft.routes.base import Route
from loragraft.routes.layer import Layer, Location, Part

DIFFUSERS_NAMES = {
    "out_proj": "attn.to_out.0",
    "out_proj_context": "attn.to_add_out",
    "mlp_fc1": "ff.net.0.proj",
    "mlp_fc2": "ff.net.2",
    "mlp_context_fc1": "ff_context.net.0.proj",
    "mlp_context_fc2": "ff_context.net.2",
}
"""A double block's layers: the C++ name, then diffusers'."""
UNSCALED_RANKS = 32
"""The model's `set_lora_strength` scales every W4A4 rank past this many, and every AWQ rank."""


class FluxV1Layer(CppLayer):
    """A W4A4 layer in FLUX v1's C++ blocks. `FluxV1Loader` asks it for the tensors that fold a stack into it."""

    @property
    def routes(self) -> Sequence[Route]:
        return (FluxV1FoldRoute(),)

    def checkpoint_tensor(self, name: str) -> Tensor:
        """One of this layer's tensors, from the copy that the model keeps in Python. `qweight` has only a shape."""
        return self.lineage[-1]._quantized_part_sd[f"{self.name}.{name}"]

    def identity(self) -> Sequence[Tensor]:
        return (self.checkpoint_tensor("bias"),)

    def bias(self) -> Tensor | None:
        if self.name.endswith("fc2"):
            # Its stored bias cancels the GELU shift, and undoing that needs the weight. This raises the refusal.
            self.dequantize()
        return packing.unpack_vector(self.checkpoint_tensor("bias").to(self.device, torch.float32))

    def estimated_input_rms(self) -> Tensor | None:
        """Input scales to use in place of a calibration: SVDQuant's smoothing factors grow with the input.

        None for an AWQ layer, which has no smoothing, and where all factors are equal.
        """
        smooth = self.lineage[-1]._quantized_part_sd.get(f"{self.name}.smooth")
        if smooth is None or bool((smooth == smooth[0]).all()):
            return None
        return packing.unpack_vector(smooth).abs()

    @property
    def free_ranks(self) -> int:
        return MAX_RANK - self.checkpoint_tensor("lora_up").shape[1]

    def cost(self, terms: Sequence[Term]) -> float | None:
        return fold_cost(self.size, terms, self.free_ranks, gains=False)

    @property
    def follows_lora_strength(self) -> bool:
        """Whether the model's `set_lora_strength` would scale the adapters' ranks and none of the checkpoint's."""
        return self.free_ranks == MAX_RANK - UNSCALED_RANKS

    def folded(self, factors: StackFactors, with_up: bool, unit_strength: bool) -> dict[str, Tensor]:
        """The tensors that replace the checkpoint's. After a change of strength alone, `lora_up` can be left out."""
        device, dtype = self.device, self.dtype
        tensors = {}
        if factors.low_rank_terms:
            tensors["lora_down"] = self._widened("lora_down", factors.down(device, dtype, unit_strength))
            if with_up:
                tensors["lora_up"] = self._widened("lora_up", factors.up(device, dtype))
        change = factors.bias(device)
        if change is not None:
            tensors["bias"] = self.checkpoint_tensor("bias").to(device) + self._stored_order(change)
        return tensors

    def _widened(self, name: str, factor: Tensor) -> Tensor:
        added = packing.pack_up(factor) if name == "lora_up" else packing.pack_down(factor)
        return packing.join([self.checkpoint_tensor(name).to(added), added])

    def _stored_order(self, vector: Tensor) -> Tensor:
        return packing.pack_vector(vector)


class FluxV1Modulation(FluxV1Layer):
    """An AWQ modulation layer in FLUX v1's C++ blocks, loaded by `FluxV1Loader`.

    Unlike the Python AWQ layer it has a low-rank channel, which starts empty. Its factors and bias are not permuted.
    """

    @property
    def follows_lora_strength(self) -> bool:
        return self.free_ranks == MAX_RANK

    def bias(self) -> Tensor | None:
        return diffusers_names.without_scale_ones(self.checkpoint_tensor("bias").to(self.device, torch.float32))

    def _widened(self, name: str, factor: Tensor) -> Tensor:
        axis = 1 if name == "lora_up" else 0
        own = [self.checkpoint_tensor(name).to(factor)] if self.checkpoint_tensor(name).numel() else []
        factor = torch.cat([*own, factor], axis)
        spare = -factor.shape[axis] % packing.TILE
        return nn.functional.pad(factor, (0, spare) if axis else (0, 0, 0, spare))

    def _stored_order(self, vector: Tensor) -> Tensor:
        return vector


class FluxV1Norm(FluxV1Layer):
    """A query or key norm in FLUX v1's C++ blocks. `FluxV1Loader` replaces its float weight with the adapted one."""

    quantized = False
    follows_lora_strength = False

    @property
    def takes_bias(self) -> bool:
        return False

    @property
    def free_ranks(self) -> int:
        return MAX_RANK

    def identity(self) -> Sequence[Tensor]:
        return ()

    def dequantize(self) -> Tensor:
        return self.checkpoint_tensor("weight")

    def bias(self) -> None:
        return None

    def cost(self, terms: Sequence[Term]) -> float:
        return 0.0

    def folded(self, factors: StackFactors, with_up: bool, unit_strength: bool) -> dict[str, Tensor]:
        weight, stack = self.weight(), factors.stack
        for delta, slot in stack.deltas:
            for term in delta.terms:
                weight = weight + term.bind(self.weight).dense().to(weight) * stack.strengths.values[slot]
        return {"weight": weight.flatten()}


def flux_v1_layers(root: Any, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    """Add the layers inside the C++ object, if `root` is FLUX v1."""
    blocks = cpp_blocks_location(root, top, "NunchakuFluxTransformerBlocks")
    return layers if blocks is None else [*layers, *_block_layers(root, blocks)]


def _block_layers(root: Any, blocks: Location) -> Iterator[Layer]:
    checkpoint = root._quantized_part_sd
    for key in sorted(checkpoint):
        name, _, tensor = key.rpartition(".")
        stack, index, leaf = name.split(".", 2)
        location = replace(blocks, name=name)
        block = f"{stack}.{index}."
        if tensor == "weight" and leaf.startswith("norm_"):
            shape = tuple(checkpoint[key].shape)
            yield FluxV1Norm(location, shape, [Part(f"{block}attn.{leaf}", shape)])
        elif tensor == "qweight" and leaf.endswith(".linear"):
            # AWQ codes are stored as int32 (out / 4, in / 2), and W4A4 codes as int8 (out, in / 2).
            size = (checkpoint[key].shape[0] * 4, checkpoint[key].shape[1] * 2)
            yield FluxV1Modulation(location, size, diffusers_names.interleaved_parts(name, size))
        elif tensor == "qweight":
            fc2 = checkpoint[f"{block}mlp_fc2.qweight"].shape
            size = (checkpoint[key].shape[0], checkpoint[key].shape[1] * 2)
            yield FluxV1Layer(location, size, _flux_parts(block, leaf, size, (fc2[0], fc2[1] * 2)))


def _flux_parts(block: str, leaf: str, size: tuple[int, int], fc2: tuple[int, int]) -> list[Part]:
    if leaf.startswith("qkv_proj"):
        return diffusers_names.stacked_parts(
            f"{block}attn.", diffusers_names.IMAGE_QKV if leaf == "qkv_proj" else diffusers_names.TEXT_QKV, size
        )
    if not block.startswith("single"):
        return [Part(block + DIFFUSERS_NAMES[leaf], size)]
    if leaf == "mlp_fc1":
        return [Part(f"{block}proj_mlp", size)]
    return diffusers_names.column_parts(f"{block}proj_out", fc2[0], fc2, is_mlp=leaf == "mlp_fc2")
