"""A caller's request, checked, and the strength that it gives each layer."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from numbers import Real
from pathlib import Path

from loragraft.adapters import files_of
from loragraft.errors import AdapterError
from loragraft.files.stamp import file_stamp
from loragraft.host import is_text_encoder
from loragraft.layers.same_weights import FUSED_COPIES
from loragraft.settings import Use, is_rank

MAX_STRENGTH = 1e6
"""Far above any slider, and far below what overflows float32."""

Name = tuple[str, str]
"""A component, and a path within it."""


@dataclass(frozen=True, eq=False)
class RequestedAdapter:
    """One adapter of a request. `label` is its path as the caller gave it."""

    label: str
    use: Use

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(self.label))  # noqa: PTH111 (pathlib's raises on a file named "~a")

    def stamp(self) -> tuple[object, ...]:
        """Changes whenever a file of the adapter is replaced or written, whatever its name and dates say."""
        return tuple((file.absolute(), file_stamp(file)) for file in files_of(self.path))

    def strengths(self, names: tuple[Name, ...]) -> list[float]:
        use, blocks = self.use, self.use.blocks or {}
        text_encoder = use.strength if use.text_encoder is None else use.text_encoder
        choices = [*(use.strength * value for value in blocks.values()), use.strength, text_encoder]
        return [float(choices[choice]) for choice in _choices(names, tuple(blocks))]


def parse(request: Mapping[str | os.PathLike[str], float | Use]) -> list[RequestedAdapter]:
    entries = [
        RequestedAdapter(os.fspath(path), use if isinstance(use, Use) else Use(use)) for path, use in request.items()
    ]
    for entry in entries:
        use = entry.use
        optional = [] if use.text_encoder is None else [use.text_encoder]
        for value in (use.strength, *optional, *(use.blocks or {}).values()):
            if not isinstance(value, Real) or not -MAX_STRENGTH <= value <= MAX_STRENGTH:
                raise AdapterError(
                    f"{entry.label}: a strength must be a finite number within ±{MAX_STRENGTH:,.0f}, not {value!r}"
                )
        if use.max_rank is not None and not is_rank(use.max_rank):
            raise AdapterError(f"{entry.label}: max_rank must be a whole number from 1 up, not {use.max_rank!r}")
    return entries


@lru_cache(maxsize=16)
def unmatched(names: tuple[Name, ...], patterns: tuple[str, ...]) -> Sequence[str]:
    """The block patterns that name none of these layers."""
    return [pattern for pattern in patterns if not any(matches(name, pattern) for name in names)]


@lru_cache(maxsize=64)
def _choices(names: tuple[Name, ...], patterns: tuple[str, ...]) -> Sequence[int]:
    """For each layer, its last matching pattern; -2 if there is none, -1 in a text encoder."""
    last_first = list(enumerate(patterns))[::-1]
    return [
        -1 if is_text_encoder(name[0]) else next((i for i, pattern in last_first if matches(name, pattern)), -2)
        for name in names
    ]


def matches(name: Name, pattern: str) -> bool:
    """A pattern that spells out a fused projection, such as `to_qkv`, names its parts."""
    parent, dot, leaf = name[1].rpartition(".")
    fused = [parent + dot + copy for copy, parts in FUSED_COPIES.items() if leaf in parts and copy in pattern]
    spellings = [spelling for path in (name[1], *fused) for spelling in (path, f"{name[0]}.{path}")]
    if any(sign in pattern for sign in "*?["):
        return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*") for path in spellings)
    return any(f"{path}.".startswith(f"{pattern}.") for path in spellings)
