"""IA3: a gain on each input channel or on each output row."""

import math

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.keys import Group
from loragraft.adapters.source import Source
from loragraft.deltas import Delta, Diagonal, Relative


def check(group: Group, shape: shapes.Shape) -> None:
    role = "ia3_l" if "ia3_l" in group else "weight"
    if role == "ia3_l" and ("weight" in group or "on_input" in group):
        raise Misfit("it holds both PEFT's and LyCORIS' form of IA3")
    if len(shape) < 2 or shapes.length(group, role) not in shape[:2]:
        raise Misfit(f"shape mismatch: its gains suit neither side of the layer's {list(shape)}")


def build(source: Source) -> Delta:
    by_peft = "ia3_l" in source
    offsets = source.vector("ia3_l") - 1 if by_peft else source.vector("weight")
    on_input = _on_input(source, len(offsets))
    if len(offsets) != source.shape[on_input]:
        raise Misfit(f"shape mismatch: {len(offsets)} gains, and the layer is {list(source.shape)}")
    if not offsets.is_meta and not offsets.any():
        return Delta()
    if on_input:
        gains = Diagonal(offsets.repeat_interleave(math.prod(source.shape[2:])))
        return Delta((Relative(source.size, right=gains),))
    bias = source.bias() if by_peft and source.target.site.op != "conv_transpose" else None
    return Delta((Relative(source.size, left=Diagonal(offsets)),), None if bias is None else bias * offsets)


def _on_input(source: Source, count: int) -> bool:
    if "ia3_l" not in source:
        return bool(source.number("on_input", count != source.shape[0]))
    given = source.group.shape("ia3_l")
    if len(given) == 2:
        return given[0] == 1 and count == source.shape[1]
    # PEFT gives a convolution's gains one shape for both sides; only its config can tell them apart.
    if source.shape[0] == source.shape[1] and source.config:
        listed = source.config.fields.get("feedforward_modules")
        return isinstance(listed, list) and source.name.endswith(tuple(map(str, listed)))
    return count != source.shape[0]
