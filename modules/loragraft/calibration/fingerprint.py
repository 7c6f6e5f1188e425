"""Telling checkpoints apart by their layers' names, shapes and sampled contents, wherever the weights rest."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loragraft.routes import offload

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer

SAMPLES = 1024
"""About this many values of each tensor are read."""


def component_fingerprint(layers: Sequence[Layer]) -> str | None:
    """None for a component on the meta device, which has no contents to tell it by."""
    weights = sorted((layer for layer in layers if layer.op != "parameter"), key=lambda layer: layer.name)
    # SDNQ draws its SVD at random, so quantizing on load gives such a layer other codes every time.
    steady = [layer for layer in weights if getattr(layer.module, "svd_up", None) is None]
    samples = [sample for layer in weights for sample in _samples(layer, codes=False)] if steady != weights else []
    samples += [sample for layer in (steady if steady or samples else weights) for sample in _samples(layer)]
    if samples and all(sample is None for sample in samples):
        return None
    return combined([*(ascii((layer.name, layer.shape)).encode() for layer in weights), *filter(None, samples)])


def combined(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]


def _samples(layer: Layer, codes: bool = True) -> list[bytes | None]:
    lineage = layer.lineage
    with offload.resident(lineage) if offload.on_disk(lineage) else nullcontext():
        tensors = layer.identity() if codes else [offload.stored(layer.module, "bias")]
        return [None if t.is_meta else _sampled(t.detach()) for t in tensors if isinstance(t, Tensor)]


def _sampled(tensor: Tensor) -> bytes:
    """A lattice over the tensor. Floats are rounded to bfloat16, so that loading in it changes nothing."""
    per_side = round(SAMPLES ** (1 / max(1, sum(size > 8 for size in tensor.shape))))
    sample = tensor[tuple(slice(None, None, size // per_side | 1) for size in tensor.shape)].cpu()
    if sample.is_floating_point():
        sample = sample.to(torch.bfloat16)
    return sample.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
