"""The extension's settings. The WebUI stores whatever it is sent, so each is validated where it is read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loragraft.settings import CALIBRATIONS, MODES, ROUTES, Settings

MAX_RANK = 2048
SWITCH = ("True", "False")
TEXT_ENCODERS_FIELD = "loragraft text encoder"
"""The name, in an image's parameters, of the WebUI's own `lora_apply_te`, which the WebUI doesn't record."""


@dataclass(frozen=True)
class Option:
    """One setting. Those that shape the image are `recorded` in its parameters.

    It is one of `choices`, or else a number within `limits`: the least, the greatest and its slider's step.
    """

    name: str
    default: bool | int | float | str
    label: str
    explanation: str
    choices: tuple[str, ...] | None = None
    recorded: bool = True
    limits: tuple[float, float, float] = (1, MAX_RANK, 1)

    @property
    def key(self) -> str:
        return f"loragraft_{self.name}"

    @property
    def field(self) -> str:
        """Its name in an image's parameters."""
        return f"loragraft {self.name}"

    def nearest(self, value: object) -> Any:
        """The valid value closest to what was given; pasted parameters and grid axes give text."""
        if self.choices is None:
            return self._nearest_number(value)
        choice = next((choice for choice in self.choices if _same(choice, value)), str(self.default))
        return choice == "True" if self.choices is SWITCH else choice

    def _nearest_number(self, value: object) -> Any:
        try:
            number = float(str(value))
        except ValueError:
            return self.default
        if math.isnan(number):
            return self.default
        least, greatest, _ = self.limits
        number = min(max(number, least), greatest)
        return round(number) if isinstance(self.default, int) else float(number)


ENABLED = Option(
    "enabled",
    True,
    "Host adapters on quantized models",
    "When off, every request goes to the WebUI's own LoRA support.",
    SWITCH,
    recorded=False,
)
KEEP = Option(
    "keep",
    Settings.keep,
    "Least share to keep",
    "auto compresses a layer only if that keeps this share of its change, or if nothing can carry it exactly.",
    limits=(0, 1, 0.01),
)
ACCELERATE = Option(
    "accelerate",
    Settings.accelerate,
    "Accelerate without adapters",
    "Keep loragraft's GPU kernels on every quantized layer that they speed up, with or without an adapter.",
    SWITCH,
)
OPTIONS = (
    ENABLED,
    Option(
        "mode",
        Settings.mode,
        "Hosting mode",
        "auto: exact wherever a layer can carry that; exact: never compress; svd: compress all above the rank.",
        MODES,
    ),
    Option(
        "route",
        Settings.route,
        "Hosting route",
        "fold: into the layer's own low-rank channel; branch: beside the layer; auto: the faster.",
        ROUTES,
    ),
    Option("rank", Settings.rank, "Compression rank", "Per adapter and layer: higher keeps more, in more memory."),
    KEEP,
    Option(
        "calibration",
        Settings.calibration,
        "Calibration statistics",
        "What a compression knows of the model's activations: covariance keeps most, off is plain SVD.",
        CALIBRATIONS,
    ),
    Option(
        "capture",
        Settings.capture,
        "Calibrate automatically",
        "Gather the statistics during a checkpoint's first generations. The images don't change.",
        SWITCH,
        recorded=False,
    ),
    ACCELERATE,
)


@dataclass(frozen=True)
class ValidatedOptions:
    """The settings as one request finds them, and a line for each value that had to be replaced."""

    enabled: bool
    settings: Settings
    warnings: list[str]


def validate(stored: Mapping[str, object], data_dir: Path) -> ValidatedOptions:
    values, warnings = {}, []
    for option in OPTIONS:
        given = stored.get(option.key, option.default)
        values[option.name] = value = option.nearest(given)
        if not _same(value, given):
            warnings.append(f"{option.key} cannot be {given!r}; using {value}")
    return ValidatedOptions(values.pop(ENABLED.name), Settings(**values, data_dir=data_dir), warnings)


def _same(valid: object, given: object) -> bool:
    spelling = {"1": "true", "0": "false"} if str(valid) in SWITCH else {}
    text = str(given).strip().lower()
    if isinstance(valid, float):
        with suppress(ValueError):
            return valid == float(text)
    return valid == given or str(valid).lower() == spelling.get(text, text)
