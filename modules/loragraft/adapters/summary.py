"""What a file is, told from its header and without a model. Imports no torch."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from loragraft.adapters.families import LONE_MAGNITUDE, MAGNITUDES
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.keys import KeyGroup
from loragraft.adapters.scales import Scales
from loragraft.adapters.trigger_words import trigger_words

_DECLARED_MODELS = ("modelspec.architecture", "ss_base_model_version")


@dataclass(frozen=True)
class Summary:
    """`families`, `ranks` and `components` count modules. `base_model` is a guess from names and widths."""

    path: str
    bytes: int
    tensors: int
    families: dict[str, int]
    ranks: dict[int, int]
    components: dict[str, int]
    dtypes: list[str]
    dialects: list[str]
    base_model: str | None
    declared_model: str | None
    embeddings: list[str]
    warnings: list[str]
    skipped: list[tuple[str, str]]
    trigger_words: list[str]


def describe(path: str | os.PathLike[str]) -> Summary:
    """Raises AdapterError for a file that no model could use."""
    contents = FileContents(path)
    header, parsed_names = contents.header, contents.parsed_names.values()
    ranks = Counter(rank for group in contents.groups for rank in group.ranks)
    warnings = notes(contents)
    warnings += Scales(contents, contents.recognised[0] if contents.recognised else None).not_applied()
    return Summary(
        path=str(contents.path),
        bytes=header.stamp.size,
        tensors=len(header.entries),
        families=family_names(contents.groups),
        ranks=dict(sorted(ranks.items())),
        components=dict(Counter(parsed.component.strip("<>") or "denoiser" for parsed in parsed_names)),
        dtypes=sorted({entry.dtype for entry in header.entries if len(entry.shape) > 0}),
        dialects=sorted({parsed.writer or "bare" for parsed in parsed_names}),
        base_model=contents.recognised[1] if contents.recognised else None,
        declared_model=next(
            (header.metadata[name][:100] for name in _DECLARED_MODELS if name in header.metadata), None
        ),
        embeddings=sorted({entry.key.split(".")[1] for entry in contents.embeddings}),
        warnings=warnings,
        skipped=contents.skipped,
        trigger_words=trigger_words(header.metadata),
    )


def family_names(groups: Iterable[KeyGroup]) -> dict[str, int]:
    """Each family's name and its number of modules, the commonest first."""
    return dict(Counter(map(_family_name, groups)).most_common())


def notes(contents: FileContents) -> list[str]:
    """What the user should know about a file, whatever the model."""
    configs = contents.configs.all()
    return [
        f"it was trained from {start!r}, which alters the base weights; convert it to a plain LoRA with PEFT"
        for start in sorted({config.changed_base for config in configs if config.changed_base})
    ]


def _family_name(group: KeyGroup) -> str:
    name = group.family.name if group.family else ""
    if group.family is LONE_MAGNITUDE or not any(role in group for role in MAGNITUDES):
        return name
    return "DoRA" if name == "LoRA" else f"DoRA over {name}"
