"""Which of a denoiser's layers are watched, forward by forward.

A fast card waits for the host, where merely counting each layer's calls costs several percent of a step. So a layer
that is looked at in only some forwards is not wrapped in the others, and a few witnesses keep the clock.
"""

from __future__ import annotations

from loragraft.calibration import schedule
from loragraft.calibration.tap import Tap
from loragraft.routes.base import Mount


class Rota:
    """Compiled layers are left as they are: leaving a graph would compile it again."""

    def __init__(self, mounts: dict[Tap, Mount], resumed: int) -> None:
        self.clock = schedule.Clock(len(mounts), resumed)
        self.turn = 0  # forwards so far, those that a step cache cut short included; 0 until it begins
        self._mounts = mounts
        self._paced: list[Tap] = []
        self._due: dict[Tap, int] = {}  # with the number of calls that each had when it became so

    def retire(self, tap: Tap) -> None:
        """The calls of a tap with a leader tell nothing more."""
        if not tap.compiled and (mount := self._mounts.pop(tap, None)) is not None:
            mount.remove()
            self._uncount(tap)

    def begin(self, last: Tap) -> None:
        """After the survey, whose latest forward `last` has ended. A layer that runs in a loop keeps its own pace."""
        calls = self.clock.calls
        paced = [
            tap
            for tap in self._mounts
            if tap.share < 1 and not tap.compiled and tap.leader is None and calls <= tap.calls <= calls + 1
        ]
        if paced:
            for tap in self._mounts.keys() - {last, paced[len(paced) // 3], paced[2 * len(paced) // 3]}:
                self._uncount(tap)
            self._paced, self._due = paced, dict.fromkeys(paced, 0)
            self._change(calls)

    def follow(self, witness: Tap) -> None:
        """After its call. The clock stands while most layers are skipped, and the others are still to be visited."""
        if (turn := max(self.clock.calls, witness.calls - 1)) > self.turn:
            self._change(turn)

    def close(self) -> None:
        """Forget the mounts: they lead back to the capture, and a cycle would keep its sums on the GPU."""
        self._mounts.clear()

    def _change(self, turn: int) -> None:
        """Wake the layers whose next call is to be looked at. One that a step cache has skipped waits for it."""
        self.turn, due = turn, self._due
        threshold = schedule.threshold(self.clock.resumed + turn + 1)
        for tap in self._paced:
            if tap.compiled or due.get(tap) == tap.calls:
                continue
            tap.missed = turn - tap.calls
            awake, wanted = due.pop(tap, None) is not None, threshold < tap.share
            if wanted:
                due[tap] = tap.calls
            if wanted != awake and not tap.counted and (mount := self._mounts.get(tap)) is not None:
                (mount.install if wanted else mount.remove)()

    def _uncount(self, tap: Tap) -> None:
        if tap.counted:
            tap.counted = False
            self.clock.retire(tap.calls)
