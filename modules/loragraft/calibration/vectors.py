"""Inputs of a few rows, as to modulation layers. All are needed, so they are only copied, and summed on the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from loragraft.calibration.sums import CPU, Transfer
from loragraft.calibration.tap import Tap, version_of

FEW_ROWS = 4
Parcel = tuple[list[Tap], list[int], Transfer]
"""Many inputs end to end, with the tap and the size of each."""


def is_few(tap: Tap, x: Tensor) -> bool:
    return tap.shareable and not x.is_nested and 0 < x.numel() <= FEW_ROWS * tap.width and x.shape[-1:] == (tap.width,)


def _can_wait(tap: Tap, x: Tensor) -> bool:
    """An inference tensor or a graph's buffer would not show a change in place, and a view may keep much alive."""
    plain = type(x) is Tensor and x._base is None and not (x.is_inference() or x.requires_grad)
    return plain and not (tap.compiled or tap.overwritten)


class Vectors:
    def __init__(self) -> None:
        self.device = CPU  # of the latest input
        self._waiting: list[tuple[Tap, Tensor, int]] = []
        self._sent: list[Parcel] = []

    def put(self, tap: Tap, x: Tensor) -> None:
        """Until the next `send`, `x` itself is kept where it can be."""
        self.device = x.device
        kept = x if _can_wait(tap, x) else x.detach().clone()
        self._waiting.append((tap, kept, version_of(kept)))

    def send(self) -> None:
        """Start them on their way to the host, in one copy for each device and dtype.

        A tap loses those that have been changed in place, and its later ones are copied.
        """
        waiting, self._waiting = self._waiting, []
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[Tap, Tensor]]] = defaultdict(list)
        for tap, x, version in waiting:
            if version_of(x) == version:
                groups[x.device, x.dtype].append((tap, x))
            else:
                tap.overwritten = True
        for group in groups.values():
            if self._sent:
                self._sent[-1][2].unpin()
            transfer = Transfer(torch.cat([x.reshape(-1) for _, x in group]))
            self._sent.append(([tap for tap, _ in group], [x.numel() for _, x in group], transfer))
            for tap, x in group:
                tap.samples += tap.reader.items(x)

    def arrived(self) -> dict[Tap, list[bytes]]:
        """The bytes of each tap's calls, without waiting: those still on their way are empty."""
        calls: dict[Tap, list[bytes]] = defaultdict(list)
        for taps, sizes, transfer in self._sent:
            raw = [b""] * len(taps)
            if transfer.arrived():
                raw = [call.view(torch.uint8).numpy().tobytes() for call in transfer.wait().split(sizes)]
            for tap, call in zip(taps, raw, strict=True):
                calls[tap].append(call)
        return calls

    def snapshot(self) -> Callable[[], dict[Tap, Tensor]]:
        """Each tap's rows from its finite calls, as a function that does the slow part, on any thread."""
        return partial(_rows, tuple(self._sent))


def _rows(parcels: Sequence[Parcel]) -> dict[Tap, Tensor]:
    calls: dict[Tap, list[Tensor]] = defaultdict(list)
    for taps, sizes, transfer in parcels:
        values = transfer.wait().float()
        sound = bool(values.square().sum().isfinite())
        for tap, call in zip(taps, values.split(sizes), strict=True):
            if sound or call.square().sum().isfinite():
                calls[tap].append(call)
    return {tap: torch.cat(its).view(-1, tap.width) for tap, its in calls.items()}
