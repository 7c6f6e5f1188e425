"""Making ComfyUI call the layers whose weights it would otherwise pass straight to a kernel.

`linear_input_act` does that for the last linear of an int8 MLP, as in Wan and LTX, and an adapter there would never
run. Later releases call the layer if it has the flag below. In those without it, we wrap the function to do the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import comfy.ops
from torch import Tensor, nn

from loragraft.layers.comfy import is_comfy_op

FLAG = "comfy_force_forward"


def force_forward(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Flag those that aren't flagged yet, and return them for `allow_direct_reads`."""
    flagged = [module for module in modules if is_comfy_op(module) and FLAG not in vars(module)]
    for module in flagged:
        vars(module)[FLAG] = True
    return flagged


def allow_direct_reads(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module).pop(FLAG, None)


def support_flag() -> None:
    """Called once, at the start. A layer without the flag goes its usual way."""
    if hasattr(comfy.ops, "linear_input_act") and not hasattr(comfy.ops.CastWeightBiasOp, FLAG):
        comfy.ops.linear_input_act = _heeding_flag(comfy.ops.linear_input_act)


def _heeding_flag(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def linear_input_act(linear: Any, *args: Any, **kwargs: Any) -> Tensor:
        return original(_Opaque(linear) if getattr(linear, FLAG, False) else linear, *args, **kwargs)

    return linear_input_act


class _Opaque:
    """A linear as `linear_input_act` is given it: with no int8 weight to read, the function calls it."""

    weight = None

    def __init__(self, linear: nn.Module) -> None:
        self.linear = linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x)
