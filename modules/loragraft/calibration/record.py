"""A checkpoint's calibration: a statistic for each layer."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loragraft.calibration.statistic import Statistic
from loragraft.deltas import Weighting

if TYPE_CHECKING:
    from loragraft.layers.base import Layer


@dataclass(frozen=True, eq=False)
class Calibration:
    """`statistics` is keyed by `layer_key`. Layers that read one tensor hold the same object.

    checkpoint: the fingerprint of the denoisers. Other components may be swapped, so each key has its own.
    forwards: how many denoiser forwards went into it.
    task, position: what an unfinished capture was doing, and how far it had come.
    components: the fingerprint of each of the loaded model's components, by name. It isn't stored.
    """

    checkpoint: str
    statistics: Mapping[str, Statistic]
    forwards: int = 0
    task: str = ""
    position: int = 0
    components: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def groups(self) -> list[tuple[list[str], Statistic]]:
        """Each statistic once, with the keys that hold it, in a fixed order."""
        keys: dict[Statistic, list[str]] = {}
        for key in sorted(self.statistics):
            keys.setdefault(self.statistics[key], []).append(key)
        return [(names, statistic) for statistic, names in keys.items()]

    @cached_property
    def id(self) -> str:
        """A hash of the contents: it names this calibration in an image's parameters, and shows a damaged file."""
        digest = hashlib.sha256(self.checkpoint.encode())
        for keys, statistic in self.groups:
            digest.update(ascii((keys, statistic.tokens, statistic.samples)).encode())
            for tensor in (statistic.rms, statistic.codes, statistic.scales):
                if tensor is not None:
                    digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()[:12]

    @property
    def kind(self) -> str:
        return "covariance" if any(statistic.codes is not None for _, statistic in self.groups) else "rms"

    def bound(self, components: Mapping[str, str]) -> Calibration:
        """For use on a loaded model."""
        bound = replace(self, components=components)
        vars(bound).update(id=self.id, groups=self.groups)  # hashing takes a while
        return bound

    def of(self, layer: Layer) -> Statistic | None:
        statistic = self.statistics.get(layer_key(self.components.get(layer.component, ""), layer.name))
        return statistic if statistic is not None and len(statistic.rms) == layer.size[1] else None

    def merged(self, other: Calibration) -> Calibration:
        """As if one capture had seen the inputs of both."""
        if other.checkpoint != self.checkpoint:
            raise ValueError("they are calibrations of different checkpoints")
        statistics = {**self.statistics, **other.statistics}
        done: dict[tuple[Statistic, Statistic], Statistic] = {}
        for key in self.statistics.keys() & other.statistics.keys():
            mine, theirs = pair = self.statistics[key], other.statistics[key]
            if pair not in done:
                done[pair] = mine.merged(theirs) if len(mine.rms) == len(theirs.rms) else theirs
            statistics[key] = done[pair]
        return replace(self, statistics=statistics, forwards=self.forwards + other.forwards)


def layer_key(component_fingerprint: str, name: str) -> str:
    return f"{component_fingerprint}/{name}"


def weighting_for(
    layer: Layer, calibration: Calibration | None, kind: str, device: torch.device | None = None
) -> Weighting | None:
    """How to weight a compression on this layer under the setting `kind`; None for plain SVD."""
    if kind == "off":
        return None
    statistic = None if calibration is None else calibration.of(layer)
    if statistic is not None and (weighting := statistic.weighting(kind, device)) is not None:
        label = getattr(layer, "weighted_by", None)
        return replace(weighting, source=f"{weighting.source} ({label})") if label else weighting
    stand_in: Tensor | None = getattr(layer, "stand_in", lambda: None)()
    return None if stand_in is None else Weighting(stand_in.to(device or "cpu", torch.float32), source="smoothing")
