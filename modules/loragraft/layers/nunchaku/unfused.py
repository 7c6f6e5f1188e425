"""What Nunchaku's fused kernels do around a layer's product, done in separate steps so that a branch can join in."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.layers.nunchaku import packing
from loragraft.layers.nunchaku.packed_tensors import GELU_SHIFT

HEAD_WIDTH = 128
GROUP = 64
"""INT4 inputs have one scale for so many channels."""


def norm_and_rotate(qkv: Tensor, norm_q: Tensor, norm_k: Tensor, packed_rotary: Tensor) -> Tensor:
    """The QKV kernel's last step, in place: RMS-normalise each head of the queries and keys, and rotate its pairs."""
    heads = qkv.view(-1, 3, qkv.shape[-1] // (3 * HEAD_WIDTH), HEAD_WIDTH)
    sin, cos = packing.unpack_rotary(packed_rotary)[: len(heads), None].unbind(-1)
    rotation = torch.complex(cos, sin)
    for index, weight in enumerate((norm_q, norm_k)):
        normed = functional.rms_norm(heads[:, index].float(), (HEAD_WIDTH,), weight.float(), 1e-6)
        torch.view_as_complex(normed.unflatten(-1, (-1, 2))).mul_(rotation)
        heads[:, index] = normed
    return qkv


def write_for_attention(qkv: Tensor, outputs: tuple[Tensor, ...]) -> None:
    """Fill the inputs of Nunchaku's float16 attention, each (1, heads, padded tokens, 128). It skips NaN keys."""
    heads = qkv.view(-1, 3, outputs[0].shape[1], HEAD_WIDTH).permute(1, 2, 0, 3)
    for role, values, output in zip("qkv", heads, outputs, strict=True):
        spare = output.shape[2] - values.shape[1]
        if spare:
            values = functional.pad(values, (0, 0, 0, spare), value=math.nan if role == "k" else 0)
        tiles = packing.attention_tiles(values, role)
        output[0].view(tiles.shape).copy_(tiles)


def unsigned_forward(layer: Any, hidden: Tensor) -> Tensor:
    """An INT4 MLP's second layer, on GELU's output.

    Its `forward` would give garbage: the layer expects unsigned codes of the shifted input, which only the first
    layer's kernel makes. Here the signed quantizer makes them. Each group is centred, so that its codes run from -7 to
    7, and 7 is added to each. That gives 15 levels where the fused kernel has 16.
    """
    rows = hidden.reshape(-1, hidden.shape[-1])
    low_rank = layer.quantize(rows)[2]  # this channel reads the input as it is
    smooth = packing.unpack_vector(layer.smooth_factor)
    groups = torch.addcdiv(GELU_SHIFT / smooth, rows, smooth).view(len(rows), -1, GROUP)
    groups.sub_(groups.amax(-1, keepdim=True), alpha=0.5)
    codes, scales, _ = _altered(layer, smooth_factor=torch.ones_like(smooth)).quantize(groups.view(rows.shape))
    codes.bitwise_xor_(0x88).sub_(0x11)  # both halves of a byte: plus 8, then minus 1
    output = layer.forward_quant(codes, scales, low_rank, rows.new_empty(len(rows), layer.out_features))
    return output.view(*hidden.shape[:-1], -1)


def signed_product(layer: Any, x: Tensor) -> Tensor:
    """Such a layer's weight times an input of any sign, without its bias."""
    return type(layer).forward(_altered(layer, act_unsigned=False, bias=None), x)


def _altered(layer: Any, **attributes: object) -> Any:
    """A view of the module with other attributes. They hide its parameters of the same name."""
    view = object.__new__(type(layer))
    vars(view).update(vars(layer), **attributes)
    return view
