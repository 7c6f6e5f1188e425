"""Putting a request on the model, whole or not at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from loragraft.host import Host
from loragraft.hosting.plan import RequestPlan
from loragraft.hosting.widening import Widening, extra_stack
from loragraft.routes.base import Mount
from loragraft.routes.intercept import InterceptorMount
from loragraft.routes.placement import Placement
from loragraft.routes.residency import Residency
from loragraft.routes.retry import RetryFromRam
from loragraft.routes.stack import Residence, Stack, stack_bytes
from loragraft.routes.strengths import Strengths


class MountedRequest:
    """A plan's stacks, with a mount for each layer. A graft has one on its model at any time.

    Making one changes nothing and loads nothing. Its tensors stay on the host, so it can always be put back.
    """

    def __init__(self, plan: RequestPlan, host: Host, strengths: Sequence[float] = ()) -> None:
        self.plan = plan
        self.needs = device_bytes(plan)
        self.strengths = Strengths()
        self.residency = Residency(budgeted=host.budgets_factors)
        stacks, widened = [], []
        for each in plan.layers:
            indices = [stacked.strength_index for stacked in each.stack]
            residence = Residence(self.residency, Placement(each.layer, host))
            stacks.append((each, Stack(list(zip(each.deltas, indices, strict=True)), self.strengths, residence)))
            extra = [(term, stacked.strength_index) for stacked in each.stack for term in stacked.change.extra_columns]
            if extra:
                widened.append((each.layer, extra_stack(extra, self.strengths, residence)))
        self.strengths.set(strengths)
        offload_makers = [each.layer.offload_mount for each in plan.layers]
        self.mounts: list[Mount] = [make() for make in offload_makers if make is not None]
        self.mounts += [each.route.build(each.layer, stack) for each, stack in stacks]
        self.mounts += [Widening(layer, stack) for layer, stack in widened]
        if not host.budgets_factors:
            roots = {each.layer.lineage[-1] for each in plan.layers if each.stack}
            self.mounts += [InterceptorMount(root, RetryFromRam(self.residency)) for root in roots]
        self._baked = [mount for mount in self.mounts if mount.bakes_strength]

    def replace(self, old: MountedRequest) -> None:
        """Take `old` off and put this on. It is safe in any state: `old.replace(self)` undoes it even halfway."""
        old.residency.release()  # first, so that the device never holds both requests
        taken_over = {mount.place for mount in self.mounts} - {None}
        for mount in reversed(old.mounts):
            if mount.place not in taken_over:
                mount.remove()
        for mount in self.mounts:
            mount.install()
        self.residency.settle()  # it starts the warnings anew, and a group may add one
        _commit((*old.mounts, *self.mounts))

    def set_strengths(self, values: Sequence[float]) -> None:
        """Most routes read the shared buffer. Only those that multiply strengths into their tensors are rewritten."""
        self.strengths.set(values)
        for mount in self._baked:
            mount.restrength()
        _commit(self._baked)


def device_bytes(plan: RequestPlan) -> dict[str, int]:
    """What the plan's stacks take on the device when all of a component is there, for each component that has any."""
    sizes: Counter[str] = Counter()
    for each in plan.layers:
        sizes[each.layer.component] += stack_bytes(each.deltas, each.layer.dtype)
    return dict(sizes)


def _commit(mounts: Iterable[Mount]) -> None:
    for group in {id(mount.group): mount.group for mount in mounts if mount.group is not None}.values():
        group.commit()
