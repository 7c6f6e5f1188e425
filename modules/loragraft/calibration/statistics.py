"""What calibration keeps: each layer's second moment of inputs, as C ≈ diag(d) + L·Lᵀ, and the weighting from it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loragraft.deltas import SketchWeighting, Weighting

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer


COLUMNS = 64
"""The most columns that L has."""
MIN_TOKENS = 32
"""A layer that saw fewer gets no weighting."""
MAX_SHRINKAGE = 8.0


@dataclass(frozen=True, eq=False)
class Statistic:
    """One layer's input statistics, made by a capture and read by compression.

    rms (in,) is the root of C's diagonal. L = diag(rms) · codes · diag(scales), with int8 codes (in, k).

    Divided by the RMS, every row of L has a norm of at most 1, so outlier channels cost the codes no precision.
    `samples` counts the separate inputs that the tokens came from: pictures at one timestep, or texts.
    """

    tokens: int
    samples: int
    rms: Tensor
    codes: Tensor | None = None
    scales: Tensor | None = None

    @classmethod
    def packed(cls, tokens: int, samples: int, rms: Tensor, basis: Tensor) -> Statistic:
        """From any L, of which the strongest COLUMNS directions are kept."""
        unit = basis / rms.clamp_min(1e-30)[:, None]
        unit /= torch.linalg.vector_norm(unit, dim=1, keepdim=True).clamp_min(1)
        columns = min(COLUMNS, len(rms))
        if unit.shape[1] > columns:
            unit = unit @ torch.linalg.eigh((unit.T @ unit).double())[1][:, -columns:].float()
        scales = unit.abs().amax(0) / 127
        return cls(tokens, samples, rms, unit.div_(scales.clamp_min(1e-30)).round_().to(torch.int8), scales)

    def basis(self) -> Tensor | None:
        """L (in, k), or None if only the RMS was captured."""
        return None if self.codes is None or self.scales is None else self.codes * self.scales * self.rms[:, None]

    def merged(self, other: Statistic) -> Statistic:
        """The statistic of both one's rows and the other's. A sketch that only one has stands for both."""
        tokens, samples = self.tokens + other.tokens, self.samples + other.samples
        rms = torch.hypot(self.rms * (self.tokens / tokens) ** 0.5, other.rms * (other.tokens / tokens) ** 0.5)
        bases = [(each.tokens, each.basis()) for each in (self, other)]
        sketches = [(count, basis) for count, basis in bases if basis is not None]
        if not sketches:
            return Statistic(tokens, samples, rms)
        sketched = sum(count for count, _ in sketches)
        joined = torch.cat([basis * (count / sketched) ** 0.5 for count, basis in sketches], 1)
        return Statistic.packed(tokens, samples, rms, joined)

    @property
    def shrinkage(self) -> float:
        """How many medians of C's diagonal are added to it, so that what calibration never saw still counts.

        With fewer samples than the sketch has directions, most of those belong to one sample and mislead.
        """
        return min(MAX_SHRINKAGE, max(1.0, COLUMNS / self.samples))

    def weighting(self, kind: str, note: str | None = None) -> Weighting | None:
        """S for "rms" or "covariance". The latter is the former if there is no sketch. `note` goes into its source."""
        if self.tokens < MIN_TOKENS or not self.rms.numpy().any():  # torch would lose the GIL to a file's readers
            return None
        suffix = f" ({note})" if note else ""
        if kind == "rms" or self.codes is None or self.scales is None:
            return Weighting(self.rms, source=f"rms{suffix}")
        return SketchWeighting(self.rms, self.codes, self.scales, self.shrinkage, f"covariance{suffix}")


@dataclass(frozen=True, eq=False)
class Calibration:
    """The statistics of a checkpoint's layers, as a store keeps them and a calibrator hands them to compression.

    statistics: keyed by `layer_key`. Layers that read one tensor hold the same object.
    checkpoint: the fingerprint of the denoisers. Other components may be swapped, so each key has its own.
    forwards: how many denoiser forwards went into it.
    task, position: what an unfinished capture was doing, and how far it had come.
    adapters: the names of those that were on for any of the forwards.
    provisional: it was captured automatically with adapters on, so later generations may improve on it.
    components: the fingerprint of each of the loaded model's components, by name. It isn't stored.
    """

    checkpoint: str
    statistics: Mapping[str, Statistic]
    forwards: int = 0
    task: str = ""
    position: int = 0
    adapters: frozenset[str] = frozenset()
    provisional: bool = False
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
        """A copy that knows the loaded model's component fingerprints, which `of` needs."""
        bound = replace(self, components=components)
        vars(bound).update(id=self.id, groups=self.groups)  # hashing takes a while
        return bound

    def renamed(self, checkpoint: str, components: Mapping[str, str]) -> Calibration:
        """Under other fingerprints; `components` maps its own to those. It keeps its id, which images may name."""
        statistics = {}
        for key, statistic in self.statistics.items():
            component, _, name = key.partition("/")
            statistics[layer_key(components.get(component, component), name)] = statistic
        renamed = replace(self, checkpoint=checkpoint, statistics=statistics)
        vars(renamed)["id"] = self.id
        return renamed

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
        return replace(
            self,
            statistics=statistics,
            forwards=self.forwards + other.forwards,
            adapters=self.adapters | other.adapters,
            provisional=self.provisional and other.provisional,
        )


def layer_key(component_fingerprint: str, name: str) -> str:
    return f"{component_fingerprint}/{name}"


def weighting_for(layer: Layer, calibration: Calibration | None, kind: str) -> Weighting | None:
    """How to weight a compression on this layer under the setting `kind`, on the CPU; None for plain SVD."""
    if kind == "off":
        return None
    statistic = None if calibration is None else calibration.of(layer)
    weighting = None if statistic is None else statistic.weighting(kind, layer.input_note)
    if weighting is not None:
        return weighting
    estimate = layer.estimated_input_rms()
    return None if estimate is None else Weighting(estimate.to("cpu", torch.float32), source="smoothing")
