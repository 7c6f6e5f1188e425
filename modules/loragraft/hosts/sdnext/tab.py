"""The tab's layout."""

from __future__ import annotations

from typing import Any

import gradio as gr

from loragraft.hosts.sdnext import conversion_forms
from loragraft.hosts.sdnext.controls import ImageControls, JobButton, adapter_list, drawn_panel, job_buttons
from loragraft.hosts.sdnext.conversions import Conversions
from loragraft.hosts.sdnext.jobs import Job, JobResult
from loragraft.hosts.sdnext.tasks import Tasks

INSPECT = "(name) => { window.loragraft.inspect(name); }"


def build(tasks: Tasks, conversions: Conversions) -> gr.Blocks:
    with gr.Blocks(analytics_enabled=False) as tab, gr.Row(elem_id="loragraft_page"):
        with gr.Column(scale=3):
            drawn_panel("report", "Last request")
            _inspector()
        with gr.Column(scale=2):
            drawn_panel("model", "Model")
            images = _calibration(tasks)
            conversion_forms.build(tasks.board, conversions, images)
    return tab


def _inspector() -> None:
    drawn_panel("inspector", "Inspect a file")
    name, refreshed = adapter_list("Adapter file", "file")
    # `change` alone would miss the same name chosen again, after its file was replaced.
    for listen in (name.change, name.select, refreshed.then):
        listen(None, name, None, _js=INSPECT)
    drawn_panel("inspection", empty="Choose a file to see what generating with it would give. Nothing changes.")


def _calibration(tasks: Tasks) -> ImageControls:
    def calibrate(job: Job, *values: Any) -> JobResult:
        return tasks.calibrate(job, ImageControls.read(*values))

    drawn_panel("calibration", "Calibration")
    with gr.Accordion("Images for calibrating and refining", open=False, elem_id="loragraft_images"):
        images = ImageControls()
    buttons = [
        JobButton("calibrate", "Calibrate now", "Calibrating", calibrate, images.inputs),
        JobButton("reset", "Reset calibration", "Resetting", tasks.reset_calibration),
        JobButton("delete", "Delete calibration", "Deleting", tasks.delete_calibration),
    ]
    job_buttons(tasks.board, "calibration", buttons)
    with gr.Accordion("Stored calibrations", open=False, elem_id="loragraft_storing"):
        drawn_panel("stored")
        job_buttons(tasks.board, "stored", [])  # each row of the list has its own
    return images
