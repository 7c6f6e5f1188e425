"""The words that a prompt needs for an adapter to act, as far as its header tells."""

from collections.abc import Iterator, Mapping
from typing import Any

from loragraft.files.header import parse_json

MAX_WORDS = 10
MAX_LENGTH = 200
_STATED = ("modelspec.trigger_phrase", "trigger_words", "trigger_word", "trained_words", "instance_prompt")


def trigger_words(metadata: Mapping[str, str]) -> list[str]:
    """Those that the header states; otherwise the tags that every caption of a training folder had."""
    stated = [phrase for name in _STATED for phrase in _phrases(metadata.get(name, ""))]
    words = (word.strip() for word in stated or _constant_tags(metadata))
    return list(dict.fromkeys(word for word in words if 0 < len(word) <= MAX_LENGTH))[:MAX_WORDS]


def _phrases(text: str) -> list[str]:
    listed = _parsed(text)
    phrases = listed if isinstance(listed, list) else text.split(",")
    return [phrase for phrase in phrases if isinstance(phrase, str) and phrase.strip()]


def _constant_tags(metadata: Mapping[str, str]) -> Iterator[str]:
    """kohya counts each folder's tags and images. ai-toolkit writes its trigger word as a folder's only tag."""
    folders = _tables(metadata.get("ss_dataset_dirs", ""))
    for folder, counts in _tables(metadata.get("ss_tag_frequency", "")).items():
        images = folders.get(folder, {}).get("img_count")
        if len(counts) == 1:
            yield from counts
        elif isinstance(images, int):
            yield from (tag for tag, count in counts.items() if isinstance(count, int) and count >= images)


def _tables(text: str) -> dict[str, dict[str, Any]]:
    parsed = _parsed(text)
    named = parsed if isinstance(parsed, dict) else {}
    return {name: table for name, table in named.items() if isinstance(table, dict)}


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:  # a trainer's notes are no reason to refuse its file
        return None
