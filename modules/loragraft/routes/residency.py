"""An adapter lives where its layer lives: what one request's stacks share as they come to a device and leave it."""

from __future__ import annotations

import logging
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from loragraft.solver.free_memory import free_bytes
from loragraft.solver.upload import Uploader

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

    It holds them weakly, since each refers back to it. `warnings` says what did not fit. An offloaded
    model shows that only when it runs, so a warning is also added to `report_warnings`.

    budgeted: the host has made room for the stacks, so they stay unless an allocation fails.
    """

    def __init__(self, budgeted: bool = False) -> None:
        self._budgeted = budgeted
        self.uploader = Uploader()
        self.warnings: list[str] = []
        self.report_warnings: list[str] = []
        self._loaders: list[weakref.ref[StackLoader]] = []
        self._room: dict[torch.device, int] = {}
        self._groups: weakref.WeakKeyDictionary[Any, weakref.WeakSet[StackLoader]] = weakref.WeakKeyDictionary()
        self._running_group: int | None = None

    @property
    def devices(self) -> set[torch.device]:
        """Those on which a stack is kept now."""
        return {loader.device for loader in self._living() if loader.is_kept}

    def add(self, loader: StackLoader) -> None:
        self._loaders.append(weakref.ref(loader))

    def settle(self) -> None:
        """Load the stacks of the layers that are on their device, as far as they fit."""
        self.warnings, self.report_warnings = [], []
        self._room.clear()
        loaders = self._living()
        try:
            self.uploader = Uploader(upload for loader in loaders for upload in loader.uploads)
            for loader in loaders:
                loader.settle()
        finally:
            self.uploader = Uploader()

    def release(self) -> None:
        """Let go of all that the stacks hold on a device."""
        for loader in self._living():
            loader.release()

    def take_room(self, device: torch.device, size: int, offloaded: bool) -> bool:
        """Whether so many more bytes may stay on the device. Asking the driver is slow, so it is asked once."""
        if device not in self._room:
            spare = OFFLOADED_SPARE_BYTES if offloaded else SPARE_BYTES
            self._room[device] = sys.maxsize if self._budgeted else room_in(free_bytes(device), spare)
        if size > self._room[device]:
            self._note_lack_of_room(device)
            return False
        self._room[device] -= size
        return True

    def evict(self, device: torch.device) -> None:
        """An allocation has failed, so the stacks that stay there leave the model no room to run: release them all."""
        for loader in self._living():
            if loader.device == device:
                loader.evict()
        self._note_lack_of_room(device)

    def note_departure(self, device: torch.device) -> None:
        """Weights have left the device. What is free there is asked again when some come back."""
        self._room.pop(device, None)

    def add_to_group(self, loader: StackLoader, group: Any) -> None:
        """Have the loader's stack prefetched with the weights of this group of diffusers'."""
        self._groups.setdefault(group, weakref.WeakSet()).add(loader)

    def prefetch_after(self, loader: StackLoader, hook: Any) -> None:
        """A layer under diffusers' `hook` runs. The next group's weights are on their way: send its stacks too."""
        if self._running_group == id(hook.group):
            return
        self._running_group = id(hook.group)
        following = hook.next_group
        if following is None or following.stream is None or following not in self._groups:
            return
        backend = torch.get_device_module(loader.device)
        if not following.record_stream:
            # fp8 casting has just freed a weight of that stream's, which its kernel may not have read yet.
            following.stream.wait_stream(backend.current_stream(loader.device))
        with backend.stream(following.stream):
            prefetch(list(self._groups[following]))

    def _note_lack_of_room(self, device: torch.device) -> None:
        self._room[device] = 0
        if not self.warnings:
            self.warnings.append(
                f"the adapters don't all fit on {device}, so some stay in RAM and are copied over at every step, "
                "which is slower; offload more of the model, or use a lower rank"
            )
            self.report_warnings += self.warnings
            log.warning("%s", self.warnings[0])

    def _living(self) -> Sequence[StackLoader]:
        return [loader for reference in self._loaders if (loader := reference()) is not None]


def room_in(free: int, spare: int) -> int:
    """How many of a device's free bytes factors may take."""
    return max(free - spare, int(free * SMALL_SHARE))


def prefetch(loaders: Sequence[StackLoader]) -> None:
    """Start the copies for these loaders' next calls on the current stream: the one that brings their weights."""
    if not loaders or loaders[0].device.type == "cpu":
        return
    backend = torch.get_device_module(loaders[0].device)
    arrival = backend.Event()
    try:
        for loader in loaders:
            loader.start_copy(arrival)
    finally:
        arrival.record(backend.current_stream(loaders[0].device))
