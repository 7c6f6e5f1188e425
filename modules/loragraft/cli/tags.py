"""A command line's prompt: its tags and their files, checked before the model loads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from loragraft.errors import AdapterError
from loragraft.files.header import PEFT_FILES
from loragraft.files.hub import local_path
from loragraft.prompts.names import UnknownAdapter, find_adapter, list_adapters
from loragraft.prompts.schedule import Schedule
from loragraft.prompts.tags import SYNTAX, Tag, split_prompt


def read_prompt(prompt: str, folders: Sequence[Path]) -> tuple[str, list[Tag], dict[str, Path]]:
    """The prompt without its tags, the tags, and the file of each name, from the first folder that has it."""
    text, tags = split_prompt(prompt)
    for tag in tags:
        _refuse_mistakes(tag)
    for folder in folders:
        if not folder.is_dir():
            raise NotADirectoryError(f"{str(folder)!r}: no such folder")
    if not tags:
        return text, [], {}
    listings = {folder: list_adapters(folder) for folder in folders}
    files = {tag.name: _find(tag.name, listings) for tag in tags}
    return text, _add_up_repeats(tags, files), files


def _find(name: str, listings: Mapping[Path, Sequence[Path]]) -> Path:
    """The folders come first. A command's prompt is its user's own, so a name may also be a path."""
    path = local_path(name)
    try:
        return find_adapter(name, listings)
    except UnknownAdapter as error:
        if path.is_file() or any((path / file).is_file() for file in PEFT_FILES):
            return path
        if listings:
            raise
        raise AdapterError(f"no adapter {name!r} in any folder; give --lora-dir, or the file's path") from error


def _refuse_mistakes(tag: Tag) -> None:
    """A WebUI warns of a stray word and goes on. A script's warnings may go unread, so here it is an error."""
    if tag.ignored:
        raise AdapterError(f"{tag.text}: cannot read {', '.join(map(repr, tag.ignored))}; {SYNTAX}")
    if not all(math.isfinite(value) for schedule in (tag.text_encoder, *tag.sides) for value in schedule.values):
        raise AdapterError(f"{tag.text}: a strength must be a finite number")


def _add_up_repeats(tags: Sequence[Tag], files: Mapping[str, Path]) -> list[Tag]:
    """Tags that give one file nothing but a number become one tag. Any others stack, as different files do."""
    merged: dict[Path | int, Tag] = {}
    for index, tag in enumerate(tags):
        is_plain = not (tag.keys or tag.expert or tag.is_scheduled)
        key = files[tag.name] if is_plain else index
        if key in merged:
            total = Schedule((merged[key].text_encoder.values[0] + tag.text_encoder.values[0],))
            merged[key] = replace(merged[key], text_encoder=total, sides=(total,) * len(tag.sides))
        else:
            merged[key] = tag
    return list(merged.values())
