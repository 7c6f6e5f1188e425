"""Measuring the layers whose inputs no hook can see, from the rows that their `InputReplay` gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from loragraft.calibration.capture import schedule
from loragraft.calibration.capture.inputs import LayerInput
from loragraft.calibration.statistics import layer_key

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer, ReplayedInputs


class ReplayedLayers:
    """The layers of one `InputReplay`, for a capture.

    A replay is slow, so even a manual capture has one only in the forwards that are sampled at the lowest rate.
    """

    def __init__(self, layers: Sequence[Layer], fingerprint: str, resumed: int) -> None:
        self.sources = {layer.name: LayerInput(layer, layer_key(fingerprint, layer.name), None) for layer in layers}
        self._forwards = resumed

    def rows(self, inputs: ReplayedInputs) -> Iterator[tuple[LayerInput, Tensor]]:
        """One forward's rows, each with the layer that is measured for all that read them."""
        self._forwards += 1
        for names, rows in inputs(schedule.threshold(self._forwards) < schedule.MIN_RATE):
            first, *others = (self.sources[name] for name in names)
            for other in others:
                other.shares_with = first
            yield first, first.rows(rows, 1, 0)
