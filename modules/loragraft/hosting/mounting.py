"""Putting a request on the model, whole or not at all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loragraft.hosting.plan import RequestPlan
from loragraft.hosting.widening import Widening, extra_stack
from loragraft.routes.base import Mount
from loragraft.routes.stack import Stack
from loragraft.routes.strengths import Strengths


class MountedRequest:
    """A plan's tensors on their devices, with a mount for each layer. A graft has one on its model at any time.

    Making one allocates all that it needs and changes nothing, so a lack of memory leaves the model as it was.
    """

    def __init__(self, plan: RequestPlan, strengths: Sequence[float] = ()) -> None:
        self.plan = plan
        self.strengths = Strengths()
        stacks, widened = [], []
        for each in plan.layers:
            indices = [stacked.strength_index for stacked in each.stack]
            stacks.append((each, Stack(list(zip(each.deltas, indices, strict=True)), self.strengths)))
            extra = [(term, stacked.strength_index) for stacked in each.stack for term in stacked.change.extra_columns]
            if extra:
                widened.append((each.layer, extra_stack(extra, self.strengths)))
        self.strengths.set(strengths)
        offload_makers = [each.layer.offload_mount for each in plan.layers]
        self.mounts: list[Mount] = [make() for make in offload_makers if make is not None]
        self.mounts += [each.route.build(each.layer, stack) for each, stack in stacks]
        self.mounts += [Widening(layer, stack) for layer, stack in widened]
        self._baked = [mount for mount in self.mounts if mount.bakes_strength]

    def replace(self, old: MountedRequest) -> None:
        """Take `old` off and put this on. It is safe in any state: `old.replace(self)` undoes it even halfway."""
        taken_over = {mount.place for mount in self.mounts} - {None}
        for mount in reversed(old.mounts):
            if mount.place not in taken_over:
                mount.remove()
        for mount in self.mounts:
            mount.install()
        _commit((*old.mounts, *self.mounts))

    def set_strengths(self, values: Sequence[float]) -> None:
        """Most routes read the shared buffer. Only those that multiply strengths into their tensors are rewritten."""
        self.strengths.set(values)
        for mount in self._baked:
            mount.restrength()
        _commit(self._baked)


def _commit(mounts: Iterable[Mount]) -> None:
    for group in {id(mount.group): mount.group for mount in mounts if mount.group is not None}.values():
        group.commit()
