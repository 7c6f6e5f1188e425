"""What is so now: the model, its calibration and the jobs. It waits for nothing, so it answers during a generation."""

from __future__ import annotations

import zlib
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from loragraft import __version__
from loragraft.hosts.sdnext import builtin, notices, preferences
from loragraft.hosts.sdnext.generation import Generation
from loragraft.hosts.sdnext.jobs import JobBoard
from loragraft.hosts.sdnext.network import Network
from loragraft.hosts.sdnext.session import Session, loaded_model, queue_if_idle
from modules import shared

if TYPE_CHECKING:
    from loragraft.graft import ShellGraft

CALIBRATION_ADVICE = {
    "off": "Compression uses plain SVD. Choose statistics in Settings to keep more.",
    "none": "Press Calibrate now, or switch on automatic calibration in Settings.",
    "capturing": "It finishes by itself as images are generated. Exact adapters don't need it.",
    "storing": "It takes effect at the next request.",
    "stored": "Compressed adapters use it. There is nothing to do.",
    "not stored": "Compressed adapters use it until the model is unloaded.",
}
PROVISIONAL_ADVICE = (
    "It was captured with adapters on. Calibrate now replaces it, as does automatic calibration on images without any."
)


def status(network: Network, board: JobBoard) -> dict[str, Any]:
    session = network.session
    with queue_if_idle() as idle:
        if idle:  # the WebUI announces neither a changed setting nor a swapped denoiser
            session.catch_up(preferences.read())
    choices, model, running = preferences.read(), loaded_model(), board.running
    graft = session.graft if choices.enabled else None
    adopted = None if session.model is None else model  # not one that is still loading
    basis = adopted, choices, shared.opts.lora_apply_te, session.calibration_id
    return {
        "version": __version__,
        "checkpoint": None if model is None else model.name,
        "message": _advice(session, choices.enabled),
        "layers": session.layer_counts(),
        "calibration": None if graft is None else _calibration(graft),
        "stored": [asdict(each) for each in preferences.stored_calibrations()],
        "job": None if running is None else {"name": running.name, "progress": running.progress},
        "jobs": board.as_json(),
        "report": _digest(network.last.revision, network.last.earlier_model),
        "inspection": _digest(*basis) if idle else None,  # during a generation, its overrides are the settings
    }


def summary(last: Generation) -> dict[str, Any]:
    """All that the page shows under the prompt."""
    found = last.summary()
    told = {warning for each in last.passes for warning in each.outcome.warnings}  # the library logs these too
    untold = [text for text in list(notices.posted) if not any(warning in text for warning in told)]
    return {**found, "notices": untold}


def _digest(*values: object) -> int:
    """A number that changes with the values, so that the page knows when to ask again."""
    return zlib.crc32(ascii(values).encode())


def _advice(session: Session, enabled: bool) -> str | None:
    if session.model is None:
        return "No model is loaded. Load a quantized one, or generate an image."
    if not session.quantized:
        return "This model is not quantized, so SD.Next applies its adapters. Quantize it in Settings to use loragraft."
    if not enabled:
        return "loragraft is off, so SD.Next applies the adapters. Switch it on in Settings."
    if not session.denoiser_quantized:
        return "The denoiser is not quantized, so SD.Next applies the adapters unless they change a quantized layer."
    if session.graft is None and builtin.has_adapters():
        return "SD.Next applied the last request's adapters. loragraft takes over again with the next that it can host."
    return None


def _calibration(graft: ShellGraft) -> dict[str, Any]:
    found = graft.calibration_status()
    state = "not stored" if found.state == "stored" and found.path is None else found.state
    advice = PROVISIONAL_ADVICE if found.provisional and state == "stored" else CALIBRATION_ADVICE[state]
    return {
        "state": state,
        "progress": found.progress,
        "id": None if state == "off" else found.id,
        "message": found.problem or advice,
        "fingerprint": found.fingerprint,
        "stopped_forwards": found.stopped_forwards,
    }
