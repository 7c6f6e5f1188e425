"""A caller's request, checked, and the strength that it gives each layer."""

from __future__ import annotations

import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from loragraft.adapters import files_of
from loragraft.errors import AdapterError
from loragraft.files import state_dicts
from loragraft.files.header import Header
from loragraft.files.hub import local_path
from loragraft.files.stamp import file_stamp
from loragraft.host import is_text_encoder
from loragraft.layers.same_weights import FUSED_COPIES
from loragraft.settings import Use, is_rank

MAX_STRENGTH = 1e6
"""Far above any slider, and far below what overflows float32."""

Name = tuple[str, str]
"""A component, and a path within it."""
Source = str | os.PathLike[str] | Mapping[str, Any]
"""An adapter: a file, a PEFT folder, "hf://owner/repo[/file]" or a state dict."""
Strength = float | Tensor | Use
Request = Mapping[Any, Strength] | Iterable[tuple[Source, Strength]]

_FORMS = "give {source: strength} or [(source, strength), ...]"


@dataclass(frozen=True, eq=False)
class RequestedAdapter:
    """One adapter of a request. `label` is its source as the caller spelled it, numbered if it came before."""

    label: str
    source: Path | Header
    use: Use

    @property
    def path(self) -> Path:
        """For messages. A state dict has only a name."""
        return self.source.path if isinstance(self.source, Header) else self.source

    def stamp(self) -> tuple[object, ...]:
        """Changes whenever a file of the adapter is replaced or written, whatever its name and dates say."""
        if isinstance(self.source, Header):
            return (state_dicts.digest(self.source.held or {}),)
        return tuple((file.absolute(), file_stamp(file)) for file in files_of(self.source))

    def strengths(self, names: tuple[Name, ...]) -> list[float]:
        use, blocks = self.use, self.use.blocks or {}
        text_encoder = use.strength if use.text_encoder is None else use.text_encoder
        choices = [*(use.strength * value for value in blocks.values()), use.strength, text_encoder]
        return [float(choices[choice]) for choice in _choices(names, tuple(blocks))]


def parse(request: Request) -> list[RequestedAdapter]:
    """Raises TypeError if it has neither form of a request, and AdapterError for a bad value."""
    entries: list[RequestedAdapter] = []
    seen: Counter[str] = Counter()
    for source, strength in _pairs(request):
        name = "state dict" if isinstance(source, Mapping) else os.fspath(source)
        seen[name] += 1
        label = name if seen[name] == 1 else f"{name} ({seen[name]})"
        use = _checked(strength if isinstance(strength, Use) else Use(cast(float, strength)), label)
        found = state_dicts.header_of(source, label) if isinstance(source, Mapping) else local_path(name)
        entries.append(RequestedAdapter(label, found, use))
    return entries


def _pairs(request: Request) -> list[tuple[Source, Strength]]:
    if isinstance(request, str | os.PathLike):
        raise TypeError(f"a request needs strengths, as in {{{os.fspath(request)!r}: 1.0}}; {_FORMS}")
    if not hasattr(request, "items") and not isinstance(request, Iterable):
        raise TypeError(f"a {type(request).__name__} is no request; {_FORMS}, or {{}} for no adapter")
    pairs = list(request.items() if hasattr(request, "items") else request)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{reprlib.repr(pair)} is not a pair; {_FORMS}")
        source, strength = pair
        if not isinstance(source, str | os.PathLike | Mapping):
            raise TypeError(f'a source is a path, "hf://owner/repo" or a state dict, not {type(source).__name__}')
        if isinstance(strength, Tensor) and strength.dim() > 1:
            raise TypeError("this looks like a state dict, which needs a strength: give [(state_dict, 1.0)]")
    return pairs


def _checked(use: Use, label: str) -> Use:
    """With plain numbers in place of scalar tensors."""

    def number(given: Any) -> float:
        value = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
        if not isinstance(value, Real) or not abs(cast(float, value)) <= MAX_STRENGTH:
            cause = f"a strength must be a finite number within ±{MAX_STRENGTH:,.0f}, not {value!r}"
            raise AdapterError(f"{label}: {cause}")
        return float(value)

    if use.max_rank is not None and not is_rank(use.max_rank):
        raise AdapterError(f"{label}: max_rank must be a whole number from 1 up, not {use.max_rank!r}")
    if use.blocks is not None and not hasattr(use.blocks, "items"):
        raise AdapterError(f"{label}: blocks must map module paths to multipliers, not {reprlib.repr(use.blocks)}")
    return replace(
        use,
        strength=number(use.strength),
        text_encoder=None if use.text_encoder is None else number(use.text_encoder),
        blocks=None if use.blocks is None else {pattern: number(value) for pattern, value in use.blocks.items()},
    )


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
