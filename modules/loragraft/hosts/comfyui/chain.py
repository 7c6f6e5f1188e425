"""What the nodes upstream of a patcher have asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import folder_paths

from loragraft.prompts.request import unique_spelling
from loragraft.settings import Settings, Use

KEY = "loragraft"
"""Under which a patcher holds all that is ours: the chain, callbacks and wrappers."""


def default_settings() -> Settings:
    return Settings(data_dir=Path(folder_paths.models_dir, "loragraft"))


@dataclass(frozen=True)
class Link:
    """One adapter of a chain, and the node that shows its report.

    label: the file's path, spelled differently each time that a chain has it.
    use: gives its strengths at a step of so many, or for (None, None) at its strongest.
    """

    node_id: str
    label: str
    use: Callable[[int | None, int | None], Use]
    is_scheduled: bool = False

    @classmethod
    def constant(cls, node_id: str, label: str, use: Use) -> Link:
        return cls(node_id, label, lambda step, steps: use)

    def for_text_encoders(self) -> Link:
        use = self.use(None, None)
        return Link.constant(self.node_id, self.label, Use(0.0, use.text_encoder, max_rank=use.max_rank))


@dataclass(frozen=True)
class AdapterChain:
    """A patcher's adapters and settings. Clones share it, so a node makes a new one.

    device_bytes: what its factors take on the device, for ComfyUI's memory budget.
    settings_node_id: the node that shows the calibration, if the chain has one.
    """

    links: tuple[Link, ...] = ()
    settings: Settings = field(default_factory=default_settings)
    device_bytes: int = 0
    settings_node_id: str | None = None

    @classmethod
    def of(cls, patcher: Any) -> AdapterChain:
        return patcher.get_attachment(KEY) or cls()

    @property
    def is_scheduled(self) -> bool:
        return any(link.is_scheduled for link in self.links)

    def extended(self, link: Link) -> AdapterChain:
        label = unique_spelling(link.label, [each.label for each in self.links])
        return replace(self, links=(*self.links, replace(link, label=label)))

    def request(self, step: int | None = None, steps: int | None = None) -> dict[str, Use]:
        return {link.label: link.use(step, steps) for link in self.links}
