"""The layers of `NunchakuFluxTransformer2dModel` (FLUX v1), the class that SD.Next and ComfyUI load.

All its blocks are one C++ object, to which Python can send new tensors by name. So a layer here can only fold. Python
keeps the checkpoint's factors and vectors; whatever needs the weight reads the codes from the checkpoint file.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Relative, Term
from loragraft.layers.nunchaku import diffusers_names, packing
from loragraft.layers.nunchaku.cpp_layer import CppLayer, cpp_blocks_location
from loragraft.layers.nunchaku.flux_v1_checkpoint import FluxV1Checkpoint, FluxV1Tensors, find_checkpoint
from loragraft.layers.nunchaku.flux_v1_fold import FluxV1FoldRoute
from loragraft.layers.nunchaku.flux_v1_replay import FluxV1Replay
from loragraft.layers.nunchaku.gains import rescaled_tensors
from loragraft.layers.nunchaku.packed_tensors import FACTORS
from loragraft.layers.nunchaku.stack_factors import MAX_RANK, StackFactors, fold_cost, negates_inputs
from loragraft.routes.base import Route
from loragraft.routes.layer import Layer, Location, Part

DOUBLE_BLOCK = {
    "qkv_proj": "attn.to_qkv",
    "qkv_proj_context": "attn.add_qkv_proj",
    "out_proj": "attn.to_out.0",
    "out_proj_context": "attn.to_add_out",
    "mlp_fc1": "ff.net.0.proj",
    "mlp_fc2": "ff.net.2",
    "mlp_context_fc1": "ff_context.net.0.proj",
    "mlp_context_fc2": "ff_context.net.2",
}
SINGLE_BLOCK = {"qkv_proj": "attn.to_qkv", "out_proj": "attn.to_out"}
"""Layers by their C++ name, with the name that the V2 class gives them if that is another."""


class FluxV1Layer(CppLayer):
    """A W4A4 layer in FLUX v1's C++ blocks. `FluxV1Loader` asks it for the tensors that fold a stack into it.

    With the checkpoint file it has V2's name and identity, so that the two classes share that file's calibration.
    """

    partner: FluxV1Layer | None = None
    """The other layer of its MLP. The C++ side aborts the process unless the two have one rank."""

    input_note: str | None = "replayed tokens"

    def __init__(
        self, location: Location, shape: tuple[int, ...], parts: Sequence[Part], checkpoint: FluxV1Checkpoint | str
    ) -> None:
        self.cpp_name, self._checkpoint = location.name, checkpoint
        self.has_file = isinstance(checkpoint, FluxV1Checkpoint)
        super().__init__(replace(location, name=_v2_name(location.name)) if self.has_file else location, shape, parts)

    @property
    def routes(self) -> Sequence[Route]:
        return (FluxV1FoldRoute(),)

    def base_tensors(self) -> FluxV1Tensors:
        return FluxV1Tensors(self.cpp_name, self.lineage[-1]._quantized_part_sd, self._checkpoint)

    def identity(self) -> Sequence[Tensor]:
        if isinstance(self._checkpoint, str):
            return (self.base_tensors().get("bias"),)
        return (self._checkpoint.mapped(f"{self.cpp_name}.qweight"),)

    def dequantize(self) -> Tensor:
        return self.base_tensors().w4a4_weight(self.device)

    def bias(self) -> Tensor | None:
        base = self.base_tensors()
        return base.w4a4_bias(self.device, self._is_unsigned(base))

    def estimated_input_rms(self) -> Tensor | None:
        """Input scales to use until there is a calibration: SVDQuant's smoothing factors grow with the input.

        None for an AWQ layer, which has no smoothing, and where all factors are equal.
        """
        smooth = self.base_tensors().optional("smooth_factor")
        if smooth is None or bool((smooth == smooth[0]).all()):
            return None
        return packing.unpack_vector(smooth).abs()

    @property
    def free_ranks(self) -> int:
        return MAX_RANK - self.base_tensors().get("proj_up").shape[1]

    def cost(self, terms: Sequence[Term]) -> float | None:
        """None for gains without the file. Compressing them then asks for the weight, whose error has the remedy."""
        if not self.has_file and any(isinstance(term, Relative) for term in terms):
            return None
        if negates_inputs(terms) and self._is_unsigned(self.base_tensors()):
            return None
        return fold_cost(self.size, terms, self.free_ranks)

    def folded(self, base: FluxV1Tensors, factors: StackFactors | None, rank: int, unit: bool) -> dict[str, Tensor]:
        """The tensors that replace the checkpoint's, with `rank` more ranks: the stack's, then zeros.

        `unit`: the factors are for strength 1, and the kernels will scale them.
        """
        device, dtype = self.device, self.dtype
        tensors = {} if factors is None else self._rescaled(base, factors)
        if rank:
            up = torch.zeros(self.size[0], 0, device=device, dtype=dtype)
            down = torch.zeros(0, self.size[1], device=device, dtype=dtype)
            if factors is not None and factors.low_rank_terms:
                up, down = factors.up(device, dtype), factors.down(device, dtype, unit)
            spare = rank - len(down)
            if spare:
                up, down = functional.pad(up, (0, spare)), functional.pad(down, (0, 0, 0, spare))
            for name, added in zip(FACTORS, (down, up), strict=True):
                own = tensors[name] if name in tensors else base.get(name)
                tensors[name] = self._joined(name, own.to(added), added)
        return tensors

    def _rescaled(self, base: FluxV1Tensors, factors: StackFactors) -> dict[str, Tensor]:
        return rescaled_tensors(self, base, factors, bool(factors.gains) and self._is_unsigned(base))

    def _joined(self, name: str, own: Tensor, added: Tensor) -> Tensor:
        return packing.join([own, packing.pack_up(added) if name == "proj_up" else packing.pack_down(added)])

    def _is_unsigned(self, base: FluxV1Tensors) -> bool:
        """An MLP's second layer is, in INT4. NVFP4's scales are 8-bit."""
        return self.cpp_name.endswith("fc2") and base.get("wscales").element_size() > 1


class FluxV1Modulation(FluxV1Layer):
    """An AWQ modulation layer in FLUX v1's C++ blocks, loaded by `FluxV1Loader`.

    Unlike the Python AWQ layer it has a low-rank channel, which starts empty. Its factors and bias are not permuted.
    """

    input_note = None

    def dequantize(self) -> Tensor:
        base, device = self.base_tensors(), self.device
        weight, down = base.awq_weight(device), base.get("proj_down", device)
        return weight.addmm_(base.get("proj_up", device).float(), down.float()) if len(down) else weight

    def bias(self) -> Tensor | None:
        return diffusers_names.without_scale_ones(self.base_tensors().get("bias", self.device).float())

    def cost(self, terms: Sequence[Term]) -> float | None:
        """It has no scale for a column, so only gains of rows fold."""
        if any(isinstance(term, Relative) and term.right is not None for term in terms):
            return None
        return super().cost(terms)

    def _rescaled(self, base: FluxV1Tensors, factors: StackFactors) -> dict[str, Tensor]:
        device, tensors = self.device, {}
        gains = factors.gain("left", device)
        if gains is not None:
            tensors = {name: base.get(name, device) * gains for name in ("wscales", "wzeros")}
            if len(base.get("proj_down")):
                tensors["proj_up"] = base.get("proj_up", device) * gains[:, None]
        change = factors.bias(device)
        if change is not None:
            tensors["bias"] = base.get("bias", device) + change
        return tensors

    def _joined(self, name: str, own: Tensor, added: Tensor) -> Tensor:
        return torch.cat([own, added], 1 if name == "proj_up" else 0) if own.numel() else added


class FluxV1Norm(FluxV1Layer):
    """A query or key norm in FLUX v1's C++ blocks. `FluxV1Loader` replaces its float weight with the adapted one."""

    quantized = False

    @property
    def takes_bias(self) -> bool:
        return False

    @property
    def free_ranks(self) -> int:
        return MAX_RANK

    def identity(self) -> Sequence[Tensor]:
        return ()

    def dequantize(self) -> Tensor:
        return self.base_tensors().get("weight")

    def bias(self) -> None:
        return None

    def cost(self, terms: Sequence[Term]) -> float:
        return 0.0

    def folded(self, base: FluxV1Tensors, factors: StackFactors | None, rank: int, unit: bool) -> dict[str, Tensor]:
        if factors is None:
            return {}
        weight, stack = self.weight(), factors.stack
        for delta, slot in stack.deltas:
            for term in delta.terms:
                weight = weight + term.bind(self.weight).dense().to(weight) * stack.strengths.values[slot]
        return {"weight": weight.flatten()}


def flux_v1_layers(root: Any, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    """Add the layers inside the C++ object, if `root` is FLUX v1.

    The float layers that IP-Adapter and PuLID keep among the blocks are left out: with them, the model would count as
    another checkpoint, and lose its calibration.
    """
    blocks = cpp_blocks_location(root, top, "NunchakuFluxTransformerBlocks")
    if blocks is None:
        return layers
    checkpoint = find_checkpoint(top.checkpoint_files(), root._quantized_part_sd)
    inside = {layer.cpp_name: layer for layer in _block_layers(root, blocks, checkpoint)}
    for name, first in inside.items():
        if name.endswith("fc1"):
            second = inside[name.removesuffix("1") + "2"]
            first.partner, second.partner = second, first
    linears = [layer for layer in inside.values() if layer.quantized]
    replay = FluxV1Replay(linears, [layer for layer in linears if isinstance(layer, FluxV1Modulation)])
    for layer in linears:
        layer.input_replay = replay
    outside = [layer for layer in layers if not layer.name.partition(".")[0].endswith("_blocks")]
    return [*outside, *inside.values()]


def _block_layers(root: Any, blocks: Location, checkpoint: FluxV1Checkpoint | str) -> Iterator[FluxV1Layer]:
    held = root._quantized_part_sd
    for key in sorted(held):
        name, _, tensor = key.rpartition(".")
        block, leaf = _split(name)
        location = replace(blocks, name=name)
        if tensor == "weight" and leaf.startswith("norm_"):
            shape = tuple(held[key].shape)
            yield FluxV1Norm(location, shape, [Part(f"{block}attn.{leaf}", shape)], checkpoint)
        elif tensor == "qweight" and leaf.endswith(".linear"):
            # AWQ codes are stored as int32 (out / 4, in / 2), and W4A4 codes as int8 (out, in / 2).
            size = (held[key].shape[0] * 4, held[key].shape[1] * 2)
            yield FluxV1Modulation(location, size, diffusers_names.interleaved_parts(name, size), checkpoint)
        elif tensor == "qweight":
            fc2 = held[f"{block}mlp_fc2.qweight"].shape
            size = (held[key].shape[0], held[key].shape[1] * 2)
            yield FluxV1Layer(location, size, _flux_parts(block, leaf, size, (fc2[0], fc2[1] * 2)), checkpoint)


def _split(name: str) -> tuple[str, str]:
    """A layer's block, with its final dot, and the rest of its name."""
    stack, index, leaf = name.split(".", 2)
    return f"{stack}.{index}.", leaf


def _v2_name(name: str) -> str:
    block, leaf = _split(name)
    return block + (SINGLE_BLOCK if block.startswith("single") else DOUBLE_BLOCK).get(leaf, leaf)


def _flux_parts(block: str, leaf: str, size: tuple[int, int], fc2: tuple[int, int]) -> list[Part]:
    if leaf.startswith("qkv_proj"):
        return diffusers_names.stacked_parts(
            f"{block}attn.", diffusers_names.IMAGE_QKV if leaf == "qkv_proj" else diffusers_names.TEXT_QKV, size
        )
    if not block.startswith("single"):
        return [Part(block + DOUBLE_BLOCK[leaf], size)]
    if leaf == "mlp_fc1":
        return [Part(f"{block}proj_mlp", size)]
    return diffusers_names.column_parts(f"{block}proj_out", fc2[0], fc2, is_mlp=leaf == "mlp_fc2")
