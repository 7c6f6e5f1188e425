"""Where the WebUI keeps and shows the options: the Settings panel, XYZ grid's axes and pasted parameters."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradio as gr

from loragraft.hosts.sdnext.options import (
    ENABLED,
    OPTIONS,
    SWITCH,
    TEXT_ENCODERS_FIELD,
    Option,
    ValidatedOptions,
    validate,
)
from modules import infotext, paths, shared

if TYPE_CHECKING:
    from loragraft.calibration.store import StoredCalibration

GRID_CELL = "loragraft_grid_cell"
"""The attribute of a request that holds its axes' values. XYZ grid never restores the options that a cell sets."""


def read(p: Any = None) -> ValidatedOptions:
    """The settings in force now, overrides included."""
    return validate({**shared.opts.data, **getattr(p, GRID_CELL, {})}, data_folder())


def data_folder() -> Path:
    return Path(paths.models_path, "loragraft")


def stored_calibrations() -> list[StoredCalibration]:
    from loragraft.calibration.store import list_stored

    return list_stored(data_folder())


def add_to_panel() -> None:
    for option in OPTIONS:
        component, arguments = _control(option)
        arguments["info"] = option.explanation
        info = shared.OptionInfo(option.default, option.label, component, arguments, section=("loragraft", "loragraft"))
        shared.opts.add_option(option.key, info)


def add_to_pasting() -> None:
    infotext.mapping.extend((option.field, option.key) for option in OPTIONS if option.recorded or option is ENABLED)
    infotext.mapping.append((TEXT_ENCODERS_FIELD, "lora_apply_te"))


def add_grid_axes() -> None:
    grid = sys.modules.get("scripts.xyz.xyz_grid_classes")
    if grid is None:
        return
    for option in OPTIONS:
        kind, choices = (type(option.default), None) if option.choices is None else (str, list(option.choices).copy)
        label = f"[loragraft] {option.name.capitalize()}"
        grid.axis_options.append(grid.AxisOption(label, kind, partial(_set_for_cell, option), choices=choices))


def _set_for_cell(option: Option, p: Any, value: object, _axis: object) -> None:
    setattr(p, GRID_CELL, {**getattr(p, GRID_CELL, {}), option.key: value})


def _control(option: Option) -> tuple[Any, dict[str, Any]]:
    if option.choices is None:
        return gr.Slider, dict(zip(("minimum", "maximum", "step"), option.limits, strict=True))
    return (gr.Checkbox, {}) if option.choices is SWITCH else (gr.Radio, {"choices": list(option.choices)})
