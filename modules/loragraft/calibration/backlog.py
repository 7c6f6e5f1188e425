"""Inputs whose look is put off, so that several are made together.

Between two layers of a model the same few calls take several times as long as back to back, and a fast card waits for
the host. An input is kept, not copied, so one that is then changed in place is of no use.
"""

from __future__ import annotations

import torch
from torch import Tensor

from loragraft.calibration.tap import Tap, version_of

BACKLOG_BYTES = 60_000_000
"""The most memory that waiting inputs keep alive."""


def can_wait(tap: Tap, x: Tensor) -> bool:
    """Only a plain tensor that is read as it is. An inference tensor or a graph's buffer would not show a change."""
    plain = type(x) is Tensor and x.layout == torch.strided and not x.is_inference()
    return plain and tap.derive is None and not (tap.compiled or tap.overwritten)


class Backlog:
    def __init__(self) -> None:
        self._waiting: list[tuple[Tap, int, Tensor, int]] = []
        self._bytes = 0

    def put(self, tap: Tap, x: Tensor) -> None:
        self._waiting.append((tap, tap.calls, x.detach() if x.requires_grad else x, version_of(x)))

    def has_space(self, x: Tensor) -> bool:
        """Whether `x` may stay. Its memory then counts until the next `take`."""
        self._bytes += x.untyped_storage().nbytes()
        return self._bytes <= BACKLOG_BYTES

    def take(self) -> list[tuple[Tap, int, Tensor]]:
        """Each input with its tap and its call's number. A tap loses one that was changed, and never waits again."""
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        intact = []
        for tap, call, x, version in waiting:
            if version_of(x) == version:
                intact.append((tap, call, x))
            else:
                tap.overwritten = True
        return intact
