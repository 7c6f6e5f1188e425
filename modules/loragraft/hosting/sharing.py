"""Adapters that a model has from elsewhere: from another graft on a shared component, or from being a deep copy."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from torch import nn

from loragraft.host import Host
from loragraft.hosting.plan import RequestPlan
from loragraft.layers.discovery import Model
from loragraft.routes.intercept import release_inherited

log = logging.getLogger("loragraft")


class Neighbour(NamedTuple):
    """Another graft's model, and the plan that it has mounted."""

    model: Model
    plan: RequestPlan


def discover_base(roots: Mapping[str, nn.Module], host: Host, mounted: Sequence[RequestPlan]) -> Model:
    """The model, after taking off the adapters that it was copied with, which none of the `mounted` plans holds."""
    inherited = [release_inherited(root) for root in roots.values()]  # first, since a control LoRA changes a width
    if any(inherited):
        log.warning("This model is a copy of one with adapters on. Attaching has taken them off: apply them again")
    model = Model(roots, host)
    owned = {each.layer.location.lineage[0] for plan in mounted for each in plan.layers}
    for layer in model.layers:
        if layer.location.lineage[0] not in owned:
            layer.remove_inherited()
    return model


def sharing_warnings(model: Model, plan: RequestPlan, neighbours: Sequence[Neighbour]) -> Iterator[str]:
    """A shared module carries the requests of both grafts, and each of them says so."""
    for neighbour in neighbours:
        if model.modules.isdisjoint(neighbour.model.modules):
            continue
        for adapter, component in _adapters_within(neighbour.plan, model):
            yield (
                f"{adapter!r} is on as well, beyond this request: another attached model has applied it to "
                f"{component}, which the two share; apply({{}}) there takes it off"
            )
        for adapter, component in _adapters_within(plan, neighbour.model):
            yield f"{adapter!r} also changes the images of another attached model, which shares {component}"


def _adapters_within(plan: RequestPlan, model: Model) -> dict[tuple[str, str], None]:
    """The plan's adapters on modules of `model`, each with the component."""
    shared = [each for each in plan.layers if each.layer.location.lineage[0] in model.modules]
    found = dict.fromkeys((stacked.adapter, each.layer.component) for each in shared for stacked in each.stack)
    return {(PurePath(label).name, repr(component) if component else "the module"): None for label, component in found}
