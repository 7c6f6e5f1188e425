"""The tab's controls. They keep no state: all that the tab shows is drawn by javascript/, from the API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr
from modules.logger import log

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.api import CalibrationRequest
from loragraft.hosts.sdnext.jobs import Job, JobBoard, JobError, JobResult
from loragraft.hosts.sdnext.options import MAX_RANK
from loragraft.hosts.sdnext.tasks import Tasks
from loragraft.settings import Settings
from modules import sd_checkpoint

INSPECT = "(name) => { window.loragraft.inspect(name); }"


@dataclass(frozen=True)
class JobButton:
    """A button that starts a job, for `job_buttons`. Its element is `loragraft_<key>`.

    doing: what the page says meanwhile, such as "Exporting".
    work: is called with the `Job`, then with the values of the controls in `inputs`.
    """

    key: str
    label: str
    doing: str
    work: Callable[..., JobResult]
    inputs: Sequence[Any] = ()


def build(tasks: Tasks) -> gr.Blocks:
    with gr.Blocks(analytics_enabled=False) as tab, gr.Row(elem_id="loragraft_page"):
        with gr.Column(scale=3, min_width=420):
            _panel("report", "Last request")
            _inspector()
        with gr.Column(scale=2, min_width=320):
            _panel("model", "Model")
            _calibration(tasks)
            _export(tasks)
            _restore(tasks)
    return tab


def job_buttons(board: JobBoard, panel: str, buttons: Sequence[JobButton]) -> None:
    """A row of buttons, and under it the progress and Stop of the job that one began, and then its result."""
    with gr.Column(elem_classes="lg-job", min_width=0):
        with gr.Row(elem_classes="lg-starts"):
            for each in buttons:
                button = gr.Button(each.label, size="sm", min_width=90, elem_id=f"loragraft_{each.key}")
                button.click(_starter(board, panel, each), list(each.inputs), show_progress="hidden")
        with gr.Row(elem_classes="lg-job-state"):
            gr.HTML(f'<div class="lg-panel" data-job="{panel}" role="status"></div>')
            stop = gr.Button("Stop", size="sm", scale=0, min_width=80, elem_id=f"loragraft_{panel}_stop")
            stop.click(lambda: board.stop(panel), queue=False)


def _starter(board: JobBoard, panel: str, button: JobButton) -> Callable[..., None]:
    def start(*values: Any) -> None:
        if board.unfinished(panel):  # a double click: the page shows the job that the first began
            return
        try:
            board.run(panel, button.doing, lambda job: button.work(job, *values))
        except Exception as error:  # the job's result tells the user
            if not isinstance(error, JobError | AdapterError | OSError):
                log.exception(f"loragraft: {button.doing} failed")

    return start


def _panel(name: str, title: str = "", empty: str = "") -> None:
    heading = f"<h3>{title}</h3>" if title else ""
    gr.HTML(f'<div class="lg-panel">{heading}<div id="lg-{name}"><p class="lg-hint">{empty}</p></div></div>')


def _inspector() -> None:
    _panel("inspector", "Inspect a file")
    name, refreshed = _list("Adapter file", "loragraft_file", _adapter_names, builtin.rescan)
    # `change` alone would miss the same name chosen again, after its file was replaced.
    for listen in (name.change, name.select, refreshed.then):
        listen(None, name, None, _js=INSPECT)
    _panel("inspection", empty="Choose a file to see what generating with it would give. Nothing changes.")


def _calibration(tasks: Tasks) -> None:
    def calibrate(job: Job, prompts: str, size: float, steps: float) -> JobResult:
        return tasks.calibrate(job, [line for line in prompts.splitlines() if line.strip()], int(size), int(steps))

    _panel("calibration", "Calibration")
    defaults = CalibrationRequest()
    with gr.Accordion("Images for Calibrate now", open=False, elem_id="loragraft_images"):
        prompts = gr.Textbox(label="Calibration prompts", placeholder="One a line; empty for a built-in set", lines=2)
        size = gr.Slider(64, 2048, defaults.size, step=64, label="Calibration size", elem_id="loragraft_size")
        steps = gr.Slider(1, 50, defaults.steps, step=1, label="Calibration steps", elem_id="loragraft_steps")
    buttons = [
        JobButton("calibrate", "Calibrate now", "Calibrating", calibrate, [prompts, size, steps]),
        JobButton("reset", "Reset calibration", "Resetting", tasks.reset_calibration),
        JobButton("delete", "Delete calibration", "Deleting", tasks.delete_calibration),
    ]
    job_buttons(tasks.board, "calibration", buttons)
    with gr.Accordion("Stored calibrations", open=False, elem_id="loragraft_storing"):
        _panel("stored")
        job_buttons(tasks.board, "stored", [])  # each row of the list has its own


def _export(tasks: Tasks) -> None:
    def export(job: Job, name: str, rank: float) -> JobResult:
        return tasks.export(job, name, int(rank))

    with gr.Accordion("Export the last request as one LoRA", open=False, elem_id="loragraft_exporting"):
        name = gr.Textbox(label="Exported file's name", max_lines=1, elem_id="loragraft_export_name")
        rank = gr.Slider(
            1, MAX_RANK, Settings.rank, step=1, label="Exported rank, at most", elem_id="loragraft_export_rank"
        )
        job_buttons(tasks.board, "export", [JobButton("export", "Export LoRA", "Exporting", export, [name, rank])])


def _restore(tasks: Tasks) -> None:
    def restore(job: Job, checkpoint: str | None, name: str, rank: float) -> JobResult:
        return tasks.restore(job, checkpoint or None, name, int(rank))

    with gr.Accordion("Restore: a LoRA that undoes quantization error", open=False, elem_id="loragraft_restoring"):
        reference, _ = _list("Float checkpoint", "loragraft_reference", _checkpoint_names, sd_checkpoint.list_models)
        name = gr.Textbox(label="Restoring file's name", max_lines=1, elem_id="loragraft_restore_name")
        rank = gr.Slider(1, MAX_RANK, 64, step=1, label="Restoring rank", elem_id="loragraft_restore_rank")
        button = JobButton("restore", "Make restoring LoRA", "Restoring", restore, [reference, name, rank])
        job_buttons(tasks.board, "restore", [button])


def _list(
    label: str, elem_id: str, choices: Callable[[], list[str]], rescan: Callable[[], object]
) -> tuple[gr.Dropdown, Any]:
    """A list of the WebUI's files, and the event of its being refreshed from the disk."""

    def refresh() -> dict[str, Any]:
        rescan()
        return dict(gr.update(choices=choices()))

    with gr.Row():
        dropdown = gr.Dropdown(choices(), label=label, scale=4, elem_id=elem_id)
        button = gr.Button("Refresh list", size="sm", scale=0, min_width=110, elem_id=f"{elem_id}_refresh")
    return dropdown, button.click(refresh, outputs=dropdown, show_progress="hidden")


def _adapter_names() -> list[str]:
    """One name a file: the longest, which has its folder."""
    longest_last = sorted(builtin.listed().items(), key=lambda item: len(item[0]))
    return sorted({file.filename: name for name, file in longest_last}.values())


def _checkpoint_names() -> list[str]:
    return sorted(sd_checkpoint.checkpoints_list)
