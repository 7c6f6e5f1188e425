"""LoKr: s · w1 ⊗ w2, where either may be whole or a product of two factors."""

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, Kronecker

_W1 = ("lokr_w1_a", "", "lokr_w1_b")
_W2 = ("lokr_w2_a", "lokr_t2", "lokr_w2_b")


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    (a, c), (b, d) = _size(group, "lokr_w1", _W1), _size(group, "lokr_w2", _W2)
    shapes.fit((a * b, c * d), shape)


def _size(group: KeyGroup, whole: str, factors: tuple[str, str, str]) -> tuple[int, int]:
    if not any(role in group for role in factors):
        return shapes.matrix(group, whole)
    if whole in group:
        raise Misfit(f"it holds {whole} both whole and in factors")
    return shapes.factors(group, *factors)


def build(values: GroupValues) -> Delta:
    w1 = values.matrix("lokr_w1") if "lokr_w1" in values else values.factors(*_W1).dense()
    w2 = values.matrix("lokr_w2") if "lokr_w2" in values else values.factors(*_W2)
    scale = values.scale(_rank(values))
    if values.any_zero("lokr_w1", "lokr_w2", *_W1, *_W2):
        return Delta()
    return Delta((Kronecker(w1, w2, scale=scale),))


def _rank(values: GroupValues) -> float | None:
    """With both factors whole, LyCORIS leaves alpha unread, while PEFT divides it by its own r."""
    for role in ("lokr_w2_b", "lokr_w1_b"):
        if role in values:
            return values.group.shape(role)[0]
    return None if "alpha" in values else values.configured_rank()
