"""Our fields in an image's parameters: what happened, and what it takes to make the image again."""

from __future__ import annotations

from typing import Any

from loragraft.hosts.sdnext import notices
from loragraft.hosts.sdnext.options import ENABLED, OPTIONS
from loragraft.hosts.sdnext.outcome import Outcome
from loragraft.settings import Settings

RESULT = "loragraft"
MODE = "loragraft mode"
CALIBRATION = "loragraft calibration"
CALIBRATION_ID = "loragraft calibration id"
BUILTIN_FIELDS = ("LoRA networks", "LoRA hashes")


def erase(fields: dict[str, Any]) -> None:
    """The images of a batch and the cells of a grid all share one dictionary."""
    for name in [name for name in fields if name.startswith(RESULT) or name in BUILTIN_FIELDS]:
        del fields[name]


def record(fields: dict[str, Any], outcome: Outcome, settings: Settings, hires: bool) -> None:
    result = f"{RESULT} hires" if hires else RESULT
    if outcome.state != "none":
        fields[result] = notices.one_line(outcome.headline)
    if outcome.warnings:
        fields[f"{result} warning"] = notices.one_line("; ".join(outcome.warnings))
    if outcome.report is None:
        return
    fields.update({option.field: getattr(settings, option.name) for option in OPTIONS if option.recorded})
    if outcome.report.calibration is not None:
        fields[CALIBRATION_ID] = outcome.report.calibration
    elif outcome.state == "compressed":
        fields[CALIBRATION] = "off"  # none was stored yet; by the time of pasting there may be one


def complete(fields: dict[str, Any], calibration_id: str | None) -> None:
    """On pasting: switch the extension on for an image that it made, and warn if it can't come out the same."""
    if MODE not in fields:
        return
    fields[ENABLED.field] = True
    if CALIBRATION_ID not in fields or fields.get(RESULT) == "exact":
        return
    wanted = str(fields[CALIBRATION_ID])
    if wanted.lstrip("0") != (calibration_id or "").lstrip("0"):  # the WebUI reads an id of digits as a number
        loaded = f"has {calibration_id}" if calibration_id else "has none"
        notices.warn(f"this image was made with calibration {wanted} and the loaded model {loaded}: it will differ")
