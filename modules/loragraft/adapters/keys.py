"""Splits keys into a module and a role, and gathers each module's tensors into a group."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from loragraft.adapters.families import FAMILIES, Family
from loragraft.files.header import TensorInfo

# Roles that files spell otherwise than the families do.
_SPELLINGS = {
    "lora_down": "down",
    "lora_A": "down",
    "lora_up": "up",
    "lora_B": "up",
    "lora_mid": "mid",
    "lora_embedding_A": "embedding_down",
    "lora_embedding_B": "embedding_up",
    "lora_magnitude_vector": "magnitude",
}
_NUMBERED = ("lora_down", "lora_up", "oft_blocks")

# Words that a model's own paths may contain too, so they give a role only at the very end of a key.
_ENDINGS = {
    "oft_R.scaled_oft": "scaled_oft",
    "base_layer.bias": "set_bias",
    **{f"{name}.weight": name for name in ("a1", "a2", "b1", "b2", "bm")},
    **dict.fromkeys(("w_norm", "w_norm.weight", "diff.weight"), "diff"),
    **dict.fromkeys(("b_norm", "diff_bias", "diff.bias"), "diff_b"),
    "gamma": "weight",
    "beta": "bias",
    **{
        same: same
        for same in (
            *("alpha", "scale", "scalar", "dora_scale", "magnitude", "rescale", "on_input"),
            *("diff", "diff_b", "set_weight", "set_bias", "reshape_weight", "weight"),
            *("bias", "bias_indices", "bias_values", "bias_size"),
        )
    },
}
_SPELLED = {*_SPELLINGS.values(), *_ENDINGS.values(), "up_bias"}
# Words that only an adapter uses, and the role of each. Every other role in FAMILIES is spelled as itself. PEFT's
# adapter name or kohya's piece number may follow, and then `.weight` or `.bias`.
_STEMS = _SPELLINGS | {
    role: role for family in FAMILIES for role in (*family.roles, *family.extras) if role not in _SPELLED
}
# `down` and `up` alone are also the names of ordinary layers.
_OLD_PAIR = re.compile(r"(.+?)(?:\.lora|\.lora_linear_layer|(_lora\d?))\.(down|up)\.weight")
_OLD_ALPHA = re.compile(r"(?:\.lora|\.lora_linear_layer)?(?:\.(?:down|lora_down)\.weight)?\.alpha$")
# PEFT's trained copy of a whole module, such as a norm, with or without the adapter's name.
_TRAINED_COPY = re.compile(r"(.+)\.(?:modules_to_save|ln_tuning_layers)(?:\.[^.]+)?\.(weight|bias)")

_REFUSED = {
    **dict.fromkeys(("q_layer", "p_layer", "lambda_layer"), "T-LoRA, whose start is not saved,"),
    **dict.fromkeys(("boft_R", "boft_s"), "PEFT's BOFT"),
    "lora_E": "AdaLoRA",
    **dict.fromkeys(("vera_lambda_b", "vera_lambda_d", "vera_A", "vera_B"), "VeRA"),
    **dict.fromkeys(("vblora_logits_A", "vblora_logits_B"), "VB-LoRA"),
    "hra_u": "HRA",
    "fourierft_spectrum": "FourierFT",
    "bone_block": "Bone",
    "miss_block": "MiSS",
}


class ParsedKey(NamedTuple):
    """A tensor's key, split by `parse_key`. The role is what the tensor is to its family: `down`, `alpha`..."""

    module: str
    role: str
    adapter_name: str = ""
    piece: int | None = None


@dataclass(eq=False)
class KeyGroup:
    """The header entries that a file holds for one module, by role. A family's `check` takes one."""

    module: str
    roles: dict[str, TensorInfo] = field(default_factory=dict)
    pieces: dict[int, dict[str, TensorInfo]] = field(default_factory=dict)
    """kohya's unmerged parts of a fused layer, by their number."""
    strays: list[TensorInfo] = field(default_factory=list)
    """Tensors of this module that have no role we know."""
    adapter_name: str = ""
    family: Family | None = None

    @property
    def entries(self) -> list[TensorInfo]:
        in_pieces = [entry for piece in self.pieces.values() for entry in piece.values()]
        return [*self.roles.values(), *in_pieces, *self.strays]

    @property
    def ranks(self) -> set[int]:
        ranks = (self.family.rank_of(part.roles) for part in self.parts() if self.family)
        return {rank for rank in ranks if rank is not None}

    def parts(self) -> list["KeyGroup"]:
        """A group for each piece, top to bottom, with the alpha that they share."""
        if not self.pieces:
            return [self]
        shared = {role: e for role, e in self.roles.items() if role in ("alpha", "scale", "scalar")}
        return [
            KeyGroup(self.module, {**shared, **piece}, family=self.family) for _, piece in sorted(self.pieces.items())
        ]

    def shape(self, role: str) -> tuple[int, ...]:
        return self.roles[role].shape

    def __contains__(self, role: str) -> bool:
        return role in self.roles


def parse_key(key: str) -> ParsedKey | None:
    """Suffixes are matched from the right, since a module's path may contain anything."""
    if key.endswith(".alpha") and key.split(".")[-2] not in _STEMS:
        return ParsedKey(_OLD_ALPHA.sub("", key), "alpha")
    if copy := _TRAINED_COPY.fullmatch(key):
        return ParsedKey(copy[1], f"set_{copy[2]}")
    words = key.split(".")
    if (ending := ".".join(words[-2:])) in _ENDINGS and len(words) > 2:
        named_so = words[-3] in _STEMS  # a PEFT adapter called `a1`
        if not named_so:
            return ParsedKey(".".join(words[:-2]), _ENDINGS[ending])
    for place in range(len(words) - 1, max(len(words) - 4, -1), -1):
        if words[place] in _STEMS:
            return _parse_tail(".".join(words[:place]), words[place], words[place + 1 :])
    if match := _OLD_PAIR.fullmatch(key):
        return ParsedKey(match[1] + (match[2] or ""), match[3])
    module = ".".join(words[:-1])
    if words[-1] == "diff_m":
        return ParsedKey(f"{module}.modulation", "diff")
    if words[-1] in _ENDINGS:
        return ParsedKey(module, _ENDINGS[words[-1]])
    return None


def _parse_tail(module: str, stem: str, tail: list[str]) -> ParsedKey | None:
    role = _STEMS[stem]
    if tail and tail[-1] in ("weight", "bias"):
        if tail.pop() == "bias":
            if role != "up":
                return None
            role = "up_bias"
    elif tail and ("scale" in tail[-1] or "weight" in tail[-1]):
        return None  # a quantizer's scale, not an adapter's name
    if len(tail) > 1:
        return None
    name = tail[0] if tail else ""
    if stem in _NUMBERED and name.isdecimal():
        return ParsedKey(module, role, piece=int(name))
    return ParsedKey(module, role, name)


def refused_method(key: str) -> str | None:
    """The name of the method that wrote `key`, if it is one that is not supported."""
    return next((_REFUSED[word] for word in key.split(".")[-3:] if word in _REFUSED), None)


def gather(entries: list[TensorInfo]) -> tuple[list[KeyGroup], list[TensorInfo]]:
    """The groups, and the tensors that belong to none."""
    groups: dict[tuple[str, str], KeyGroup] = {}
    first_names: dict[str, str] = {}
    unknown = []
    parsed = [(entry, parse_key(entry.key)) for entry in entries]
    for _, key in parsed:
        if key and key.adapter_name:
            first_names.setdefault(key.module, key.adapter_name)
    for entry, key in parsed:
        if key is None or refused_method(entry.key):
            unknown.append(entry)
            continue
        name = key.adapter_name or first_names.get(key.module, "")
        group = groups.get((key.module, name))
        if group is None:
            group = groups[key.module, name] = KeyGroup(key.module, adapter_name=name)
        roles = group.roles if key.piece is None else group.pieces.setdefault(key.piece, {})
        if roles.setdefault(key.role, entry) is not entry:
            group.strays.append(entry)
    loose: list[TensorInfo] = []
    for entry in unknown:
        module = _owner(entry.key)
        owner = groups.get((module, first_names.get(module, "")))
        (owner.strays if owner else loose).append(entry)
    return list(groups.values()), loose


def _owner(key: str) -> str:
    words = key.split(".")
    known = (i for i, word in enumerate(words) if word in _STEMS or word in _REFUSED)
    return ".".join(words[: next(known, -1)])
