"""Reading a Python layer's tensors as the checkpoint had them, changing them for a fold, and putting them back."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from torch import Tensor, nn

from loragraft.layers.nunchaku import packing
from loragraft.layers.nunchaku.offloaded_parameters import OffloadedParameters
from loragraft.layers.nunchaku.packed_tensors import FACTORS, PackedTensors

_FOLD_RECORD = "_loragraft_original"


@dataclass
class FoldRecord:
    """What it takes to undo a fold. `BaseTensors` keeps one on each folded module.

    The checkpoint's `rank` ranks stay in front of the adapters', so `copies` holds only tensors that gains or a bias
    changed, with None for one that the checkpoint lacked. `owner` is the id of the mount whose fold this is.
    """

    rank: int
    prefix: str
    owner: int
    copies: dict[str, Tensor | None] = field(default_factory=dict)

    def recover(self, name: str, current: Tensor | None) -> Tensor | None:
        """The checkpoint's tensor, given the one that the module has now."""
        if name in self.copies:
            return self.copies[name]
        return packing.first_ranks(current, self.rank) if name in FACTORS and current is not None else current

    def __deepcopy__(self, memo: object) -> FoldRecord:
        return replace(self, copies=dict(self.copies))

    def __getstate__(self) -> dict[str, Any]:
        warnings.warn("a pickled Nunchaku layer keeps its folded adapters; state_dict() leaves them out", stacklevel=1)
        return vars(self)


def fold_record(module: nn.Module) -> FoldRecord | None:
    return vars(module).get(_FOLD_RECORD)


class BaseTensors(PackedTensors):
    """A Python layer's packed tensors. Layers read the checkpoint's values through it, and `FoldMount` writes.

    `prefix` is what the names of the parameters start with. It holds the module, so make a new one for each use.
    """

    def __init__(self, lineage: Sequence[nn.Module], prefix: str) -> None:
        self.parameters, self.prefix = OffloadedParameters(lineage), prefix
        self.module = self.parameters.module

    def optional(self, name: str) -> Tensor | None:
        current = self.parameters.read(self.prefix + name)
        record = fold_record(self.module)
        return current if record is None else record.recover(name, current)

    def weight_scale(self) -> float:
        """diffusers keeps it as a parameter, and nunchaku as a plain number."""
        return float(vars(self.module).get("wtscale") or super().weight_scale())

    def begin_fold(self, owner: int) -> None:
        self.unfold()
        vars(self.module)[_FOLD_RECORD] = FoldRecord(self._rank("proj_up"), self.prefix, owner)
        self.module._register_state_dict_hook(_omit_fold_from_state_dict)

    def keep_copies(self, names: Iterable[str]) -> None:
        """Save these tensors for `unfold`. Call it before changing them in any other way than by appending ranks."""
        copies = vars(self.module)[_FOLD_RECORD].copies
        for name in set(names) - copies.keys():
            values = self.optional(name)
            copies[name] = None if values is None else values.to("cpu", copy=True)

    def put(self, name: str, values: Tensor | None) -> None:
        """Replace a parameter. It is added if the layer has none of that name, and dropped if `values` is None."""
        key = self.prefix + name
        if values is None:
            self.parameters.drop(key)
            return
        if self.module._parameters.get(key) is None:
            self.parameters.add(key, sibling=f"{self.prefix}smooth_factor")
        self.parameters.write(key, values)
        if name == "proj_down":
            self.sync_rank_attribute()

    def sync_rank_attribute(self) -> None:
        _set_rank(self.module, self._rank("proj_down"))

    def unfold(self) -> None:
        """Put the layer back, from any state that an interrupt may have left."""
        record = fold_record(self.module)
        if record is None:
            return
        widened = [name for name in FACTORS if self._rank(name) != record.rank]
        for name in {*widened, *record.copies}:
            self.put(name, self.optional(name))
        forget_fold(self.module)

    def _rank(self, factor: str) -> int:
        return self.module._parameters[self.prefix + factor].shape[1]


def forget_fold(module: Any) -> None:
    """Remove a fold's record and `state_dict` hook, and reset `rank`. The tensors are left as they are."""
    record = fold_record(module)
    if record is not None:
        _set_rank(module, record.rank)
        for key in [key for key, hook in module._state_dict_hooks.items() if hook is _omit_fold_from_state_dict]:
            del module._state_dict_hooks[key]
        del vars(module)[_FOLD_RECORD]


def _set_rank(module: nn.Module, rank: int) -> None:
    """diffusers' layer sizes a kernel's buffer by its `rank` attribute. A stale one aborts the process."""
    if "rank" in vars(module):
        vars(module)["rank"] = rank


def _omit_fold_from_state_dict(module: nn.Module, state: dict[str, Tensor], path: str, metadata: object) -> None:
    """`state_dict`, and so every way to save a model, gives the layer without its adapters."""
    record = fold_record(module)
    if record is None or _is_offloading():
        return
    for name in {*FACTORS, *record.copies}:
        key = path + record.prefix + name
        if key in state:
            values = record.recover(name, state[key].detach())
            if values is None:
                del state[key]
            else:
                state[key] = values.to(state[key].device, state[key].dtype)


def _is_offloading() -> bool:
    """Whether accelerate is the caller of `state_dict`.

    Accelerate (1.16) takes from there the weights that it will page in, so it has to get them with the fold.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "accelerate.big_modeling":
        frame = frame.f_back
    return frame is not None
