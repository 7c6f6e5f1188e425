"""The state of the model, its calibration and any job. It takes no lock, so it answers during a generation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from loragraft import __version__
from loragraft.hosts.sdnext import preferences
from loragraft.hosts.sdnext.jobs import Jobs
from loragraft.hosts.sdnext.network import Network
from loragraft.hosts.sdnext.session import Session

if TYPE_CHECKING:
    from loragraft.graft import ShellGraft

CALIBRATION_ADVICE = {
    "off": "Compression uses plain SVD. Choose statistics in Settings to keep more.",
    "none": "Press Calibrate now, or switch on automatic calibration in Settings.",
    "capturing": "It finishes by itself as images are generated. Exact adapters don't need it.",
    "storing": "It takes effect at the next request.",
    "stored": "Compressed adapters use it. There is nothing to do.",
}


def status(network: Network, jobs: Jobs) -> dict[str, Any]:
    session = network.session
    graft = session.graft
    return {
        "version": __version__,
        "message": _advice(session),
        "layers": session.layer_counts(),
        "calibration": None if graft is None else _calibration(graft),
        "job": jobs.running,
        "report": network.last.serial,
    }


def _advice(session: Session) -> str | None:
    if session.model is None:
        return "No model is loaded. Load a quantized one, or generate an image."
    if not session.quantized:
        return "This model is not quantized, so SD.Next applies its adapters. Quantize it in Settings to use loragraft."
    if not preferences.read().enabled:
        return "loragraft is off, so SD.Next applies the adapters. Switch it on in Settings."
    return None


def _calibration(graft: ShellGraft) -> dict[str, Any]:
    state = graft.calibration_status()
    message = state.problem or CALIBRATION_ADVICE[state.state]
    return {"state": state.state, "progress": state.progress, "id": state.id, "message": message}
