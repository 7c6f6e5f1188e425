"""A layer's packed tensors as the checkpoint had them, whatever is folded into them now."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.layers.nunchaku import packing
from loragraft.layers.nunchaku.storage import Storage

FACTORS = ("proj_down", "proj_up")
INT4_LEVELS = (*range(8), *range(-8, 0))
E2M1_LEVELS = tuple(sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
GELU_SHIFT = 0.171875
"""What the fused MLP adds to an unsigned layer's input. The layer's stored bias cancels it."""
_ORIGINAL = "_loragraft_original"


@dataclass
class Original:
    """What a folded layer was. Its own ranks stay in front of the adapters', so only what gains change is copied."""

    rank: int
    prefix: str
    owner: int
    copies: dict[str, Tensor | None] = field(default_factory=dict)

    def recover(self, name: str, current: Tensor | None) -> Tensor | None:
        if name in self.copies:
            return self.copies[name]
        return packing.first_ranks(current, self.rank) if name in FACTORS and current is not None else current

    def __deepcopy__(self, memo: object) -> Original:
        return replace(self, copies=dict(self.copies))

    def __getstate__(self) -> dict[str, Any]:
        warnings.warn("a pickled Nunchaku layer keeps its folded adapters; state_dict() leaves them out", stacklevel=1)
        return vars(self)


def original_of(module: nn.Module) -> Original | None:
    return vars(module).get(_ORIGINAL)


class Tensors:
    """For one piece of work on one layer. `prefix` is what the names of its parameters start with."""

    def __init__(self, lineage: Sequence[nn.Module], prefix: str) -> None:
        self.storage, self.prefix = Storage(lineage), prefix
        self.module = self.storage.module

    def optional(self, name: str) -> Tensor | None:
        current, original = self.storage.read(self.prefix + name), original_of(self.module)
        return current if original is None else original.recover(name, current)

    def get(self, name: str, device: torch.device | None = None) -> Tensor:
        tensor = self.optional(name)
        assert tensor is not None, f"the layer has no {name}"
        return tensor.to(device)

    def quantized_part(self, device: torch.device, replaced: Mapping[str, Tensor] | None = None) -> Tensor:
        """A W4A4 weight without its low-rank part, in float32; with `replaced` tensors for the layer's own."""

        def tensor(name: str) -> Tensor:
            return replaced[name] if replaced and name in replaced else self.get(name, device)

        fp4 = getattr(self.module, f"{self.prefix}precision") == "nvfp4"
        scales = packing.unpack_scales(tensor("wscales"))
        if self.optional("wcscales") is not None:
            scales = scales * packing.unpack_vector(tensor("wcscales"))[:, None]
        if fp4:  # a parameter in diffusers, a number elsewhere
            whole = self.optional("wtscale")
            scales = scales * float((getattr(self.module, "wtscale", None) or 1) if whole is None else whole)
        levels = torch.tensor(E2M1_LEVELS if fp4 else INT4_LEVELS, dtype=torch.float32, device=device)
        weight = levels[packing.unpack_codes(tensor("qweight")).int()]
        weight.view(*scales.shape, -1).mul_(scales[..., None])
        return weight.div_(packing.unpack_vector(tensor("smooth_factor")))

    def begin_fold(self, owner: int) -> None:
        self.unfold()
        vars(self.module)[_ORIGINAL] = Original(self._rank("proj_up"), self.prefix, owner)
        self.module._register_state_dict_hook(_save_original)

    def keep_copies(self, names: Iterable[str]) -> None:
        """Before they are changed in any other way than by more ranks."""
        copies = vars(self.module)[_ORIGINAL].copies
        for name in set(names) - copies.keys():
            values = self.optional(name)
            copies[name] = None if values is None else values.to("cpu", copy=True)

    def put(self, name: str, values: Tensor | None) -> None:
        key = self.prefix + name
        if values is None:
            self.storage.drop(key)
            return
        if self.module._parameters.get(key) is None:
            self.storage.add(key, sibling=f"{self.prefix}smooth_factor")
        self.storage.write(key, values)
        if name == "proj_down":
            self.follow_rank()

    def follow_rank(self) -> None:
        _set_rank(self.module, self._rank("proj_down"))

    def unfold(self) -> None:
        """Put the layer back, from any state that an interrupt may have left."""
        if (original := original_of(self.module)) is not None:
            for name in {*(name for name in FACTORS if self._rank(name) != original.rank), *original.copies}:
                self.put(name, self.optional(name))
            forget_fold(self.module)

    def _rank(self, factor: str) -> int:
        return self.module._parameters[self.prefix + factor].shape[1]


def forget_fold(module: Any) -> None:
    """Undo all of a fold but its tensors."""
    if (original := original_of(module)) is not None:
        _set_rank(module, original.rank)
        for key in [key for key, hook in module._state_dict_hooks.items() if hook is _save_original]:
            del module._state_dict_hooks[key]
        del vars(module)[_ORIGINAL]


def _set_rank(module: nn.Module, rank: int) -> None:
    """diffusers sizes a kernel's buffer by it."""
    if "rank" in vars(module):
        vars(module)["rank"] = rank


def _save_original(module: nn.Module, state: dict[str, Tensor], path: str, metadata: object) -> None:
    """`state_dict`, and so every way to save a model, gives the layer without its adapters."""
    original = original_of(module)
    if original is None or _is_offloading():
        return
    for name in {*FACTORS, *original.copies}:
        key = path + original.prefix + name
        if key in state:
            if (values := original.recover(name, state[key].detach())) is None:
                del state[key]
            else:
                state[key] = values.to(state[key].device, state[key].dtype)


def _is_offloading() -> bool:
    """Accelerate takes the weights that it will page in from `state_dict`, and must get them as they are."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "accelerate.big_modeling":
        frame = frame.f_back
    return frame is not None
