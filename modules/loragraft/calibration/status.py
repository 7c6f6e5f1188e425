"""What a host shows of a model's calibration."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from loragraft.calibration.store import Store


@dataclass(frozen=True)
class Status:
    """state: "off", "none", "capturing", "storing" or "stored". `id` to `bytes` tell of the calibration in use."""

    state: str
    progress: float = 0.0
    forwards: int = 0
    id: str | None = None
    kind: str | None = None
    layers: int = 0
    tokens: int = 0
    path: Path | None = None
    bytes: int = 0
    problem: str | None = None

    @classmethod
    def of(cls, store: Store) -> Status:
        if (stored := store.calibration) is None:
            return cls("none", problem=store.problem)
        tokens = max(statistic.tokens for _, statistic in stored.groups)
        status = cls("stored", 1.0, stored.forwards, stored.id, stored.kind, len(stored.statistics), tokens)
        with suppress(OSError):
            status = replace(status, path=store.path, bytes=store.path.stat().st_size)
        return replace(status, problem=store.problem)
