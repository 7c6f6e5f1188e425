"""IA3: a gain on each input channel or on each output row."""

import math

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, Diagonal, Relative


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    role = "ia3_l" if "ia3_l" in group else "weight"
    if role == "ia3_l" and ("weight" in group or "on_input" in group):
        raise Misfit("it holds both PEFT's and LyCORIS' form of IA3")
    if len(shape) < 2 or shapes.length(group, role) not in shape[:2]:
        raise Misfit(f"shape mismatch: its gains suit neither side of the layer's {list(shape)}")


def build(values: GroupValues) -> Delta:
    by_peft = "ia3_l" in values
    offsets = values.vector("ia3_l") - 1 if by_peft else values.vector("weight")
    on_input = _on_input(values, len(offsets))
    if len(offsets) != values.shape[on_input]:
        raise Misfit(f"shape mismatch: {len(offsets)} gains, and the layer is {list(values.shape)}")
    if not offsets.is_meta and not offsets.any():
        return Delta()
    if on_input:
        gains = Diagonal(offsets.repeat_interleave(math.prod(values.shape[2:])))
        return Delta((Relative(values.size, right=gains),))
    bias = values.bias() if by_peft and values.target.site.op != "conv_transpose" else None
    return Delta((Relative(values.size, left=Diagonal(offsets)),), None if bias is None else bias * offsets)


def _on_input(values: GroupValues, count: int) -> bool:
    if "ia3_l" not in values:
        return bool(values.number("on_input", count != values.shape[0]))
    given = values.group.shape("ia3_l")
    if len(given) == 2:
        return given[0] == 1 and count == values.shape[1]
    # PEFT gives a convolution's gains one shape for both sides; only its config can tell them apart.
    if values.shape[0] == values.shape[1] and values.config:
        listed = values.config.fields.get("feedforward_modules")
        return isinstance(listed, list) and values.name.endswith(tuple(map(str, listed)))
    return count != values.shape[0]
