"""Finding the layers that read the same input, so that one of them is measured for all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from loragraft.calibration.tap import Tap

SURVEY_CALLS = 2
"""An automatic capture finds out in so many calls which layers are given one tensor."""
MATCH_FORWARDS = 4
"""After so many it compares the few-row inputs: two timesteps of true CFG, with one forward still on its way."""


class Survey:
    """Sharing by identity, as of q, k and v."""

    def __init__(self) -> None:
        self._first_readers: dict[int, Tap] = {}

    def is_shared(self, tap: Tap, x: Tensor) -> bool:
        """Whether the tap has a leader, this call included."""
        if tap.compiled or not tap.shareable:  # a compiled graph reuses its buffers, so identity means nothing there
            tap.leader = None
            return False
        if tap.calls == 1 and (first := self._first_readers.get(id(x))) and first.component == tap.component:
            tap.leader = first
        if tap.leader is not None and tap.follows(tap.leader, x):
            return True
        tap.leader = None
        tap.remember(x)
        if tap.calls == 1:
            self._first_readers[id(x)] = tap
        return False


def join_twins(taps: Iterable[Tap], inputs: Mapping[Tap, list[bytes]]) -> list[Tap]:
    """Sharing by value: each block computes its modulation's input anew. Returns the taps that now have a leader.

    `inputs` has each few-row call's bytes, empty if they are not known yet. Inputs that have never changed prove
    nothing: a timestep and a guidance of 1 look alike at first.
    """
    groups: dict[tuple[str, int, tuple[bytes, ...]], list[Tap]] = defaultdict(list)
    for tap, calls in inputs.items():
        if tap.leader is None and len(calls) == tap.calls and len(set(calls) - {b""}) > 1:
            groups[tap.component, tap.width, tuple(calls)].append(tap)
    leaders = {twin: first for first, *twins in groups.values() for twin in twins}
    for tap in taps:
        tap.leader = leaders.get(tap.leader or tap, tap.leader)
    return list(leaders)
