"""Telling a fine-tune from another load of the same weights, where SDNQ's random SVD gives each load other codes.

No hash can: the codes differ as much between loads as between relatives. But the SVD's strongest directions are the
float weight's own, whatever was drawn, and the faster its singular values fall, the more exactly so. A signature holds
a few numbers made of those directions, for a spread of layers, each with how far another draw may move them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from loragraft.routes import offload

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer

Signature = Sequence[Sequence[float]]
"""For each layer: its relative tolerance, then its numbers."""
LAYERS, PROBES = 128, 12
ROUNDING = 0.012
"""What storing the factors, or loading the weights, in 16 bits may do to a layer's numbers."""
DRAW = 30.0
"""Times the weakest direction's weight, this is what another draw may do to them."""
BY_CHANCE = ((1.0, 0.02), (0.55, 0.15))
"""Between two loads, at most this share of the layers (or one) is off by more than this much of its tolerance."""


def has_svd(layer: Layer) -> bool:
    return getattr(layer.module, "svd_up", None) is not None


def readable(layer: Layer) -> AbstractContextManager[None]:
    """Within it, the layer's stored tensors have values. Only offloading to disk needs anything moved for that."""
    lineage = layer.lineage
    return offload.read_from_disk(lineage, torch.device("cpu")) if offload.on_disk(lineage) else nullcontext()


def signature_of(layers: Sequence[Layer]) -> Signature:
    drawn = [layer for layer in layers if has_svd(layer)]
    return [_layer_numbers(layer) for layer in drawn[:: len(drawn) // LAYERS | 1]]


def same_weights(first: Signature, second: Signature) -> bool:
    if [len(row) for row in first] != [len(row) for row in second]:
        return False
    offsets = [
        math.dist(ours[1:], theirs[1:]) / max(max(ours[0], theirs[0]) * math.hypot(*ours[1:]), 1e-30)
        for ours, theirs in zip(first, second, strict=True)
    ]
    spare = min(1, len(offsets) // 4)
    return all(
        sum(offset > limit for offset in offsets) <= max(spare, share * len(offsets)) for limit, share in BY_CHANCE
    )


def _layer_numbers(layer: Layer) -> list[float]:
    """Entries of σ₁ · Σ (σ/σ₁)ᵖ · v·vᵀ in a few fixed directions, which neither signs nor close values of σ disturb.

    The weight (σ/σ₁)ᵖ of a direction is also about how much of it the SVD's p passes leave in the strongest.
    """
    sdnq = layer.module.sdnq_dequantizer
    with readable(layer):
        up, down = (layer.original(name).detach().cpu().float() for name in ("svd_up", "svd_down"))
    if sdnq.use_quantized_matmul:  # it then keeps both transposed
        up, down = up.T, down.T
    values = torch.linalg.vector_norm(up, dim=0)
    weights = (values / values.max().clamp_min(1e-30)) ** (2 * sdnq.svd_steps + 1)
    # A formula, since a generator's numbers may change with torch's version.
    steps = torch.arange(1, down.shape[1] * PROBES + 1, dtype=torch.int64, device="cpu")
    probes = (steps * steps % 65_521 * 40_503 % 65_521 / 65_521 - 0.5).float().view(-1, PROBES)
    seen = down @ probes
    numbers = values.max() * (seen.T * weights) @ seen[:, :2]
    tolerance = ROUNDING + DRAW * float(weights.min())
    return [float(f"{number:.4g}") for number in (tolerance, *numbers.nan_to_num().flatten().tolist())]
