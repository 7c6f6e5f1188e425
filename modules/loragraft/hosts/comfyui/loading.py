"""Adding adapters to a model and a CLIP: the work that the loader and the tags' node share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from loragraft.errors import NothingFits
from loragraft.hosts.comfyui import status
from loragraft.hosts.comfyui.callbacks import put_chain
from loragraft.hosts.comfyui.chain import AdapterChain, Link
from loragraft.hosts.comfyui.host import component_paths
from loragraft.hosts.comfyui.patches import ROUTE
from loragraft.hosts.comfyui.session import ComfySession
from loragraft.layers.comfy_weights import has_fp8_weight
from loragraft.report import Report


@dataclass
class Loaded:
    """What a node has made: the model and CLIP to pass on, and what to show of them."""

    model: Any
    clip: Any
    applied: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Side:
    """The model's patcher or the CLIP's, and its chain as it grows."""

    def __init__(self, patcher: Any, chain: AdapterChain) -> None:
        self.patcher, self.chain = patcher, chain
        self.warnings: list[str] = []
        self.grew = False

    def add(self, link: Link) -> dict[str, str]:
        """Returns the file's unused keys, with the reasons. Raises NothingFits if it has nothing for this side."""
        link = link.for_text_encoders() if self.patcher.is_clip else link
        prepared = ComfySession.of(self.patcher).prepare({link.label: link.use(None, None)}, self.chain.settings)
        self.chain, self.grew = self.chain.extended(link), True
        self.warnings += prepared.warnings
        return dict(prepared.plan.adapters[0].skipped)


def load(model: Any, clip: Any, links: Sequence[Link], node_id: str, warnings: Sequence[str] = ()) -> Loaded:
    """Clones with these adapters added. The model and the CLIP that were given don't change, even after an error."""
    chain = AdapterChain.of(model)
    sides = [_Side(model, chain)]
    if clip is not None and component_paths(clip.patcher):
        sides.append(_Side(clip.patcher, replace(AdapterChain.of(clip.patcher), settings=chain.settings)))
    warnings = [*warnings, *(warning for link in links for warning in _add(link, sides))]
    warnings += [warning for side in sides for warning in side.warnings]
    loaded = Loaded(model, clip)
    for side in (side for side in sides if side.grew):
        if side.patcher.is_clip:
            loaded.clip = clip.clone()
            prepared = put_chain(loaded.clip.patcher, side.chain)
            loaded.notes += [f"CLIP, {line}" for line in status.applied(prepared, side.chain, node_id)]
        else:
            loaded.model = model.clone()
            prepared = put_chain(loaded.model, side.chain)
            loaded.applied += status.applied(prepared, side.chain, node_id)
            warnings += _unscheduled(prepared.report(), side.chain, node_id)
        warnings += _rounded(side, node_id)
    loaded.notes += status.warn(warnings)
    return loaded


def _add(link: Link, sides: Sequence[_Side]) -> list[str]:
    """Add a file to each side that it fits. Returns a warning about the keys that neither uses."""
    skipped: list[dict[str, str]] = []
    refusals: list[NothingFits] = []
    for side in sides:
        try:
            skipped.append(side.add(link))
        except NothingFits as refusal:
            refusals.append(refusal)
    if not skipped:
        raise NothingFits(f"{refusals[0]}. Choose a file for this model; one for text encoders needs the clip input.")
    unused = [(key, reason) for key, reason in skipped[0].items() if key in skipped[-1]]
    if not unused:
        return []
    key, reason = unused[0]
    hint = "" if len(sides) > 1 else " (the clip input is not connected)"
    return [f"{Path(link.label).name!r}: {len(unused)} keys are not used{hint}, such as {key!r}: {reason}"]


def _unscheduled(report: Report, chain: AdapterChain, node_id: str) -> list[str]:
    """ComfyUI merges a patch before the first step, so it can't follow a schedule."""
    scheduled = {link.label for link in chain.links if link.is_scheduled and link.node_id == node_id}
    fixed = Counter(row.adapter for row in report.layers if row.route == ROUTE and row.adapter in scheduled)
    said = "{!r}: {} layers, such as norms, keep the schedule's highest strength throughout"
    return [said.format(Path(label).name, count) for label, count in fixed.items()]


def _rounded(side: _Side, node_id: str) -> list[str]:
    """A model that is cast to fp8 has its norms in fp8 too, and ComfyUI rounds a weight after patching it."""
    labels = {link.label for link in side.chain.links if link.node_id == node_id}
    patched, _ = ComfySession.of(side.patcher).split(side.patcher, side.chain)
    in_fp8 = [plan for plan in patched if has_fp8_weight(plan.layer.module)]
    rounded = Counter(label for plan in in_fp8 for label in labels & {each.adapter for each in plan.stack})
    said = "{!r}: {} patched layers, such as norms, are in fp8, so ComfyUI rounds their change"
    return [said.format(Path(label).name, count) for label, count in rounded.items()]
