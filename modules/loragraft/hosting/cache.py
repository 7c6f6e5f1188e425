"""Prepared adapters, kept in host memory so that a switch back reads and solves nothing."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from loragraft.hosting.prepare import Prepared

MAX_BYTES = 4 << 30
MAX_ADAPTERS = 32


class Cache:
    """Beyond the adapters in use, it holds the most recent ones within both limits."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Hashable, Prepared]] = {}

    def get(self, key: Hashable, calibration: Hashable) -> Prepared | None:
        if key not in self._entries:
            return None
        made_with, prepared = self._entries[key] = self._entries.pop(key)
        return prepared if made_with == calibration or not prepared.solved else None

    def put(self, key: Hashable, calibration: Hashable, prepared: Prepared) -> None:
        self._entries[key] = calibration, prepared

    def trim(self, in_use: Collection[Prepared]) -> None:
        idle = [(key, prepared) for key, (_, prepared) in self._entries.items() if prepared not in in_use]
        held = 0
        for count, (key, prepared) in enumerate(reversed(idle), 1):
            held += prepared.nbytes
            if held > MAX_BYTES or count > MAX_ADAPTERS:
                del self._entries[key]
