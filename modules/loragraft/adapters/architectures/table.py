"""The form in which an architecture's names are written down, and how such a table is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property


def flatten(name: str) -> str:
    """The spelling in which names are compared. Underscores are never turned back into dots."""
    return name.removesuffix(".scale").replace(".", "_").lower()


@dataclass(frozen=True)
class Translation:
    """The diffusers layers that one original layer holds, top to bottom: an entry of an Architecture's table."""

    names: tuple[str, ...]
    swapped: bool = False
    """The halves of the output rows change places."""
    only_pairs: bool = False
    """Swapped only where the layer gives just a shift and a scale, so is twice as tall as wide."""
    head_size: int = 0
    """DiffSynth's files take their rows in turn from each layer, this many at a time."""


def swapped(name: str, only_pairs: bool = False) -> Translation:
    return Translation((name,), swapped=True, only_pairs=only_pairs)


def qkv(parent: str) -> tuple[str, str, str]:
    return f"{parent}.to_q", f"{parent}.to_k", f"{parent}.to_v"


Leaves = Mapping[str, str | tuple[str, ...] | Translation]
TOP = ("", "")


@dataclass(frozen=True)
class Architecture:
    """One model family.

    `signs` and `hints` map a regular expression to a model's name. They are searched in lines of
    the form `flat_module_path OUTxIN`, from a file or from a live model. Hints are weaker, and
    count only when no architecture's sign is found.

    `scopes` maps (original prefix, diffusers prefix), with `#` for a block's index, to the leaves
    that are renamed below it. Other leaves keep their names. The first prefix that fits decides.
    """

    name: str
    signs: Mapping[str, str]
    hints: Mapping[str, str] = field(default_factory=dict)
    scopes: Mapping[tuple[str, str], Leaves] = field(default_factory=dict)

    def translate(self, flat: str) -> Translation | None:
        """The flat diffusers names for a flat original name, or None if there is no other name."""
        for pattern, prefix, leaves in self._rules:
            if match := pattern.fullmatch(flat):
                leaf = match["leaf"] or ""
                translation = leaves.get(leaf) or Translation((leaf,))
                parent = prefix.replace("#", match.groupdict().get("index", ""))
                names = tuple(f"{parent}_{name}".strip("_") for name in translation.names)
                if names == (flat,):
                    return None
                return Translation(names, translation.swapped, translation.only_pairs, translation.head_size)
        return None

    @cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], str, dict[str, Translation]]]:
        rules = []
        for (original, diffusers), leaves in self.scopes.items():
            prefix = re.escape(flatten(original)).replace(r"\#", r"(?P<index>\d+)")
            pattern = f"{prefix}(?:_(?P<leaf>.+))?" if prefix else "(?P<leaf>.+)"
            translations = {flatten(leaf): _flattened(target) for leaf, target in leaves.items()}
            rules.append((re.compile(pattern), flatten(diffusers), translations))
        return rules


def _flattened(target: str | tuple[str, ...] | Translation) -> Translation:
    if not isinstance(target, Translation):
        target = Translation((target,) if isinstance(target, str) else target)
    names = tuple(map(flatten, target.names))
    return Translation(names, target.swapped, target.only_pairs, target.head_size)
