"""The form in which an architecture's names are written down, and how such a table is read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property


def flatten(name: str) -> str:
    """The spelling in which names are compared. Underscores are never turned back into dots.

    Some norms call their weight `scale` or `gamma`, which is dropped as `weight` is.
    """
    return name.removesuffix(".scale").removesuffix(".gamma").replace(".", "_").lower()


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
Scopes = dict[tuple[str, str], Leaves]
TOP = ("", "")
MLP_EMBEDDER: Leaves = {"mlp.0": "linear_1", "mlp.2": "linear_2"}
HEAD_NORMS: Leaves = {"q_norm": "norm_q", "k_norm": "norm_k"}


@dataclass(frozen=True)
class Architecture:
    """One model family: how to recognise a model or a file of it, and its two namings. LayerIndex reads it.

    `classes` is a regular expression for the names of its model classes: diffusers', ComfyUI's and Nunchaku's.

    `signs` and `hints` map a regular expression to a model's name. They are searched in lines of the form
    `flat_module_path OUTxIN`, from a file or from a model whose class leaves a choice. Hints are weaker, and
    count only when no architecture's sign is found.

    `scopes` maps (original prefix, diffusers prefix), with `#` for a block's index, to the leaves that are
    renamed below it. Other leaves keep their names. Each prefix that fits gives a name to try, in order.

    `exchanged` is a pair of leaves that both namings have, each for the other's layer.
    `shallower` lists, by name, related models whose files fit this one: their numbers of joint and of single blocks.
    `growth` is, for each deeper version that was made by inserting blocks, its depth and the new blocks' places.
    `header_alpha` is the entry of a file's header that the model's own loader takes as every layer's alpha.
    """

    name: str
    classes: str
    signs: Mapping[str, str] = field(default_factory=dict)
    hints: Mapping[str, str] = field(default_factory=dict)
    scopes: Mapping[tuple[str, str], Leaves] = field(default_factory=dict)
    exchanged: tuple[str, str] | None = None
    shallower: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    growth: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    header_alpha: str | None = None

    def translations(self, flat: str) -> Iterator[Translation]:
        """The flat diffusers names that a flat original name may have, the likeliest first."""
        for pattern, prefix, leaves in self._rules:
            match = pattern.fullmatch(flat)
            if match is None:
                continue
            *indices, leaf = match.groups("")
            translation = leaves.get(leaf) or Translation((leaf,))
            names = tuple(f"{prefix.format(*indices)}_{name}".strip("_") for name in translation.names)
            if names != (flat,):
                yield replace(translation, names=names)

    @cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], str, dict[str, Translation]]]:
        rules = []
        for (original, diffusers), leaves in self.scopes.items():
            prefix = re.escape(flatten(original)).replace(r"\#", r"(\d+)")
            pattern = f"{prefix}(?:_(.+))?" if prefix else "(.+)"
            translations = {flatten(leaf): _flattened(target) for leaf, target in leaves.items()}
            rules.append((re.compile(pattern), flatten(diffusers).replace("#", "{}"), translations))
        return rules


def _flattened(target: str | tuple[str, ...] | Translation) -> Translation:
    if not isinstance(target, Translation):
        target = Translation((target,) if isinstance(target, str) else target)
    return replace(target, names=tuple(map(flatten, target.names)))
