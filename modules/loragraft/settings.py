"""What a caller can choose: settings for a model, and how to use one adapter."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

MODES = ("auto", "exact", "svd")
ROUTES = ("auto", "fold", "branch")
CALIBRATIONS = ("covariance", "rms", "off")
READERS = ("diffusers", "comfyui", "sdnext", "kohya")
"""The programs that a LoRA can be written for."""


@dataclass(frozen=True)
class Settings:
    """How adapters are hosted on one model.

    mode: "auto" is exact wherever a layer's usual route can be, "exact" raises rather than compress, and "svd"
        compresses all above `rank`.
    route: "auto", or "fold" or "branch" wherever that route can work.
    rank: one compressed adapter on one layer gets this rank, or more in the memory of its 16-bit factors.
    calibration: the statistics that weight a compression: "covariance", "rms" or "off".
    capture: calibrate during ordinary forwards, until the checkpoint has a stored calibration.
    data_dir: where calibration is stored; the user's data folder by default.
    keep: the share of a layer's change that a compression under "auto" must keep. One that keeps less gives way to
        the exact adapter, or gets a higher rank where that can't be held.
    accelerate: keep our decoding kernels on every layer that they speed up, with or without an adapter.
    """

    mode: str = "auto"
    route: str = "auto"
    rank: int = 256
    calibration: str = "covariance"
    capture: bool = True
    data_dir: str | os.PathLike[str] | None = None
    keep: float = 0.95
    accelerate: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("mode", MODES), ("route", ROUTES), ("calibration", CALIBRATIONS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if not is_rank(self.rank):
            raise ValueError(f"rank must be a whole number from 1 up, not {self.rank!r}")
        if isinstance(self.keep, bool) or not isinstance(self.keep, Real) or not 0 <= self.keep <= 1:
            raise ValueError(f"keep must be a share from 0 to 1, such as 0.95, not {self.keep!r}")
        if not isinstance(self.accelerate, bool):
            raise ValueError(f"accelerate must be True or False, not {self.accelerate!r}")


@dataclass(frozen=True)
class Use:
    """The long form of an adapter's strength.

    strength: for everything but the text encoders.
    text_encoder: for the text encoders; `strength` by default.
    blocks: multipliers of `strength`, by module path ("down_blocks.1") or glob ("*.attn.*"). The last match wins.
    component: the component that takes the file's denoiser keys, such as "transformer_2".
    max_rank: keep a LoRA's first ranks only, as DyLoRA intends, and compress to no more than this.
    """

    strength: float = 1.0
    text_encoder: float | None = None
    blocks: Mapping[str, float] | None = None
    component: str | None = None
    max_rank: int | None = None


def is_rank(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1
