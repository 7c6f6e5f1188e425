"""What a family builds its terms from: a group's checked values, its scale and the layer's weight."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from loragraft.adapters.keys import KeyGroup
from loragraft.adapters.peft_config import PeftConfig
from loragraft.adapters.scales import MAX_VALUE, Scales
from loragraft.adapters.target_rows import TargetRows
from loragraft.deltas import LowRank
from loragraft.deltas.extreme import extreme
from loragraft.files.header import refusal


@dataclass(eq=False)
class GroupValues:
    """One key group's tensors, checked as they are read, and its layer's weight. A family's `build` takes one.

    shape: that of the weight that the group was trained on.
    name: the module's dotted path, which a PEFT config's patterns are matched against.
    extremes: the `extreme` of those tensors for which the reader has found it already.
    outline: the tensors are on the meta device, so have no values to check.
    last_scale: what `scale` last gave; an extraction's remainder is scaled alike.
    """

    path: Path
    group: KeyGroup
    target: TargetRows
    shape: tuple[int, ...]
    name: str
    configs: Sequence[PeftConfig]
    scales: Scales
    tensors: Mapping[str, Tensor]
    extremes: Mapping[str, float]
    warn: Callable[[str], None]
    outline: bool
    last_scale: float = 1.0
    _zero: set[str] = field(default_factory=set)

    def __contains__(self, role: str) -> bool:
        return role in self.group

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[0], math.prod(self.shape[1:])

    @property
    def config(self) -> PeftConfig | None:
        return self.configs[0] if self.configs else None

    def read(self, role: str) -> Tensor:
        key = self.group.roles[role].key
        tensor = self.tensors[key]
        if tensor.dtype.is_floating_point and not self.outline:
            # The value of largest size tells at once whether the tensor has NaN or infinity, or only zeros.
            largest = self.extremes[key] if key in self.extremes else extreme(tensor)
            if self._checked(key, largest) == 0:
                self._zero.add(role)
        return tensor

    def any_zero(self, *roles: str) -> bool:
        """Whether one of these, read before, holds only zeros."""
        return not self._zero.isdisjoint(roles)

    def matrix(self, role: str) -> Tensor:
        tensor = self.read(role)
        return tensor if tensor.ndim == 2 else tensor.flatten(1)  # `flatten` would lose the GIL to the readers

    def vector(self, role: str) -> Tensor:
        return self.read(role).flatten().float()

    def with_core(self, core: str, down: str) -> Tensor:
        """The factor `down`, with the Tucker core multiplied into it if there is one."""
        if core not in self:
            return self.matrix(down)
        return torch.einsum("ij...,jn->in...", self.read(core).float(), self.matrix(down).float()).flatten(1)

    def factors(self, up: str, core: str, down: str) -> LowRank:
        """LyCORIS' product. With a Tucker core, it stores `up` transposed."""
        left = self.matrix(up)
        return LowRank(left.T.contiguous() if core in self else left, self.with_core(core, down))

    def number(self, role: str, default: float) -> float:
        if role not in self or self.outline:
            return default
        key = self.group.roles[role].key
        return self._checked(key, float(self.tensors[key].item()))

    def scale(self, rank: float | None) -> float:
        """alpha / rank, or the file's own `scale`, times its `scalar`. Without a rank, alpha is left unread."""
        scale = self.number("scale", 1.0) if "scale" in self or not rank else self._alpha_over(rank)
        self.last_scale = scale * self.number("scalar", 1.0)
        return self.last_scale

    def configured_rank(self) -> float | None:
        ranks = (config.rank(self.name) for config in self.configs)
        return next((rank for rank in ranks if rank is not None and rank >= 1), None)

    def weight(self) -> Tensor:
        """The base weight, with its rows in the file's order, wherever the layer runs."""
        return torch.empty(self.size, device="meta") if self.outline else self.target.weight()

    def bias(self) -> Tensor | None:
        """The base bias likewise, but beside the file's tensors."""
        if self.outline:
            return torch.empty(sum(span.bias_size for span in self.target.spans), device="meta")
        return self.target.bias()

    def _alpha_over(self, rank: float) -> float:
        if "alpha" in self and self.outline:
            return 1.0
        tensor = self.number("alpha", rank) if "alpha" in self else None
        return self.scales.of(self.name, rank, tensor, self.configs, self.warn)

    def _checked(self, key: str, value: float) -> float:
        if not math.isfinite(value):
            raise refusal(self.path, f"{key!r} holds NaN or infinity; the training probably diverged")
        if abs(value) > MAX_VALUE:
            raise refusal(self.path, f"{key!r} holds {value:.3g}; the limit is {MAX_VALUE:.0e}")
        return value
