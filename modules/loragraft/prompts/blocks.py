"""A denoiser's blocks in SD.Next's order, and the weights that `lbw=` gives them.

A vector has one slot per block, after slot 0 (BASE) for the layers outside the blocks.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Presets = Mapping[str, Sequence[float]]

CHAINS = (
    "transformer_blocks",
    "double_blocks",
    "joint_blocks",
    "single_transformer_blocks",
    "single_blocks",
    "layers",
    "blocks",
)
"""The lists of blocks, under diffusers' names and the original ones, in the order in which they run."""
UNET_BLOCK = re.compile(r"(down|up)_blocks\.(\d+)\.(?:(?:resnets|attentions)\.(\d+)|(?:down|up)samplers)")
INPUT, MIDDLE, OUTPUT = range(3)
SEGMENTS = {
    "INALL": {INPUT: (0.0, 1.0)},
    "INS": {INPUT: (0.0, 0.5)},
    "IND": {INPUT: (0.5, 1.0)},
    "MIDD": {INPUT: (0.5, 1.0), MIDDLE: (0.0, 1.0), OUTPUT: (0.0, 0.5)},
    "OUTD": {OUTPUT: (0.0, 0.5)},
    "OUTS": {OUTPUT: (0.5, 1.0)},
    "OUTALL": {OUTPUT: (0.0, 1.0)},
}
"""The stretch of each side that a name keeps."""
ATTENTION_SLOTS = {
    26: (0, 2, 3, 5, 6, 8, 9, 13, *range(17, 26)),
    20: (0, 5, 6, *range(8, 17)),
}
"""The short vectors of other WebUIs (17 numbers for SD 1.5, 12 for SDXL) name these slots only."""


@dataclass(frozen=True)
class Blocks:
    """`slots` maps module paths to slots; `sides` gives each block's side: input, middle or output."""

    slots: Mapping[str, int]
    sides: Sequence[int]
    is_unet: bool

    @classmethod
    def of(cls, names: Iterable[str]) -> Blocks:
        """From the paths of a denoiser's layers."""
        names = list(names)
        if any(name.startswith("input_blocks.") for name in names):
            return _original_unet(names)
        matches = [match for name in names if (match := UNET_BLOCK.match(name))]
        return _unet(matches, {name.split(".")[0] for name in names}) if matches else _transformer(names)

    def strengths(self, by_side: Sequence[float], vector: Sequence[float]) -> dict[str, float]:
        """A strength per module path. As in SD.Next, what lies outside the blocks counts as input."""
        inside = {path: by_side[self.sides[slot - 1]] * vector[slot] for path, slot in self.slots.items()}
        return {"*": by_side[INPUT] * vector[0], **inside}

    def vector(self, text: str, presets: Presets) -> list[float] | None:
        """What `lbw=text` means here, or None if it fits nothing."""
        try:
            numbers = [float(part) for part in text.split(",")]
        except ValueError:
            return self._named(text.strip().upper(), presets)
        return self._listed(numbers) if all(map(math.isfinite, numbers)) else None

    def _listed(self, numbers: list[float]) -> list[float] | None:
        size = 1 + len(self.sides)
        short = ATTENTION_SLOTS.get(size, ()) if self.is_unet else ()
        if len(numbers) == 1:
            return numbers * size
        if len(numbers) in (size, size - 1):
            return [1.0, *numbers][-size:]
        if len(numbers) == len(short):
            return [numbers[short.index(slot)] if slot in short else 1.0 for slot in range(size)]
        return None

    def _named(self, name: str, presets: Presets) -> list[float] | None:
        count = len(self.sides)
        if name in ("ALL", "NONE"):
            return [float(name == "ALL")] * (1 + count)
        if name in SEGMENTS:
            return [1.0, *(float(self._within(block, SEGMENTS[name])) for block in range(count))]
        single = [path.startswith("single_") for path in self.slots]
        if name in ("DOUBLE", "SINGLE") and any(single):
            return [1.0, *(float(is_single == (name == "SINGLE")) for is_single in single)]
        is_sdxl = self.is_unet and count == 19
        curve = presets.get(f"SDXL_{name}" if is_sdxl and f"SDXL_{name}" in presets else name)
        if curve is None or (name.startswith("SDXL_") and not is_sdxl):
            return None
        stretched = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(curve) - 1), curve[1:])
        return [1.0, *stretched.tolist()]  # the presets are made for merging, where their BASE is 0

    def _within(self, block: int, kept: Mapping[int, tuple[float, float]]) -> bool:
        side = self.sides[block]
        start, stop = kept.get(side, (0, 0))
        return start <= (block - self.sides.index(side)) / self.sides.count(side) < stop


def _transformer(names: Sequence[str]) -> Blocks:
    found = {(chain, int(match[1])) for chain in CHAINS for name in names if (match := _index(chain, name))}
    ordered = sorted(found, key=lambda block: (CHAINS.index(block[0]), block[1]))
    slots = {f"{chain}.{index}": slot for slot, (chain, index) in enumerate(ordered, 1)}
    return Blocks(slots, [3 * block // len(slots) for block in range(len(slots))], is_unet=False)


def _index(chain: str, name: str) -> re.Match[str] | None:
    return re.match(rf"{chain}\.(\d+)\.", name)


def _original_unet(names: Sequence[str]) -> Blocks:
    """A UNet under its original names, as ComfyUI has it. Its blocks are the slots."""
    per_side = 1 + max(int(match[1]) for name in names if (match := _index("input_blocks", name)))
    inputs, outputs = ([f"{side}_blocks.{index}" for index in range(per_side)] for side in ("input", "output"))
    slots = {path: slot for slot, path in enumerate([*inputs, "middle_block", *outputs], 1)}
    return Blocks(slots | {"out": len(slots)}, [INPUT] * per_side + [MIDDLE] + [OUTPUT] * per_side, is_unet=True)


def _unet(matches: Sequence[re.Match[str]], top_level: set[str]) -> Blocks:
    """The original UNet's numbering: three slots a level, on either side of the middle block."""
    per_side = 3 * (1 + max(int(match[2]) for match in matches))
    last = 2 * per_side + 1
    ends = {"conv_in": 1, "mid_block": per_side + 1, "conv_norm_out": last, "conv_out": last}
    slots = {path: slot for path, slot in ends.items() if path in top_level}
    for match in matches:
        side, level, position = match.groups("2")  # a level's sampler comes third
        slots[match[0]] = 2 + (per_side if side == "up" else 0) + 3 * int(level) + int(position)
    return Blocks(slots, [INPUT] * per_side + [MIDDLE] + [OUTPUT] * per_side, is_unet=True)
