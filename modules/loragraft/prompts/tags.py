"""The grammar of `<lora:name[:strength][:word][:key=value]...>`, which reads a tag as SD.Next does.

It also takes a decimal comma, and `<lyco:`. Nothing here needs a model. What a tag means for one is in `request.py`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from loragraft.errors import AdapterError
from loragraft.prompts.schedule import Schedule, parse_number

TAG = re.compile(r"<(?:lora|lyco):\s*(?P<drive>[a-z]:(?=[\\/]))?(?P<fields>[^<>]*)>", re.IGNORECASE)
"""`lyco` is an older word for the same. The colon of a Windows path's drive ends no field."""
SIDE_KEYS = ("in", "mid", "out")
KEYS = ("te", "unet", *SIDE_KEYS, "dyn", "module", "lbw")
EXPERT_WORDS = ("high", "low")
SYNTAX = f"after the name, a tag takes a finite number or a schedule, then high, low, {'=, '.join(KEYS)}="


@dataclass(frozen=True)
class Tag:
    """What one tag says. Shells get it from `split_prompt` or `parse_tag`, and pass it to `TagRequest`.

    text: the whole tag, for messages.
    text_encoder: the text encoders' strength.
    sides: the strengths of the denoiser's input, middle and output blocks.
    max_rank, module, block_weights: the values of `dyn=`, `module=` and `lbw=`.
    expert: "high" or "low", if the tag has that word.
    keys: the keys that were given.
    ignored: the words and keys that mean nothing.
    """

    text: str
    name: str
    text_encoder: Schedule
    sides: tuple[Schedule, ...]
    max_rank: int | None
    module: str | None
    block_weights: str | None
    expert: str | None
    keys: frozenset[str]
    ignored: tuple[str, ...]

    @property
    def is_scheduled(self) -> bool:
        return not all(schedule.is_constant for schedule in (self.text_encoder, *self.sides))

    @property
    def expert_in_name(self) -> str | None:
        """The expert that a name such as `dance_low` suggests."""
        name = self.name.lower()
        return next((word for word in EXPERT_WORDS if name == word or f"_{word}" in name or f"{word} " in name), None)


def split_prompt(prompt: str, default_strength: float = 1.0) -> tuple[str, list[Tag]]:
    """The prompt without its tags, and the tags. For a shell whose host doesn't take them out itself.

    Raises AdapterError for a tag that is not closed, has no name or has a value that is no number.
    """
    tags = []
    for match in TAG.finditer(prompt):
        name, *fields = (field.strip() for field in match["fields"].split(":"))
        if not name:
            raise AdapterError(f"{match[0]} names no adapter; write <lora:name> or <lora:name:strength>")
        words, options = _words_and_options(fields)
        tags.append(_tag(match[0], (match["drive"] or "") + name, words, options, default_strength))
    text = " ".join(TAG.sub(" ", prompt).split())
    if opening := re.search("<(lora|lyco):", text, re.IGNORECASE):
        raise AdapterError(f"a {opening[0].lower()} tag is not closed in {text!r}")
    return text, tags


def parse_tag(fields: Sequence[str], default_strength: float = 1.0) -> Tag:
    """From a tag that the host has found and split at its colons. The name is the first field that is no option."""
    text = f"<lora:{':'.join(fields)}>"
    words, options = _words_and_options(fields)
    if not words:
        raise AdapterError(f"{text} cannot be read: it names no adapter")
    return _tag(text, words[0], words[1:], options, default_strength)


def _words_and_options(fields: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """A field with exactly one `=` is an option. If a key is repeated, its last value counts."""
    words, options = [], {}
    for field in fields:
        if field.count("=") == 1:
            key, value = field.split("=")
            options[key] = value
        else:
            words.append(field)
    return words, options


def _tag(text: str, name: str, words: list[str], options: dict[str, str], default_strength: float) -> Tag:
    strength = str(default_strength)
    if words and _is_strength(words[0]):
        strength, *words = words
    # Each strength is the default of the next: the plain one of te=, te= of unet=, and unet= of in=, mid= and out=.
    text_encoder = options.get("te", strength)
    denoiser = options.get("unet", text_encoder)
    experts = [word.lower() for word in words if word.lower() in EXPERT_WORDS]
    ignored = [word for word in words if word and word.lower() not in EXPERT_WORDS]
    ignored += [f"{key}=" for key in options if key not in KEYS]
    return Tag(
        text=text,
        name=name,
        text_encoder=_schedule(text, text_encoder),
        sides=tuple(_schedule(text, options.get(key, denoiser)) for key in SIDE_KEYS),
        max_rank=_rank(text, options["dyn"]) if "dyn" in options else None,
        module=options.get("module", "").lower() or None,
        block_weights=options.get("lbw"),
        expert=experts[0] if experts else None,
        keys=frozenset(options),
        ignored=tuple(ignored),
    )


def _is_strength(word: str) -> bool:
    try:
        parse_number(word)
    except ValueError:
        return "@" in word
    return True


def _schedule(text: str, value: str) -> Schedule:
    try:
        return Schedule.parse(value)
    except ValueError as error:
        if "@" in value:
            raise AdapterError(f"{text} cannot be read: '{value}' is not a schedule such as 1@0,0@1") from error
        raise AdapterError(f"{text}: a strength must be a finite number, not '{value}'") from error


def _rank(text: str, value: str) -> int:
    try:
        return int(value)
    except ValueError as error:
        raise AdapterError(f"{text} cannot be read: dyn= takes a whole number, not '{value}'") from error
