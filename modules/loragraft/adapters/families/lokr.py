"""LoKr: s · w1 ⊗ w2, where either may be whole or a product of two factors."""

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.keys import Group
from loragraft.adapters.source import Source
from loragraft.deltas import Delta, Kronecker

_W1 = ("lokr_w1_a", "", "lokr_w1_b")
_W2 = ("lokr_w2_a", "lokr_t2", "lokr_w2_b")


def check(group: Group, shape: shapes.Shape) -> None:
    (a, c), (b, d) = _size(group, "lokr_w1", _W1), _size(group, "lokr_w2", _W2)
    shapes.fit((a * b, c * d), shape)


def _size(group: Group, whole: str, factors: tuple[str, str, str]) -> tuple[int, int]:
    if not any(role in group for role in factors):
        return shapes.matrix(group, whole)
    if whole in group:
        raise Misfit(f"it holds {whole} both whole and in factors")
    return shapes.factors(group, *factors)


def build(source: Source) -> Delta:
    w1 = source.matrix("lokr_w1") if "lokr_w1" in source else source.factors(*_W1).dense()
    w2 = source.matrix("lokr_w2") if "lokr_w2" in source else source.factors(*_W2)
    scale = source.scale(_rank(source))
    if source.any_zero("lokr_w1", "lokr_w2", *_W1, *_W2):
        return Delta()
    return Delta((Kronecker(w1, w2, scale=scale),))


def _rank(source: Source) -> float | None:
    """With both factors whole, LyCORIS leaves alpha unread, while PEFT divides it by its own r."""
    for role in ("lokr_w2_b", "lokr_w1_b"):
        if role in source:
            return source.group.shape(role)[0]
    return None if "alpha" in source else source.configured_rank()
