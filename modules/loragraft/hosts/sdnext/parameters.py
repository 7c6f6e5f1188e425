"""Our fields in an image's parameters: what happened, and what it takes to make the image again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from loragraft.errors import AdapterError
from loragraft.host import is_text_encoder
from loragraft.hosts.sdnext import builtin, notices, preferences
from loragraft.hosts.sdnext.options import (
    ACCELERATE,
    ENABLED,
    KEEP,
    OPTIONS,
    TEXT_ENCODERS_FIELD,
    ValidatedOptions,
    validate,
)
from loragraft.hosts.sdnext.outcome import Outcome
from loragraft.hosts.sdnext.ownership import LORAGRAFT_OFF
from loragraft.hosts.sdnext.request import Request, describe
from loragraft.hosts.sdnext.session import Session, queue_if_idle
from loragraft.prompts.tags import TAG

RESULT = "loragraft"
HIRES_RESULT = "loragraft hires"
MODE = "loragraft mode"
CALIBRATION = "loragraft calibration"
CALIBRATION_ID = "loragraft calibration id"
BUILTIN_FIELDS = (builtin.NETWORKS_FIELD, builtin.HASHES_FIELD)


@contextmanager
def pass_of(fields: dict[str, Any], hires: bool) -> Iterator[None]:
    """Around the applying of a pass's adapters. The WebUI's lists of them then cover the image's passes, and no more.

    The images of a batch and the cells of a grid all share one dictionary, and a hires pass would overwrite the lists.
    """
    first_pass = {name: fields.pop(name) for name in BUILTIN_FIELDS if name in fields}
    if not hires:
        first_pass.clear()
        for name in [name for name in fields if name.startswith(RESULT)]:
            del fields[name]
    yield
    for name, earlier in first_pass.items():
        items = [*earlier.split(", "), *fields.get(name, "").split(", ")]
        fields[name] = ", ".join(dict.fromkeys(filter(None, items)))


def record_result(fields: dict[str, Any], outcome: Outcome, hires: bool) -> None:
    result = HIRES_RESULT if hires else RESULT
    if outcome.verdict.state != "none" or (hires and RESULT in fields):
        fields[result] = notices.one_line(outcome.verdict.headline)
    if outcome.warnings:
        fields[f"{result} warning"] = notices.one_line("; ".join(outcome.warnings))


def record_settings(fields: dict[str, Any], outcome: Outcome, choices: ValidatedOptions, text_encoders: bool) -> None:
    """Those that shaped this pass on a quantized model."""
    if choices.enabled and choices.settings.accelerate:  # its kernels run with or without an adapter
        fields[ACCELERATE.field] = True
    if outcome.verdict.state == "none":
        return
    fields[ENABLED.field] = choices.enabled
    fields[TEXT_ENCODERS_FIELD] = text_encoders
    if outcome.report is None:
        return
    fields.update({option.field: getattr(choices.settings, option.name) for option in OPTIONS if option.recorded})
    if outcome.report.calibration is not None:
        fields[CALIBRATION_ID] = outcome.report.calibration
    elif outcome.depends_on_calibration:
        fields[CALIBRATION] = "off"  # none was stored yet; by the time of pasting there may be one


def complete(fields: dict[str, Any], session: Session) -> None:
    """On pasting: add what an earlier version left out, and warn if the image can't come out the same."""
    notices.posted.clear()
    results = " ".join(str(fields.get(name, "")) for name in (RESULT, HIRES_RESULT))
    compressed = "% kept" in results
    if ENABLED.field not in fields and (MODE in fields or LORAGRAFT_OFF in results):
        _complete_first_release(fields, compressed, session)
    if not compressed or CALIBRATION_ID not in fields:
        return
    wanted, calibration_id = str(fields[CALIBRATION_ID]), session.calibration_id
    if wanted.lstrip("0") != (calibration_id or "").lstrip("0"):  # the WebUI reads an id of digits as a number
        loaded = f"has {calibration_id}" if calibration_id else "has none"
        notices.post(f"The pasted image was made with calibration {wanted}, and this model {loaded}: it will differ.")


def _complete_first_release(fields: dict[str, Any], compressed: bool, session: Session) -> None:
    """0.1.0 recorded neither the switch, `keep`, `accelerate` nor whether tags reached the text encoders."""
    fields[ENABLED.field] = MODE in fields
    if MODE in fields:
        fields[KEEP.field] = 0.0 if compressed else KEEP.default  # it compressed however little that kept
        fields[ACCELERATE.field] = False
    tags = [match["fields"].split(":") for match in TAG.finditer(str(fields.get("Prompt") or ""))]
    if compressed and fields.get(MODE) == "auto" and not _compresses_as_it_did(fields, tags, session):
        notices.post(
            "The pasted image was made by loragraft 0.1.0, whose auto mode compressed layers that now stay exact. "
            "Expect another picture, which is truer to the adapter."
        )
    for name in _with_text_encoder_layers([tag[0] for tag in tags]):
        notices.post(
            f"The pasted image doesn't say whether '{name}' reached the text encoder. "
            "If it differs, switch 'LoRA native apply to text encoder' in Settings."
        )


def _compresses_as_it_did(fields: dict[str, Any], tags: Sequence[Sequence[str]], session: Session) -> bool:
    """False too if that can't be told now: the model is busy or absent, or the hires pass had tags of its own."""
    pasted = {option.key: fields[option.field] for option in OPTIONS if option.field in fields}
    settings = validate(pasted, preferences.data_folder()).settings
    with queue_if_idle() as idle, suppress(AdapterError):
        graft = session.graft
        if idle and graft is not None and HIRES_RESULT not in fields:
            request = Request(tags, 1, session.require_model(), text_encoders=True)
            return graft.compresses_as_released(request.uses(), settings)
    return False


def _with_text_encoder_layers(names: Sequence[str]) -> list[str]:
    listed, found = builtin.listed(), []
    for name in names:
        with suppress(KeyError, AdapterError, OSError):  # generating will tell of a file that is missing or damaged
            if any(map(is_text_encoder, describe(listed[name].filename).components)):
                found.append(name)
    return found
