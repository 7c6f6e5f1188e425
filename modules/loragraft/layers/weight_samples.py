"""Noticing that a model's weights were changed in place, as `load_state_dict` and `fuse_lora` do."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from loragraft.routes import offload
from loragraft.routes.layer import Layer

SENTINELS = 8
"""So many of a model's layers are always watched, whether or not anything was made from their weights."""
SPOT_CHECKS = 2
SAMPLES = 256


class WeightSamples:
    """Samples of a `Model`'s weights, by which its graft learns that what it has prepared is stale.

    Only contents tell: writing through `.data` leaves no other trace. To keep a check quick, it covers the layers whose
    weights were read, as for a DoRA, and a few others.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        matrices = [layer for layer in layers if layer.op != "parameter"]
        self._sentinels = {layer: _contents(layer) for layer in matrices[:: len(matrices) // SENTINELS | 1]}
        self._read: dict[Layer, bytes] = {}
        self._turn = 0

    def note_read(self, layer: Layer) -> None:
        if layer not in self._read:
            self._read[layer] = _contents(layer)

    def changed(self) -> bool:
        return _differ(itertools.chain(self._sentinels.items(), self._read.items()))

    def spot_changed(self) -> bool:
        """Cheap enough for every change of strength: it takes the layers that were read a few at a time."""
        start = self._turn if self._turn < len(self._read) else 0
        self._turn = start + SPOT_CHECKS
        return _differ(itertools.islice(self._read.items(), start, self._turn))


def _differ(known: Iterable[tuple[Layer, bytes]]) -> bool:
    return any(_contents(layer) != before for layer, before in known)


def _contents(layer: Layer) -> bytes:
    if offload.on_disk(layer.lineage):  # nothing can change those, and reading them is slow
        return b""
    return b"".join(sampled(tensor, SAMPLES) for tensor in layer.contents() if not tensor.is_meta)


def sampled(tensor: Tensor, count: int) -> bytes:
    """About `count` values on a lattice. Floats are rounded to bfloat16, so that loading in it changes nothing."""
    per_side = round(count ** (1 / max(1, sum(size > 8 for size in tensor.shape))))
    sample = tensor.detach()[tuple(slice(None, None, size // per_side | 1) for size in tensor.shape)].cpu()
    if sample.is_floating_point():
        sample = sample.to(torch.bfloat16)
    return sample.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
