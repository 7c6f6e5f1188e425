"""Putting gains (DoRA, IA3) and a change of bias into a W4A4 layer's scales. Both fold routes use it."""

from __future__ import annotations

import torch
from torch import Tensor

from loragraft.errors import AdapterError
from loragraft.layers.nunchaku import packing
from loragraft.layers.nunchaku.packed_tensors import GELU_SHIFT, PackedTensors
from loragraft.layers.nunchaku.stack_factors import StackFactors
from loragraft.routes.layer import Layer


def rescaled_tensors(layer: Layer, base: PackedTensors, factors: StackFactors, unsigned: bool) -> dict[str, Tensor]:
    """The layer's own tensors that the stack's gains and change of bias replace, packed."""
    if factors.is_low_rank:
        return {}
    device = layer.device
    tensors: dict[str, Tensor] = {}
    rows = factors.gain("left", device)
    if rows is not None:
        tensors |= _with_row_gains(base, rows, layer.dtype)
    columns = factors.gain("right", device)
    if columns is not None:
        if unsigned and bool((columns < 0).any()):
            raise AdapterError(
                f"{layer.key} has unsigned inputs, and at this strength a fold would negate some; use a strength "
                'from 0 to 1, or route="branch" on any model but FLUX v1'
            )
        tensors |= _with_column_gains(base, columns, layer.dtype)
    change = factors.bias(device)
    if tensors and unsigned:
        # The stored bias cancels GELU_SHIFT times the weight's row sums, and gains have changed those sums.
        lost = base.row_sums(device) - base.row_sums(device, tensors)
        change = GELU_SHIFT * lost + (0 if change is None else change)
    if change is not None:
        bias = base.optional("bias")
        tensors["bias"] = packing.pack_vector(change) + (0 if bias is None else bias.to(device))
    return tensors


def _with_row_gains(base: PackedTensors, gains: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """The packed tensors that multiply each row of the weight by its gain."""
    device, packed = gains.device, packing.pack_vector(gains)
    up = packing.pack_up((packing.unpack_up(base.get("proj_up", device)) * gains[:, None]).to(dtype))
    wcscales = base.optional("wcscales")
    if wcscales is not None:
        return {"proj_up": up, "wcscales": (wcscales.to(device) * packed).to(dtype)}
    # INT4 kernels would take a `wcscales` too, but Z-Image's fused module does not pass one on.
    scales = base.get("wscales", device)
    gained = scales.view(-1, len(scales), 128) * packed.view(-1, 1, 128)
    return {"proj_up": up, "wscales": gained.view(scales.shape).to(dtype)}


def _with_column_gains(base: PackedTensors, gains: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """The packed tensors that multiply each column of the weight by its gain. The kernel divides by the smoothing."""
    device, largest = gains.device, torch.finfo(dtype).max
    down = packing.pack_down((packing.unpack_down(base.get("proj_down", device)) * gains).to(dtype))
    smooth = (base.get("smooth_factor", device) / packing.pack_vector(gains)).clamp(-largest, largest)
    return {"proj_down": down, "smooth_factor": smooth.to(dtype)}
