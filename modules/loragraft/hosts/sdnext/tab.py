"""The tab's controls. What it shows is drawn by javascript/, from the API."""

from __future__ import annotations

import html
from collections.abc import Callable
from typing import Any

import gradio as gr

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin, notices
from loragraft.hosts.sdnext.api import CalibrationRequest
from loragraft.hosts.sdnext.jobs import JobError, Jobs
from loragraft.hosts.sdnext.options import MAX_RANK
from modules import sd_checkpoint


def build(jobs: Jobs) -> gr.Blocks:
    with gr.Blocks(analytics_enabled=False) as tab, gr.Row(elem_id="loragraft_page"):
        with gr.Column(scale=3, min_width=420):
            _panel("report", "Last request")
            _inspector()
        with gr.Column(scale=2, min_width=320):
            _panel("model", "Model")
            _panel("calibration", "Calibration")
            actions = [*_calibration(jobs), _export(jobs), _restore(jobs)]
            _panel("job")
            message = gr.HTML(elem_id="loragraft_message")
            # With this id the Escape key presses it, as it does the WebUI's other Stop buttons.
            gr.Button("Stop", size="sm", elem_id="loragraft_interrupt").click(jobs.stop, queue=False)
        for button, action, inputs in actions:
            button.click(lambda: "", outputs=message, queue=False, show_progress="hidden").then(
                _reporting(action), inputs, message, show_progress="hidden"
            )
    return tab


Action = tuple[gr.Button, Callable[..., str], list[Any]]
"""A button, what it does, and the controls that give the arguments. The result is a line for the user."""


def _panel(name: str, title: str = "", empty: str = "") -> None:
    heading = f"<h3>{title}</h3>" if title else ""
    gr.HTML(f'<div class="lg-panel">{heading}<div id="lg-{name}"><p class="lg-hint">{empty}</p></div></div>')


def _inspector() -> None:
    _panel("inspector", "Inspect a file")
    name = _list("Adapter file", "loragraft_file", _adapter_names)
    name.change(None, name, None, _js="(name) => { window.loragraft.inspect(name); }")
    _panel("inspection", empty="Choose a file to see how it would be hosted on the loaded model. Nothing changes.")


def _calibration(jobs: Jobs) -> list[Action]:
    def calibrate(prompts: str, size: float, steps: float) -> str:
        jobs.calibrate([line for line in prompts.splitlines() if line.strip()], int(size), int(steps))
        return "Calibrated."

    def reset() -> str:
        jobs.reset_calibration()
        return "Capturing afresh as you generate. A stored calibration stays in use until that is done."

    def delete() -> str:
        jobs.delete_calibration()
        return "This model's calibration is deleted."

    with gr.Row():
        now = gr.Button("Calibrate now", size="sm", min_width=90, elem_id="loragraft_calibrate")
        again = gr.Button("Reset calibration", size="sm", min_width=90, elem_id="loragraft_reset")
        remove = gr.Button("Delete calibration", size="sm", min_width=90, elem_id="loragraft_delete")
    defaults = CalibrationRequest()
    with gr.Accordion("Calibration images", open=False, elem_id="loragraft_images"):
        prompts = gr.Textbox(label="Calibration prompts", placeholder="One a line; empty for a built-in set", lines=2)
        size = gr.Slider(64, 2048, defaults.size, step=64, label="Calibration size", elem_id="loragraft_size")
        steps = gr.Slider(1, 50, defaults.steps, step=1, label="Calibration steps", elem_id="loragraft_steps")
    return [(now, calibrate, [prompts, size, steps]), (again, reset, []), (remove, delete, [])]


def _export(jobs: Jobs) -> Action:
    with gr.Accordion("Export the last request as one LoRA", open=False, elem_id="loragraft_exporting"):
        name = gr.Textbox(label="Exported file's name", max_lines=1, elem_id="loragraft_export_name")
        button = gr.Button("Export LoRA", size="sm", elem_id="loragraft_export")
    return button, jobs.export, [name]


def _restore(jobs: Jobs) -> Action:
    def restore(checkpoint: str | None, name: str, rank: float) -> str:
        return jobs.restore(checkpoint or "", name, int(rank))

    with gr.Accordion("Restore: a LoRA that undoes quantization error", open=False, elem_id="loragraft_restoring"):
        reference = _list("Float checkpoint", "loragraft_reference", lambda: sorted(sd_checkpoint.checkpoints_list))
        name = gr.Textbox(label="Restoring file's name", max_lines=1, elem_id="loragraft_restore_name")
        rank = gr.Slider(1, MAX_RANK, 64, step=1, label="Restoring rank", elem_id="loragraft_restore_rank")
        button = gr.Button("Make restoring LoRA", size="sm", elem_id="loragraft_restore")
    return button, restore, [reference, name, rank]


def _list(label: str, elem_id: str, choices: Callable[[], list[str]]) -> gr.Dropdown:
    with gr.Row():
        dropdown = gr.Dropdown(choices(), label=label, scale=4, elem_id=elem_id)
        refresh = gr.Button("Refresh list", size="sm", scale=0, min_width=110, elem_id=f"{elem_id}_refresh")
    refresh.click(lambda: gr.update(choices=choices()), outputs=dropdown, show_progress="hidden")
    return dropdown


def _adapter_names() -> list[str]:
    """One name a file: the longest, which has its folder."""
    longest_last = sorted(builtin.listed().items(), key=lambda item: len(item[0]))
    return sorted({file.filename: name for name, file in longest_last}.values())


def _reporting(action: Callable[..., str]) -> Callable[..., str]:
    def run(*arguments: Any) -> str:
        try:
            text = f"✓ {action(*arguments)}"
        except (JobError, AdapterError, OSError, ValueError, RuntimeError) as error:
            notices.warn(error)
            text = f"✕ {error}"
        return f'<div class="lg-panel"><p>{html.escape(text)}</p></div>'

    return run
