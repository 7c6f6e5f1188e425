"""The text that a node shows on itself. `web/loragraft.js` puts its sections one below the other, as plain text."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from server import PromptServer

from loragraft.calibration import Status
from loragraft.graft import PreparedRequest, ShellGraft
from loragraft.hosts.comfyui.chain import KEY, AdapterChain
from loragraft.report import FileOutcome, Report

log = logging.getLogger("loragraft")


def node_output(result: Sequence[Any], **sections: Sequence[str]) -> dict[str, Any]:
    """What a node's function returns: its outputs, and lines for the sections `applied`, `notes` and `run`."""
    return {"ui": {KEY: [sections]}, "result": tuple(result)}


def warn(warnings: Sequence[str]) -> list[str]:
    """Log them, and return them as lines for a node."""
    distinct = list(dict.fromkeys(warnings))
    for warning in distinct:
        log.warning("loragraft: %s", warning)
    return [f"Warning: {warning}" for warning in distinct]


def applied(prepared: PreparedRequest, chain: AdapterChain, node_id: str) -> list[str]:
    """One line for each of the node's adapters: its layers, their routes, and how much was kept."""
    lines = []
    for label in (link.label for link in chain.links if link.node_id == node_id):
        rows = [(row, index) for row, index in prepared.plan.layer_reports if row.adapter == label]
        lines.append(Report(rows, prepared.strengths, [FileOutcome(label, 0.0, ())]).summary())
    return lines


def calibration(status: Status) -> str:
    states = {
        "off": "off",
        "none": "none yet; it is captured while a quantized model samples",
        "capturing": f"{status.progress:.0%} captured",
        "storing": "captured, and in use from the next run",
        "stored": f"stored, {status.layers} layers from {status.forwards} steps",
    }
    return f"Calibration: {states[status.state]}" + (f". {status.problem}" if status.problem else "")


def send_run(chain: AdapterChain, prepared: PreparedRequest, graft: ShellGraft, warnings: Sequence[str]) -> None:
    """After sampling. A later node's settings or a new calibration may have changed what an earlier node showed."""
    idle = graft.never_ran()
    general = [warning for warning in warnings if warning not in idle]
    for node_id in dict.fromkeys(link.node_id for link in chain.links):
        names = tuple(repr(Path(link.label).name) for link in chain.links if link.node_id == node_id)
        found = [*(warning for warning in idle if warning.startswith(names)), *general]
        _send(node_id, applied=applied(prepared, chain, node_id), run=[f"Warning: {warning}" for warning in found])
    if chain.settings_node_id is not None:
        _send(chain.settings_node_id, run=[calibration(graft.calibration_status())])


def _send(node_id: str, **sections: Sequence[str]) -> None:
    server = PromptServer.instance
    server.send_sync(KEY, {"node": node_id, "sections": sections}, server.client_id)
