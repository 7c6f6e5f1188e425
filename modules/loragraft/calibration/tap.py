"""One watched layer: which rows of its input are summed, and which other layer reads the same tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from loragraft.calibration.rows import Patches, Tokens
from loragraft.layers.view import InputView

if TYPE_CHECKING:
    from loragraft.layers.base import Layer

SAMPLE_TOKENS = 128
"""A large picture counts as one sample for so many of its tokens."""


def view_of(layer: Layer) -> InputView | None:
    """An embedding and a transposed convolution have their inputs on the rows of their terms: nothing to weight."""
    if layer.op not in ("linear", "conv"):
        return None
    if hasattr(layer, "input_view"):
        return layer.input_view()
    return None if layer.tap is None else InputView(layer.tap)


class Tap:
    """It holds no module. `leader` is the tap whose statistic it shares, if there is one."""

    def __init__(self, layer: Layer, key: str, derive: Callable[[Tensor], Tensor] | None) -> None:
        self.key, self.component, self.width = key, layer.component, layer.size[1]
        self.reader = Patches(layer.module) if layer.op == "conv" else Tokens()
        self.derive = derive
        self.shareable = layer.op == "linear" and derive is None
        self.calls = self.samples = 0
        self.missed = 0  # forwards that went by without a call being seen
        self.share = 1.0  # of its calls that are looked at
        self.leader: Tap | None = None
        self.counted = True  # whether its calls move its component's clock
        self.compiled = False  # whether its latest call came from a compiled graph
        self.overwritten = False  # whether its input has been changed in place after its call
        self._last: tuple[weakref.ref[Tensor], int] | None = None

    def rows(self, x: Tensor, stride: int, phase: int) -> Tensor:
        rows = self.reader.take(x, stride, phase)
        self.samples += samples_in(rows.shape[0], self.reader.items(x))
        if self.derive is not None:
            rows = self.derive(rows)
        return rows if rows.shape[1] == self.width else rows[:, : self.width]  # a control LoRA widens the input

    def remember(self, x: Tensor) -> None:
        self._last = weakref.ref(x), version_of(x)

    def follows(self, other: Tap, x: Tensor) -> bool:
        """Whether `other` has just been given this very tensor, and as often as this tap."""
        if other._last is None or other._last[0]() is not x or other._last[1] != version_of(x):
            return False
        return other is not self and other.calls == self.calls and other.width == self.width


def samples_in(rows: int, items: int) -> int:
    items = min(items, rows)
    return items * max(1, rows // (items * SAMPLE_TOKENS))


def version_of(x: Tensor) -> int:
    """It shows a change in place. Inference tensors don't count theirs, and are taken at face value."""
    return 0 if x.is_inference() else x._version
