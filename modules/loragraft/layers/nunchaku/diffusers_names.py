"""Where Nunchaku's model classes keep the weights that adapter files know by diffusers' names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.layers.plain import PlainLayer
from loragraft.layers.subclasses import class_names
from loragraft.routes.layer import Layer, Location, Part

IMAGE_QKV = ("to_q", "to_k", "to_v")
TEXT_QKV = ("add_q_proj", "add_k_proj", "add_v_proj")
FUSED_QKV = {"to_qkv": IMAGE_QKV, "fused_module": IMAGE_QKV, "add_qkv_proj": TEXT_QKV, "to_added_qkv": TEXT_QKV}
Z_IMAGE_MLP = re.compile(r"(.*feed_forward\.)net\.(0\.proj|2)")


def stacked_parts(prefix: str, members: Sequence[str], size: tuple[int, int]) -> list[Part]:
    """A layer that holds several weights of one height, one below the other, such as query, key and value."""
    height = size[0] // len(members)
    spans = (slice(index * height, (index + 1) * height) for index in range(len(members)))
    return [Part(prefix + member, (height, size[1]), rows) for member, rows in zip(members, spans, strict=True)]


def interleaved_parts(name: str, size: tuple[int, int]) -> list[Part]:
    """A modulation layer, whose shifts, scales and gates alternate row by row instead of following each other."""
    height, width = size
    return [Part(name, size, torch.arange(height, device="cpu").view(width, -1).T.flatten())]


def without_scale_ones(bias: Tensor) -> Tensor:
    """An interleaved modulation layer's bias as diffusers has it: Nunchaku's checkpoints add the scales' 1 to it."""
    return bias - (torch.arange(len(bias), device=bias.device) % 3 == 1).to(bias.dtype)


def column_parts(name: str, attention: int, mlp: tuple[int, int], is_mlp: bool) -> list[Part]:
    """A single block's output projection: `attention` columns for one layer, then the MLP's for another."""
    cols = slice(attention, attention + mlp[1]) if is_mlp else slice(0, attention)
    return [Part(name, (mlp[0], attention + mlp[1]), cols=cols)]


def renamed_parts(layer: Layer) -> list[Part]:
    """The diffusers weights in a Python layer that has another name or order; none if it has diffusers' own."""
    parent_name, _, leaf = layer.name.rpartition(".")
    prefix = f"{parent_name}." if parent_name else ""
    parent, grandparent = [*layer.lineage[1:3], None, None][:2]
    if leaf in FUSED_QKV and FUSED_QKV[leaf][0] not in getattr(parent, "_modules", ()):
        return stacked_parts(prefix, FUSED_QKV[leaf], layer.size)
    if type(parent).__name__.startswith("NunchakuAdaLayerNormZero") or (
        parent_name.endswith("_mod") and type(grandparent).__name__.startswith("NunchakuQwenImage")
    ):
        return interleaved_parts(layer.name, layer.size)
    match = Z_IMAGE_MLP.fullmatch(layer.name)
    if match and _is_z_image(layer.lineage[-1]):
        return stacked_parts(match[1], ("w2",) if match[2] == "2" else ("w3", "w1"), layer.size)
    if leaf == "w13" and "ComfyNunchakuZImageFeedForward" in class_names(parent):
        return stacked_parts(prefix, ("w3", "w1"), layer.size)
    if hasattr(parent, "mlp_fc2") and hasattr(parent, "qkv_proj"):
        return _flux2_single(layer, prefix, leaf, parent)
    if hasattr(parent, "mlp_fc2") and hasattr(parent, "act_mlp"):  # a FLUX.1 single block
        if leaf == "mlp_fc1":
            return [Part(f"{prefix}proj_mlp", layer.size)]
        return column_parts(f"{prefix}proj_out", layer.size[0], layer.size, is_mlp=True)
    fc2 = getattr(grandparent, "mlp_fc2", None)
    if leaf == "to_out" and fc2 is not None:  # the attention's columns of a FLUX.1 single block's `proj_out`
        name = f"{prefix.removesuffix('attn.')}proj_out"
        return column_parts(name, layer.size[1], (fc2.out_features, fc2.in_features), is_mlp=False)
    return []


def _flux2_single(layer: Layer, prefix: str, leaf: str, attention: Any) -> list[Part]:
    """nunchaku_lite (a07fa2d) splits FLUX.2's `to_qkv_mlp_proj` by rows, and its `to_out` by columns."""
    qkv, fc1 = attention.qkv_proj, attention.mlp_fc1
    out, fc2 = attention.out_proj, attention.mlp_fc2
    if leaf in ("out_proj", "mlp_fc2"):
        return column_parts(f"{prefix}to_out", out.in_features, (fc2.out_features, fc2.in_features), leaf == "mlp_fc2")
    cut, height = qkv.out_features, qkv.out_features + fc1.out_features
    span = slice(0, cut) if leaf == "qkv_proj" else slice(cut, height)
    return [Part(f"{prefix}to_qkv_mlp_proj", (height, layer.size[1]), span=span)]


def _is_z_image(root: nn.Module) -> bool:
    return "ZImageTransformer2DModel" in class_names(root)


class _ZImageFloatLayer(PlainLayer):
    """A float feed-forward layer of a Z-Image refiner, listed under the names that adapter files use."""

    @property
    def parts(self) -> Sequence[Part]:
        return renamed_parts(self)


def z_image_refiners(root: nn.Module, top: Location, layers: list[Layer]) -> Sequence[Layer]:
    """Nunchaku rebuilds Z-Image's feed-forward layers even in the refiners that it leaves in float."""
    if not _is_z_image(root):
        return layers
    return [
        _ZImageFloatLayer(layer.location) if type(layer) is PlainLayer and Z_IMAGE_MLP.fullmatch(layer.name) else layer
        for layer in layers
    ]
