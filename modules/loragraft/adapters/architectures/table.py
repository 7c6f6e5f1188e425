"""The form in which an architecture's names are written down, and how such a table is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property


def flatten(name: str) -> str:
    """The spelling in which names are compared. Underscores are never turned back into dots."""
    return name.removesuffix(".scale").replace(".", "_").lower()


@dataclass(frozen=True)
class Stack:
    """The diffusers layers that one original layer holds, top to bottom."""

    names: tuple[str, ...]
    swapped: bool = False
    """The halves of the output rows change places."""
    only_pairs: bool = False
    """Swapped only where the layer gives just a shift and a scale, so is twice as tall as wide."""
    head_size: int = 0
    """DiffSynth's files take their rows in turn from each layer, this many at a time."""


def swapped(name: str, only_pairs: bool = False) -> Stack:
    return Stack((name,), swapped=True, only_pairs=only_pairs)


def qkv(parent: str) -> tuple[str, str, str]:
    return f"{parent}.to_q", f"{parent}.to_k", f"{parent}.to_v"


Leaves = Mapping[str, str | tuple[str, ...] | Stack]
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

    def translate(self, flat: str) -> Stack | None:
        """The flat diffusers names for a flat original name, or None if there is no other name."""
        for pattern, prefix, leaves in self._rules:
            if match := pattern.fullmatch(flat):
                leaf = match["leaf"] or ""
                stack = leaves.get(leaf) or Stack((leaf,))
                parent = prefix.replace("#", match.groupdict().get("index", ""))
                names = tuple(f"{parent}_{name}".strip("_") for name in stack.names)
                if names == (flat,):
                    return None
                return Stack(names, stack.swapped, stack.only_pairs, stack.head_size)
        return None

    @cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], str, dict[str, Stack]]]:
        rules = []
        for (original, diffusers), leaves in self.scopes.items():
            prefix = re.escape(flatten(original)).replace(r"\#", r"(?P<index>\d+)")
            pattern = f"{prefix}(?:_(?P<leaf>.+))?" if prefix else "(?P<leaf>.+)"
            stacks = {flatten(leaf): _flat_stack(target) for leaf, target in leaves.items()}
            rules.append((re.compile(pattern), flatten(diffusers), stacks))
        return rules


def _flat_stack(target: str | tuple[str, ...] | Stack) -> Stack:
    if not isinstance(target, Stack):
        target = Stack((target,) if isinstance(target, str) else target)
    names = tuple(map(flatten, target.names))
    return Stack(names, target.swapped, target.only_pairs, target.head_size)
