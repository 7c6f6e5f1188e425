"""The tab's forms that make a LoRA. SD.Next stores a control's default under its label, so no two have the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from loragraft.hosts.sdnext.controls import (
    ImageControls,
    JobButton,
    adapter_list,
    checkpoint_list,
    drawn_panel,
    job_buttons,
)
from loragraft.hosts.sdnext.conversions import Conversions, NewLora
from loragraft.hosts.sdnext.jobs import Job, JobBoard, JobResult
from loragraft.hosts.sdnext.options import MAX_RANK
from loragraft.settings import Settings

WITHOUT_MODEL, WITH_MODEL, REFINING = MODEL_USES = ("Leave it out", "Use it", "Use it, and refine")
EXPLANATION = (
    "A share to keep below 1 gives each layer only the rank that it needs. The loaded model lends its weights, which "
    "DoRA and OFT need, and its calibration. Refining generates a few images with a draft, and compresses for those."
)


def build(board: JobBoard, conversions: Conversions, images: ImageControls) -> None:
    def form(
        key: str, doing: str, made: str, work: Callable[..., JobResult], sources: Sequence[Any], rank: int
    ) -> None:
        """The controls of the new file, and the button that calls `work(job, *sources' values, NewLora)`."""

        def start(job: Job, *values: Any) -> JobResult:
            return work(job, *values[: len(sources)], _new_lora(*values[len(sources) :]))

        uses = MODEL_USES if sources else (WITH_MODEL, REFINING)  # the last request is the loaded model's
        inputs = [
            *sources,
            _name(key, made),
            _rank(key, f"{made} rank, at most", rank),
            gr.Slider(0.5, 1, 1, step=0.01, label=f"{made} share to keep", elem_id=f"loragraft_{key}_keep"),
            gr.Radio(uses, value=uses[0], label=f"Loaded model, to {key}", elem_id=f"loragraft_{key}_model"),
            *images.inputs,
        ]
        job_buttons(board, key, [JobButton(key, f"{key.capitalize()} LoRA", doing, start, inputs)])

    drawn_panel("making", "Make a LoRA", EXPLANATION)
    with _section("resizing", "Resize: a smaller LoRA from any adapter"):
        adapter, _ = adapter_list("Adapter to resize", "resize_file")
        form("resize", "Resizing", "Resized", conversions.resize, [adapter], 16)
    with _section("merging", "Merge: one LoRA from several adapters"):
        example = "<lora:ink:0.8> <lora:anna:1>"
        tags = gr.Textbox(label="Tags to merge", placeholder=example, elem_id="loragraft_merge_tags")
        form("merge", "Merging", "Merged", conversions.merge, [tags], Settings.rank)
    with _section("extracting", "Extract: a LoRA from a fine-tune and its base"):
        pair = [checkpoint_list("Base checkpoint", "base"), checkpoint_list("Fine-tuned checkpoint", "tuned")]
        form("extract", "Extracting", "Extracted", conversions.extract, pair, 64)
    with _section("exporting", "Export: the last request as one LoRA"):
        form("export", "Exporting", "Exported", conversions.export, [], Settings.rank)
    with _section("restoring", "Restore: a LoRA that undoes quantization error"):
        _restore(board, conversions)


def _restore(board: JobBoard, conversions: Conversions) -> None:
    def restore(job: Job, checkpoint: str | None, name: str, rank: float) -> JobResult:
        return conversions.restore(job, checkpoint, NewLora(name, int(rank)))

    reference = checkpoint_list("Float checkpoint", "reference")
    inputs = [reference, _name("restore", "Restoring"), _rank("restore", "Restoring rank", 64)]
    job_buttons(board, "restore", [JobButton("restore", "Make restoring LoRA", "Restoring", restore, inputs)])


def _new_lora(name: str, rank: float, keep: float, model_use: str, *image_values: Any) -> NewLora:
    refining = ImageControls.read(*image_values) if model_use == REFINING else None
    return NewLora(name, int(rank), keep if keep < 1 else None, model_use != WITHOUT_MODEL, refining)


def _section(key: str, title: str) -> gr.Accordion:
    return gr.Accordion(title, open=False, elem_id=f"loragraft_{key}")


def _name(key: str, made: str) -> gr.Textbox:
    return gr.Textbox(label=f"{made} file's name", max_lines=1, elem_id=f"loragraft_{key}_name")


def _rank(key: str, label: str, default: int) -> gr.Slider:
    return gr.Slider(1, MAX_RANK, default, step=1, label=label, elem_id=f"loragraft_{key}_rank")
