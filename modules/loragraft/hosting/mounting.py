"""Putting a request on the model, whole or not at all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loragraft.hosting.layout import Load
from loragraft.hosting.widening import Widening, extra_stack
from loragraft.routes.base import Mount
from loragraft.routes.stack import Stack
from loragraft.routes.strengths import Strengths


class Mounted:
    """Everything that a request needs on its devices. Making one changes nothing."""

    def __init__(self, loads: Sequence[Load] = (), values: Sequence[float] = ()) -> None:
        self.strengths = Strengths()
        stacks, extras = [], []
        for load in loads:
            slots = [slot.index for slot in load.slots]
            stacks.append((load, Stack(list(zip(load.deltas, slots, strict=True)), self.strengths)))
            if extra := [(term, slot.index) for slot in load.slots for term in slot.piece.extra]:
                extras.append((load.layer, extra_stack(extra, self.strengths)))
        self.strengths.set(values)
        self.mounts: list[Mount] = [
            load.layer.offload_mount() for load in loads if load.layer.offload_mount is not None
        ]
        self.mounts += [load.route.build(load.layer, stack) for load, stack in stacks]
        self.mounts += [Widening(layer, stack) for layer, stack in extras]
        self._baked = [mount for mount in self.mounts if mount.bakes_strength]

    def replace(self, old: Mounted) -> None:
        """Take `old` off and go on. It is safe in any state, so `old.replace(self)` undoes a part of it too."""
        taken_over = {mount.place for mount in self.mounts} - {None}
        for mount in reversed(old.mounts):
            if mount.place not in taken_over:
                mount.remove()
        for mount in self.mounts:
            mount.install()
        _commit((*old.mounts, *self.mounts))

    def restrength(self, values: Sequence[float]) -> None:
        self.strengths.set(values)
        for mount in self._baked:
            mount.restrength()
        _commit(self._baked)


def _commit(mounts: Iterable[Mount]) -> None:
    for group in {id(mount.group): mount.group for mount in mounts if mount.group is not None}.values():
        group.commit()
