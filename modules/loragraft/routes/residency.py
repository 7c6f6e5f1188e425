"""An adapter lives where its layer lives: what one request's stacks share as they come to a device and leave it."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from loragraft.solver.free_memory import free_bytes

if TYPE_CHECKING:
    from loragraft.routes.stack import StackLoader

log = logging.getLogger("loragraft")
SPARE_BYTES = 2 << 30
"""What factors leave free for the pipeline's own work, of which decoding the image needs the most."""
OFFLOADED_SPARE_BYTES = 1 << 30
"""The same beside an offloaded component, whose factors are gone when another runs."""
SMALL_SHARE = 1 / 8
"""Factors may always take this share of what is free."""


class Residency:
    """The loaders of a mounted request, with the device memory that they may keep, and their prefetching.

    It holds them weakly, since each refers back to it. `warnings` says what did not fit.
    """

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._loaders: list[weakref.ref[StackLoader]] = []
        self._room: dict[torch.device, int] = {}
        self._groups: weakref.WeakKeyDictionary[Any, weakref.WeakSet[StackLoader]] = weakref.WeakKeyDictionary()
        self._running_group: int | None = None

    def add(self, loader: StackLoader) -> None:
        self._loaders.append(weakref.ref(loader))

    def settle(self) -> None:
        """Load the stacks of the layers that are on their device, as far as they fit."""
        self.warnings = []
        self._room.clear()
        for loader in self._living():
            loader.settle()

    def release(self) -> None:
        """Let go of all that the stacks hold on a device."""
        for loader in self._living():
            loader.release()

    def take_room(self, device: torch.device, size: int, offloaded: bool) -> bool:
        """Whether so many more bytes may stay on the device. Asking the driver is slow, so it is asked once."""
        if device not in self._room:
            free, spare = free_bytes(device), OFFLOADED_SPARE_BYTES if offloaded else SPARE_BYTES
            self._room[device] = max(free - spare, int(free * SMALL_SHARE))
        if size > self._room[device]:
            self.note_lack_of_room(device)
            return False
        self._room[device] -= size
        return True

    def note_lack_of_room(self, device: torch.device) -> None:
        self._room[device] = 0
        if not self.warnings:
            self.warnings.append(
                f"the adapters don't all fit on {device}, so some stay in RAM and are copied over at every step, "
                "which is slower; offload more of the model, or use a lower rank"
            )
            log.warning("%s", self.warnings[0])

    def note_departure(self, device: torch.device) -> None:
        """Weights have left the device. What is free there is asked again when some come back."""
        self._room.pop(device, None)

    def prefetch_after(self, loader: StackLoader, hook: Any) -> None:
        """A layer under diffusers' `hook` runs. The next group's weights are on their way: send its stacks too."""
        self._groups.setdefault(hook.group, weakref.WeakSet()).add(loader)
        if self._running_group == id(hook.group):
            return
        self._running_group = id(hook.group)
        following = hook.next_group
        if following is None or following.stream is None:
            return
        with torch.get_device_module(loader.device).stream(following.stream):
            for other in self._groups.get(following, ()):
                other.prefetch()

    def _living(self) -> Sequence[StackLoader]:
        return [loader for reference in self._loaders if (loader := reference()) is not None]
