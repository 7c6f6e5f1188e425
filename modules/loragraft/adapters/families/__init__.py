"""The adapter families: how each is recognised. Imports no torch.

Each family's module has `check(group, shape)`, which raises Misfit unless the group's shapes suit
a weight of `shape`, and `build(values)`, which gives the Delta.
"""

import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

from loragraft.files.header import TensorInfo


class Misfit(Exception):
    """Raised by a family or a lookup for a key group that can't be used. The report lists it with this message."""


@dataclass(frozen=True)
class Family:
    """One kind of adapter, as a line of FAMILIES: how to recognise it, and the file of this folder that builds it.

    A role is what a tensor is to its family. In a key it is spelled as itself, unless `keys.py` has other spellings.
    Any of `roles` tells that a key group is of this family, and `extras` may come with them.
    `rank`, `rows` and `cols` are optional, and serve descriptions. The rank is the first dimension of the first role
    in `rank`. The layer's height and width are the products of the first dimensions of `rows` and the second of `cols`.
    """

    name: str
    module: str
    roles: tuple[str, ...]
    extras: tuple[str, ...] = ("alpha",)
    rank: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    cols: tuple[str, ...] = ()
    dimensions: int | None = None
    """For families that share a role: how many dimensions it has in this one."""

    @cached_property
    def code(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module}")

    @property
    def additive(self) -> bool:
        """Whether it is a product of the file's factors, times alpha/r, and so can carry a DoRA."""
        return "dora_scale" in self.extras

    def claims(self, roles: Mapping[str, TensorInfo]) -> bool:
        mine = [roles[role] for role in self.roles if role in roles]
        return bool(mine) and self.dimensions in (None, len(mine[0].shape))

    def rank_of(self, roles: Mapping[str, TensorInfo]) -> int | None:
        return next((roles[r].shape[0] for r in self.rank if r in roles and roles[r].shape), None)

    def size_of(self, roles: Mapping[str, TensorInfo]) -> tuple[int, ...]:
        """(out, in) as far as the file shows them; empty if it does not."""
        rows = [roles[role].shape[:1] for role in self.rows if role in roles]
        cols = [roles[role].shape[1:2] for role in self.cols if role in roles]
        return (math.prod(sum(rows, ())), math.prod(sum(cols, ()))) if rows and cols else ()


MAGNITUDES = ("dora_scale", "magnitude")
REMAINDERS = ("bias", "bias_indices", "bias_values", "bias_size")
DIFFS = ("diff", "diff_b", "set_bias", "reshape_weight")
_ADDITIVE = ("alpha", "scale", "scalar", *MAGNITUDES, *REMAINDERS, *DIFFS)
_HADA = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2")
_LOKR = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")

LORA = Family("LoRA", "lora", ("down", "up", "mid", "up_bias"), _ADDITIVE, ("down",), ("up",), ("down",))
LONE_MAGNITUDE = Family("DoRA", "dora", MAGNITUDES)
REPLACEMENT = Family("replacement", "replacement", ("set_weight", "weight", "scale", "bias"), ("alpha", *DIFFS[1:]))

# The first that claims a group has it.
FAMILIES = (
    LORA,
    Family("LoRA", "embedding", ("embedding_down", "embedding_up"), _ADDITIVE, ("embedding_down",)),
    Family("LoHa", "loha", _HADA, _ADDITIVE, ("hada_w1_b",), ("hada_w1_a",), ("hada_w1_b",)),
    Family(
        "LoKr",
        "lokr",
        _LOKR,
        _ADDITIVE,
        rank=("lokr_w2_b", "lokr_w1_b"),
        rows=("lokr_w1", "lokr_w1_a", "lokr_w2", "lokr_w2_a"),
        cols=("lokr_w1", "lokr_w1_b", "lokr_w2", "lokr_w2_b"),
    ),
    Family("BOFT", "boft", ("oft_blocks",), ("alpha", "rescale", *DIFFS), dimensions=4),
    Family("OFT", "oft", ("oft_blocks", "oft_diag"), ("alpha", "rescale", *DIFFS)),
    Family("OFTv2", "oft2", ("oft_R", "oft_embedding_R"), ("alpha", "scaled_oft", *DIFFS)),
    Family("GLoRA", "glora", ("a1", "a2", "b1", "b2", "bm"), _ADDITIVE, ("b2",), ("b1",), ("b2",)),
    Family("IA3", "ia3", ("on_input", "ia3_l"), ("alpha", "weight", *DIFFS)),
    REPLACEMENT,
    Family("diff", "diff", DIFFS[:3], ("alpha", *DIFFS), rows=("diff",), cols=("diff",)),
    LONE_MAGNITUDE,
)


def family_of(roles: Mapping[str, TensorInfo]) -> Family | None:
    return next((family for family in FAMILIES if family.claims(roles)), None)
