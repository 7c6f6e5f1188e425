"""Where calibration can see a layer's input, when the layer's own forward is never given it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


@dataclass(frozen=True, eq=False)
class InputView:
    """What a layer's optional `input_view()` returns, or None if there is nothing to see.

    module: whose forward is watched. Calibration keeps only the two functions, so they must hold it weakly.
    pick: takes that forward's (args, kwargs) to a (..., channels) tensor; anything else is passed over.
    derive: takes some rows of it, (n, channels), to the layer's input for those rows.

    A layer may also have `weighted_by`, words for the report on how near that is to its real input, and `stand_in()`,
    an (in,) RMS vector or None, for use without calibration.
    """

    module: nn.Module
    pick: Callable[[tuple[Any, ...], dict[str, Any]], Any] = first_argument
    derive: Callable[[Tensor], Tensor] | None = None
