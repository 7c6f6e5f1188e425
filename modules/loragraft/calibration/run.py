"""A capture that is under way."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from loragraft.calibration.capture import Capture
from loragraft.calibration.record import Calibration
from loragraft.calibration.store import Store

CHECKPOINT_FORWARDS, CHECKPOINT_SECONDS = 16, 10.0
"""An automatic capture is saved this often; on a GPU, where that is slow beside a step, only if both have passed."""


@dataclass(eq=False)
class Run:
    """A capture, with what an interrupted one before it had found.

    slot: "automatic" or "manual"; each has its own file to resume from. position: the caller's own count.
    """

    capture: Capture
    store: Store
    slot: str
    earlier: Calibration
    position: int
    saved_forwards: int
    saved_at: float

    def is_due(self) -> bool:
        """Whether it is time for a checkpoint."""
        patient = self.capture.accelerated and time.monotonic() < self.saved_at + CHECKPOINT_SECONDS
        return self.capture.forwards >= self.saved_forwards + CHECKPOINT_FORWARDS and not patient

    def result(self) -> Callable[[], Calibration]:
        """All that was found so far, as a function that does the slow part, on any thread."""
        statistics, earlier = self.capture.snapshot(), self.earlier
        forwards, position = self.capture.forwards, self.position
        return lambda: replace(
            earlier.merged(Calibration(earlier.checkpoint, statistics())), forwards=forwards, position=position
        )
