"""What the tab is built of. No control keeps state: all that the tab shows is drawn by javascript/, from the API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr
from modules.logger import log

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.api import CalibrationRequest
from loragraft.hosts.sdnext.job_steps import Images
from loragraft.hosts.sdnext.jobs import JobBoard, JobError, JobResult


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


class ImageControls:
    """The images that calibrating and refining generate. `read` takes the values of `inputs`."""

    def __init__(self) -> None:
        defaults, hint = CalibrationRequest(), "One a line; empty for a built-in set"
        self.inputs = [
            gr.Textbox(label="Calibration prompts", placeholder=hint, lines=2, elem_id="loragraft_prompts"),
            gr.Slider(64, 2048, defaults.size, step=64, label="Calibration size", elem_id="loragraft_size"),
            gr.Slider(1, 50, defaults.steps, step=1, label="Calibration steps", elem_id="loragraft_steps"),
        ]

    @staticmethod
    def read(prompts: str, size: float, steps: float) -> Images:
        return Images([line for line in prompts.splitlines() if line.strip()], int(size), int(steps))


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


def drawn_panel(name: str, title: str = "", empty: str = "") -> None:
    heading = f"<h3>{title}</h3>" if title else ""
    gr.HTML(f'<div class="lg-panel">{heading}<div id="lg-{name}"><p class="lg-hint">{empty}</p></div></div>')


def adapter_list(label: str, key: str) -> tuple[gr.Dropdown, Any]:
    """A list of the WebUI's adapters, and the event of its being refreshed from the disk."""
    return _list(label, key, _adapter_names, builtin.rescan)


def checkpoint_list(label: str, key: str) -> gr.Dropdown:
    return _list(label, key, lambda: sorted(builtin.checkpoints()), builtin.rescan_checkpoints)[0]


def _list(
    label: str, key: str, choices: Callable[[], list[str]], rescan: Callable[[], object]
) -> tuple[gr.Dropdown, Any]:
    def refresh() -> dict[str, Any]:
        rescan()
        return dict(gr.update(choices=choices()))

    with gr.Row():
        dropdown = gr.Dropdown(choices(), label=label, scale=4, elem_id=f"loragraft_{key}")
        button = gr.Button("Refresh list", size="sm", scale=0, min_width=110, elem_id=f"loragraft_{key}_refresh")
    return dropdown, button.click(refresh, outputs=dropdown, show_progress="hidden")


def _adapter_names() -> list[str]:
    """One name a file: the longest, which has its folder."""
    longest_last = sorted(builtin.listed().items(), key=lambda item: len(item[0]))
    return sorted({file.filename: name for name, file in longest_last}.values())
