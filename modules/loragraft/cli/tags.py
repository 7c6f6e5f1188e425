"""A command line's prompt: its tags and their files, checked before the model loads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from loragraft.errors import AdapterError
from loragraft.prompts.names import find_adapter, list_adapters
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
    if not folders:
        raise AdapterError(f"no adapter {tags[0].name!r} in any folder; give --lora-dir")
    listings = {folder: list_adapters(folder) for folder in folders}
    files = {tag.name: find_adapter(tag.name, listings) for tag in tags}
    return text, _add_up_repeats(tags, files), files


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
