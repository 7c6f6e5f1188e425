"""A strength that may change from one sampling step to the next, such as `1@0,0@1`."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")


def parse_number(text: str) -> float:
    """`0,8` is 0.8, as much of the world writes it. Raises ValueError."""
    return float(text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text)


@dataclass(frozen=True)
class Schedule:
    """One strength of a tag: values at positions, interpolated in between. A plain number has one position.

    If no position is above 1, they are fractions of the pass. Otherwise they are step numbers.
    """

    values: tuple[float, ...]
    positions: tuple[float, ...] = (0.0,)

    @classmethod
    def parse(cls, text: str) -> Schedule:
        """From a number, or from `value@position` points between commas or semicolons. Raises ValueError."""
        if "@" not in text:
            return cls((parse_number(text),))
        points = [[float(number) for number in re.split("[@~]", point)] for point in re.split("[,;]", text)]
        # SD.Next's rules for a point without a position: the first holds throughout, a later one is at position 1.
        if len(points[0]) == 1:
            return cls((points[0][0],))
        positions = [point[1] if len(point) == 2 else 1.0 for point in points]
        order = sorted(range(len(points)), key=positions.__getitem__)
        return cls(tuple(points[index][0] for index in order), tuple(positions[index] for index in order))

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1

    def at(self, step: int, steps: int) -> float:
        """The strength at `step`, counted from 0, in a pass of `steps`."""
        if self.is_constant:
            return self.values[0]
        position = float(step)
        if self.positions[-1] <= 1:
            position /= max(steps - 2, 1)  # as in SD.Next, fraction 1 is the last step but one
        return float(np.interp(position, self.positions, self.values))
