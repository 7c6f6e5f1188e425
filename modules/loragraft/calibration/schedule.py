"""When an automatic capture looks at a layer, and when it has seen enough."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from torch import Tensor

from loragraft.calibration.sums import Transfer

FORWARDS = 48
"""The quota of denoiser forwards."""
LONGEST = 4 * FORWARDS
"""It goes on to the end of a longer schedule, or waits for a second denoiser, up to here."""
TOKENS = 65_536
"""The quota of a layer's tokens."""
WANTED_ROWS, LEAST_SHARE = 2048, 1 / 6
GOLDEN = 0.6180339887498949


def pace(rows: int, accelerated: bool) -> tuple[float, int]:
    """The share of a layer's calls to look at, and the most rows to take from one. They keep it within TOKENS.

    A CPU pays for rows, so it takes a few from every call. An accelerator pays for kernel launches, so it takes many
    from a few calls, unless the input is too small for that.
    """
    share = min(1.0, max(LEAST_SHARE, WANTED_ROWS / FORWARDS / rows)) if accelerated else 1.0
    return share, int(0.75 * TOKENS / LONGEST / share)  # a batch's items round up


def threshold(turn: int) -> float:
    """A layer's `turn`-th call is looked at if its share is above this.

    The golden ratio spreads the visits evenly over any period: a CFG pair, or a schedule of any length. From this
    start, the least share gets the first forward, and every step of a schedule of 2, 3 or 4.
    """
    return ((turn - 1) * GOLDEN + 0.01) % 1


class Clock:
    """Counts a component's forwards by its layers' calls.

    A caller may go past the component's own forward. Some layers run twice a forward, and some are skipped by a step
    cache or never run, so the majority decides.
    """

    def __init__(self, layers: int, resumed: int = 0) -> None:
        self.layers = layers
        self.resumed = resumed
        self.calls = 0
        self._reached: Counter[int] = Counter()  # how many layers have had at least so many calls
        self._timesteps: list[Transfer] = []

    def tick(self, call: int) -> bool:
        """A layer has had its `call`-th call. True if that ends a forward."""
        self._reached[call] += 1
        reached, seen, before = self._reached[call], self._reached[1], self.calls
        # While few of the layers have run, this may still be the first forward, looping over one of them.
        settled = call > 1 and (2 * seen > self.layers or call > FORWARDS)
        if reached == self.layers or (settled and reached == seen):
            self.calls = max(before, call)
        elif (settled and 2 * reached > seen) or (call > LONGEST and 8 * reached >= seen):
            self.calls = max(before, call - 1)
        return self.calls > before

    def retire(self, calls: int) -> None:
        """A layer that has had so many calls is counted no longer."""
        self.layers -= 1
        self._reached.subtract(range(1, calls + 1))

    @property
    def forwards(self) -> int:
        return self.resumed + self.calls

    @property
    def worn(self) -> bool:
        return self.forwards >= LONGEST

    @property
    def complete(self) -> bool:
        return self.worn or (self.calls > 0 and self.forwards >= FORWARDS and not self._mid_schedule())

    def note(self, timestep: Tensor) -> None:
        """Of the forward that begins. Until the quota is near, a few are enough to show a second generation."""
        if self.forwards < FORWARDS - 3 and threshold(self.forwards + 1) >= LEAST_SHARE and self._timesteps:
            return
        if len(self._timesteps) < LONGEST and not timestep.is_meta and timestep.numel():
            timestep = timestep.detach()
            if self._timesteps:
                self._timesteps[-1].unpin()
            # CUDA would stall the first step to load the kernel of amax.
            self._timesteps.append(Transfer(timestep if timestep.is_cuda else timestep.amax()))

    def _mid_schedule(self) -> bool:
        """Whether all forwards so far were the early steps of one generation, as with 50 steps of true CFG."""
        steps = [float(transfer.wait().amax()) for transfer in self._timesteps if transfer.arrived()]
        descending = all(earlier >= later for earlier, later in pairwise(steps))
        return bool(steps) and descending and steps[0] > steps[-1] > 0.1 * steps[0]
