"""Finds each group's place in a model, from names and shapes alone."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from loragraft.adapters import dialects
from loragraft.adapters.components import Components
from loragraft.adapters.families import (
    LONE_MAGNITUDE,
    REPLACEMENT,
    Family,
    Misfit,
    diff,
    dora,
    family_of,
    remainder,
    shapes,
)
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.keys import KeyGroup
from loragraft.adapters.renaming import Renaming
from loragraft.adapters.target_rows import RowSpan, TargetRows

MAX_WIDENING = 16
MAX_EXCESS = 64
_ALWAYS_SMALL = 1 << 24
_INPUT_EMBEDDERS = ("x_embedder", "img_in", "conv_in", "patch_embedding", "pos_embed.proj")
_BIASES = ("diff_b", "set_bias", "up_bias")
_BIAS_NAME = re.compile(r"(.+)[._](?:bias|beta)")
_BIAS_ROLES = {"diff": "diff_b", "set_weight": "set_bias"}
_NO_LAYER = "no such layer in the model"


@dataclass(eq=False)
class BoundPiece:
    """A part of a Binding: its key group, or one of kohya's numbered pieces of it, with the rows that it changes.

    `shape` is that of the weight that it was trained on: the target's, unless an input embedder has another width.
    """

    group: KeyGroup
    target: TargetRows
    shape: tuple[int, ...]


@dataclass(eq=False)
class Binding:
    """A key group and the model's rows that it changes. `bind` finds it, and DeltaBuilder turns it into terms.

    `name` is the module's dotted path, which a PEFT config's patterns are matched against.
    """

    group: KeyGroup
    name: str
    target: TargetRows
    pieces: list[BoundPiece]
    members: list["Binding"] = field(default_factory=list)
    """For a fused DoRA magnitude that stands alone: the split groups under it."""


def bind(contents: FileContents, components: Components, renaming: Renaming) -> list[Binding]:
    """The groups that fit, one to a target. The others are added to `contents.skipped`."""
    found = []
    for group in contents.groups:
        try:
            found.append(_place_weight_or_bias(group, components, renaming))
        except Misfit as misfit:
            contents.skip(group, str(misfit))
    magnitudes = [binding for binding in found if binding.group.family is LONE_MAGNITUDE]
    bindings = _without_doubles(contents, [binding for binding in found if binding.group.family is not LONE_MAGNITUDE])
    return _under_magnitudes(contents, magnitudes, bindings) if magnitudes else bindings


def _place_weight_or_bias(group: KeyGroup, components: Components, renaming: Renaming) -> Binding:
    """ComfyUI lets a key name a bias as if it were a layer: `norm.bias.diff`. But a layer may be called `bias` too."""
    try:
        return _place(group, components, renaming)
    except Misfit as misfit:
        owner = _BIAS_NAME.fullmatch(group.module)
        if str(misfit) != _NO_LAYER or owner is None or group.pieces or not group.roles.keys() <= _BIAS_ROLES.keys():
            raise
    roles = {_BIAS_ROLES[role]: entry for role, entry in group.roles.items()}
    return _place(KeyGroup(owner[1], roles, family=family_of(roles)), components, renaming)


def _place(group: KeyGroup, components: Components, renaming: Renaming) -> Binding:
    first_misfit, component = None, ""
    for parsed in dialects.parsed_names(group.module, components.prefixes):
        component = parsed.component
        for names in components.candidates(component):
            try:
                target = names.find(renaming.path_in(names, parsed), interleaved=group.adapter_name == "default")
                if target is None:
                    continue
                pieces = list(_bound_pieces(group, target))
            except Misfit as misfit:
                first_misfit = first_misfit or str(misfit)
                continue
            components.require_choice(component, names)
            return Binding(group, parsed.path if "." in parsed.path else target.site.name, target, pieces)
    if first_misfit or components.candidates(component):
        raise Misfit(first_misfit or _NO_LAYER)
    raise Misfit(f"no such component in this request's model: {component.strip('<>')}")


def _bound_pieces(group: KeyGroup, target: TargetRows) -> Iterator[BoundPiece]:
    if not group.pieces:
        yield _bound_piece(group, target)
        return
    parts = group.parts()
    heights = [_height(part) for part in parts]
    if sum(heights) != target.shape[0]:
        raise Misfit(f"shape mismatch: its pieces have {sum(heights)} rows, and the layer has {target.shape[0]}")
    top = 0
    for part, height in zip(parts, heights, strict=True):
        yield _bound_piece(part, target.rows(top, top + height))
        top += height


def _height(piece: KeyGroup) -> int:
    if "oft_blocks" in piece:
        return math.prod(piece.shape("oft_blocks")[-3:-1])
    return shapes.matrix(piece, "up")[0]


def _bound_piece(group: KeyGroup, target: TargetRows) -> BoundPiece:
    family = group.family
    assert family is not None
    shape = target.shape
    try:
        _check(group, family, shape)
    except Misfit:
        shape = _other_width(group, family, target)
        _check(group, family, shape)
    _check_biases(group, target)
    largest = max(group.roles.values(), key=lambda entry: entry.size)
    if math.prod(largest.shape) > max(MAX_EXCESS * math.prod(shape), _ALWAYS_SMALL):
        raise Misfit(f"{largest.key!r} is over {MAX_EXCESS} times as large as the layer")
    return BoundPiece(group, target, shape)


def _check_biases(group: KeyGroup, target: TargetRows) -> None:
    roles = [role for role in _BIASES if role in group] + ["bias"] * (group.family is REPLACEMENT and "bias" in group)
    if roles and not all(span.site.takes_bias for span in target.spans):
        raise Misfit("it changes a bias, and the layer has none")
    for role in roles:
        shapes.fit_vector(group, role, sum(span.bias_size for span in target.spans))


def _check(group: KeyGroup, family: Family, shape: tuple[int, ...]) -> None:
    family.code.check(group, shape)
    diff.check(group, shape)
    if family.additive:
        remainder.check(group, shape)
        dora.check(group, shape)


def _other_width(group: KeyGroup, family: Family, target: TargetRows) -> tuple[int, ...]:
    """A control adapter reads more input channels than the model has; a control model has more than others read."""
    shape, size = target.shape, family.size_of(group.roles)
    needs_weight = dora.role_in(group) or "a1" in group
    if target.site.name not in _INPUT_EMBEDDERS or needs_weight or len(shape) < 2 or not size:
        return shape
    return (shape[0], size[1], *shape[2:]) if size[1] <= MAX_WIDENING * shape[1] else shape


def _without_doubles(contents: FileContents, bindings: list[Binding]) -> list[Binding]:
    """Of two groups for the same rows, the split one is kept before the fused, then the one with an alpha."""
    taken: dict[object, list[tuple[RowSpan, Binding]]] = {}
    kept = set()
    for binding in sorted(bindings, key=lambda each: (each.target.shape[0], "alpha" not in each.group)):
        # A bias alone may stand beside a weight's change under another spelling.
        bias_only = set(binding.group.roles) <= {*_BIASES} and not binding.group.pieces
        claims = [(taken.setdefault((span.site, bias_only), []), span) for span in binding.target.spans]
        rival = next((owner for others, span in claims for other, owner in others if span.overlaps(other)), None)
        if rival is None:
            kept.add(binding)
            for others, span in claims:
                others.append((span, binding))
        else:
            kind = "a fused copy of" if rival.target.shape[0] < binding.target.shape[0] else "a second group beside"
            contents.skip(binding.group, f"{kind} {rival.group.module!r}, which is used instead")
    return [binding for binding in bindings if binding in kept]


def _under_magnitudes(contents: FileContents, magnitudes: list[Binding], bindings: list[Binding]) -> list[Binding]:
    """Gives each fused `dora_scale` the split groups whose rows it covers."""
    free = {
        binding.target.spans[0]: binding
        for binding in bindings
        if len(binding.pieces) == len(binding.target.spans) == 1
        and binding.target.order is None
        and binding.pieces[0].shape == binding.target.shape
        and binding.group.family
        and binding.group.family.additive
        and not dora.role_in(binding.group)
    }
    by_site: dict[object, list[RowSpan]] = {}
    for span in free:
        by_site.setdefault(span.site, []).append(span)
    for magnitude in magnitudes:
        covered = [
            other
            for span in (magnitude.target.spans if magnitude.target.order is None else ())
            for other in sorted(by_site.get(span.site, ()), key=lambda each: each.start)
            if span.start <= other.start and other.stop <= span.stop and other in free
        ]
        magnitude.members = [free.pop(span) for span in covered]
        if not magnitude.members:
            contents.skip(magnitude.group, "incomplete: a DoRA magnitude without the factors that it belongs to")
    members = {member for magnitude in magnitudes for member in magnitude.members}
    return [each for each in bindings if each not in members] + [each for each in magnitudes if each.members]
