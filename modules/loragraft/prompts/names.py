"""Finding the adapter that a tag names, for a shell whose host doesn't do it."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from loragraft.errors import AdapterError
from loragraft.files.suffixes import ADAPTER_SUFFIXES


class UnknownAdapter(AdapterError):
    """No listed adapter has the name."""


def find_adapter(name: str, listings: Mapping[Path, Sequence[Path]]) -> Path:
    """The adapter with this `stem` or `subfolder/stem`, in the first folder that has one. The suffix is optional.

    `listings` gives each folder's adapters, relative to it. A name is only compared with these and never opened as
    a path, so a prompt can't reach other files.
    """
    wanted = name.replace("\\", "/")
    for folder, paths in listings.items():
        by_path = [path for path in paths if wanted in (_without_suffix(path).as_posix(), path.as_posix())]
        matches = by_path or [path for path in paths if wanted in (_without_suffix(path).name, path.name)]
        if len(matches) > 1:
            raise AdapterError(f"{name!r} could be {' or '.join(repr(path.as_posix()) for path in matches)}")
        if matches:
            return folder / matches[0]
    where = " or ".join(repr(str(folder)) for folder in listings) or "any folder"
    stems = [_without_suffix(path).name for paths in listings.values() for path in paths]
    raise UnknownAdapter(f"no adapter {name!r} in {where}; {remedy_for_unknown(name, stems)}")


def remedy_for_unknown(name: str, known: Iterable[str]) -> str:
    """What to tell a user whose tag names no adapter."""
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[close[0]]!r}?" if close else "check the name, or put the file there"


def list_adapters(folder: Path) -> list[Path]:
    """The adapter files and PEFT folders at any depth, relative to `folder`. Links are followed."""
    return sorted(_walk(folder))


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for root, subfolders, files in os.walk(folder, followlinks=True):
        subfolders.sort()
        here = Path(root)
        if here.resolve() in seen:  # a link back to a parent
            subfolders.clear()
            continue
        seen.add(here.resolve())
        if "adapter_config.json" in files and here != folder:
            yield here.relative_to(folder)
        yield from (here.relative_to(folder) / file for file in files if file.lower().endswith(ADAPTER_SUFFIXES))


def _without_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in ADAPTER_SUFFIXES else path
