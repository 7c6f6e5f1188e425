"""A file's tensors, sorted into groups and families before any model is asked. Imports no torch."""

import math
import os
import re
from functools import cached_property

from loragraft.adapters import dialects
from loragraft.adapters.architectures import recognise
from loragraft.adapters.architectures.table import Architecture, flatten
from loragraft.adapters.families import REPLACEMENT, Family, Misfit, family_of
from loragraft.adapters.keys import KeyGroup, gather, refused_method
from loragraft.adapters.peft_config import PeftConfigs
from loragraft.files.header import DTYPES, Header, TensorInfo, read_header, refusal

EMBEDDING_PREFIX = "bundle_emb."
EMBEDDING_REASON = "a bundled textual inversion, which is the host's to load"
_NUMBERS = ("alpha", "scalar", "on_input")
_MAY_BE_INTEGERS = (*_NUMBERS, "scale", "scaled_oft", "bias_indices", "bias_size", "reshape_weight")
_NEED_FACTORS = {"alpha", "up_bias"}
_NUNCHAKU = re.compile(r"\.(qkv_proj(_context)?|mlp_(context_)?fc1)\.lora_(down|up)$")


class FileContents:
    """A file's tensors sorted into key groups, each with its family. `describe` and Adapter start from it.

    Raises AdapterError for a file that no model could use.
    """

    def __init__(self, source: str | os.PathLike[str] | Header) -> None:
        self.header = read_header(source)
        self.path = self.header.path
        self.skipped = [(key, "not a tensor") for key in self.header.others]
        self.embeddings = [entry for entry in self.header.entries if entry.key.startswith(EMBEDDING_PREFIX)]
        self.skipped += [(entry.key, EMBEDDING_REASON) for entry in self.embeddings]
        groups, loose = gather([entry for entry in self.header.entries if not entry.key.startswith(EMBEDDING_PREFIX)])
        self.skipped += [(entry.key, _unknown(entry)) for entry in loose]
        self.configs = PeftConfigs(self.header)
        for group in groups:
            if "weight" in group and self.configs.saves_whole(group.module):
                group.roles["set_weight"] = group.roles.pop("weight")
        self._refuse_other_kinds(groups)
        self.groups = [group for group in _rejoined(groups) if self._classify(group)]
        if not self.groups:
            raise refusal(self.path, f"it holds no adapter that can be used{self.example()}")

    @cached_property
    def parsed_names(self) -> dict[KeyGroup, dialects.ParsedName]:
        return {group: dialects.plainest(group.module) for group in self.groups}

    @cached_property
    def recognised(self) -> tuple[Architecture, str] | None:
        """The architecture that the file seems to be for, and that model's name."""
        return recognise(
            (flatten(parsed.path), group.family.size_of(group.roles) if group.family else ())
            for group, parsed in self.parsed_names.items()
            if not dialects.is_text(parsed.component)
        )

    def example(self) -> str:
        """One unused key with its reason, to end a message. A misfit says more than an unknown name."""
        if not self.skipped:
            return ": it has no tensors"
        key, reason = min(self.skipped, key=lambda item: item[1].startswith(("no such", "not a", "a bundled")))
        return f" ({key!r}: {reason})"

    def skip(self, group: KeyGroup, reason: str) -> None:
        self.skipped += [(entry.key, reason) for entry in group.entries]

    def _refuse_other_kinds(self, groups: list[KeyGroup]) -> None:
        weights = sum(
            "weight" in group and len(group.shape("weight")) > 1 and "on_input" not in group for group in groups
        )
        adapters = sum(bool(group.pieces) or family_of(group.roles) not in (None, REPLACEMENT) for group in groups)
        adapters += sum("set_weight" in group for group in groups)
        keys = [entry.key for entry in self.header.entries]
        if (weights > adapters and not any(map(refused_method, keys))) or any(key.endswith(".qweight") for key in keys):
            raise refusal(self.path, "a whole checkpoint, not an adapter; load it as a model")
        if any(map(_NUNCHAKU.search, keys)):
            cause = "converted for Nunchaku, which packs it together with its base model; use the original LoRA"
            raise refusal(self.path, cause)

    def _classify(self, group: KeyGroup) -> bool:
        try:
            if group.strays:
                stray = group.strays[0]
                known = refused_method(stray.key)
                raise Misfit(_unknown(stray) if known else f"its group has a tensor of unknown meaning, {stray.key!r}")
            group.family = _family(group)
            for part in group.parts():
                self._check_roles(part, group.family)
        except Misfit as misfit:
            self.skip(group, str(misfit))
            return False
        return True

    def _check_roles(self, group: KeyGroup, family: Family) -> None:
        for role, entry in group.roles.items():
            if role not in family.roles and role not in family.extras:
                raise Misfit(f"{entry.key!r} does not belong in a {family.name} group")
            is_number = role in _NUMBERS or (role == "scale" and family is not REPLACEMENT)
            if role == "alpha" and math.prod(entry.shape) != 1:
                raise refusal(self.path, f"{entry.key!r} has the shape {list(entry.shape)}; an alpha is one number")
            if is_number and math.prod(entry.shape) != 1:
                raise Misfit(f"{entry.key!r} is not a single number")
            if 0 in entry.shape:
                raise Misfit(f"{entry.key!r} is empty")
            if entry.dtype not in DTYPES or ("float" not in entry.dtype and role not in _MAY_BE_INTEGERS):
                raise Misfit(f"{entry.key!r} is stored as {entry.dtype[:20]}, not as floating point")


def _rejoined(groups: list[KeyGroup]) -> list[KeyGroup]:
    """Some converters respell a module's factors, and leave its alpha or its bias as it was."""
    lone = {_identity(group): group for group in groups if group.roles.keys() <= _NEED_FACTORS and not group.pieces}
    joined = set()
    for group in groups if lone else ():
        rest = lone.get(_identity(group), group)
        if rest not in joined and not group.roles.keys() <= _NEED_FACTORS and group.roles.keys().isdisjoint(rest.roles):
            group.roles |= rest.roles
            group.strays += rest.strays
            joined.add(rest)
    return [group for group in groups if group not in joined]


def _identity(group: KeyGroup) -> tuple[str, str]:
    parsed = dialects.plainest(group.module)
    return parsed.component if dialects.is_text(parsed.component) else "", flatten(parsed.path)


def _family(group: KeyGroup) -> Family:
    family = family_of(next(iter(group.pieces.values()), group.roles))
    if family is None:
        raise Misfit("incomplete: the factors that it belongs to are missing")
    if group.pieces and sorted(group.pieces) != list(range(len(group.pieces))):
        raise Misfit("incomplete: some of its numbered pieces are missing")
    if group.pieces and (extra := set(group.roles) - {"alpha", "scale", "scalar"}):
        raise Misfit(f"it holds numbered pieces and also a {min(extra)} tensor")
    if family is REPLACEMENT and any(len(group.shape(role)) != 1 for role in ("weight", "scale") if role in group):
        raise Misfit("not an adapter's tensor: only a norm's weight is read as a replacement")
    return family


def _unknown(entry: TensorInfo) -> str:
    method = refused_method(entry.key)
    return f"{method} is not supported" if method else "not a key of any known adapter family"
