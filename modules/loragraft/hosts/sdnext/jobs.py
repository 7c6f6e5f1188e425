"""Work that the tab and the API ask for. It takes the WebUI's queue lock, shows progress and obeys Stop."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.host import default_expert
from loragraft.hosts.sdnext import builtin, preferences
from loragraft.hosts.sdnext.network import Network
from loragraft.hosts.sdnext.outcome import Outcome
from loragraft.settings import Use
from modules import call_queue, processing, sd_checkpoint, shared

if TYPE_CHECKING:
    from loragraft.graft import ShellGraft
    from loragraft.report import Report

CALIBRATION_IMAGES = 8
FILE_STEM = re.compile(r"\w[\w .,()+-]{0,99}")
"""What every system takes as a file's name and SD.Next as a tag's."""


class JobError(Exception):
    """The job can't be done now, or was stopped. The message says what to do."""


class NotListedError(JobError):
    """Only the WebUI's own names are taken, never a path."""


class Jobs:
    """The long tasks that the tab and the API start. `running` is the current job's name and progress, or None."""

    def __init__(self, network: Network) -> None:
        self.running: dict[str, object] | None = None
        self._network, self._session = network, network.session
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True  # the WebUI forgets an interrupt whenever a stage of a generation begins
        shared.state.interrupt()

    def inspect(self, name: str) -> Outcome:
        if (file := builtin.listed().get(name)) is None:
            raise NotListedError(f"The WebUI lists no adapter named {name!r}: refresh its list.")
        path = file.filename
        with call_queue.queue_lock:
            self._require_model()
            with self._session.temporary_graft(preferences.read().settings) as graft:
                use = Use(component=default_expert(self._session.require_model().components))
                return Outcome.of(graft.inspect(path, use), {path: name})

    def calibrate(self, prompts: Sequence[str], size: int, steps: int) -> None:
        """Generate an image for each prompt, or for some of our own, and store the statistics."""
        from loragraft.calibration.prompts import PROMPTS

        prompts = prompts or PROMPTS[:CALIBRATION_IMAGES]
        with self._job("Calibrating") as graft, self._network.unrecorded(), graft.calibrating():
            for done, prompt in enumerate(prompts):
                self._report_progress(done, len(prompts))
                _generate(prompt, done, size, steps)
            self._report_progress(len(prompts), len(prompts))

    def reset_calibration(self) -> None:
        with self._job("Resetting") as graft:
            graft.restart_calibration()

    def delete_calibration(self) -> None:
        with self._job("Deleting") as graft:
            graft.delete_calibration()

    def export(self, name: str) -> str:
        """Write the last request into the Lora folder. Returns a line for the user."""
        path = _new_file(name)
        with self._job("Exporting") as graft:
            if not self._network.last.uses:
                raise JobError("There is nothing to export: generate with the adapters first.")
            self._network.apply(graft, self._network.last.uses)
            return _saved_message(path, graft.export(path, progress=self._report_progress))

    def restore(self, checkpoint: str, name: str, rank: int) -> str:
        """Likewise, a LoRA that undoes quantization error against one of the WebUI's checkpoints."""
        path = _new_file(name)
        if checkpoint not in sd_checkpoint.checkpoints_list:
            raise JobError("Choose the checkpoint that has this model's float weights.")
        with self._job("Restoring") as graft:
            reference = sd_checkpoint.checkpoints_list[checkpoint].path
            return _saved_message(path, graft.restore(reference, path, rank=rank, progress=self._report_progress))

    @contextmanager
    def _job(self, name: str) -> Iterator[ShellGraft]:
        with call_queue.queue_lock:
            self._require_model()
            choices = preferences.read()
            if not self._session.quantized:
                raise JobError("The loaded model is not quantized: load one that is.")
            if not choices.enabled:
                raise JobError("loragraft is off: switch it on in Settings.")
            graft = self._network.take_over(processing.StableDiffusionProcessingTxt2Img(), choices.settings)
            job = shared.state.begin(name)
            self.running, self._stopping = {"name": name, "progress": 0.0}, False
            try:
                yield graft
            finally:
                self.running = None
                shared.state.end(job)

    def _require_model(self) -> None:
        self._session.refresh()
        if self._session.model is None:
            raise JobError("No model is loaded: load one first.")

    def _report_progress(self, done: int, total: int) -> None:
        if self._stopping or shared.state.interrupted:
            raise JobError("Stopped.")
        shared.state.sampling_step, shared.state.sampling_steps = done, total
        self.running = {**(self.running or {}), "progress": done / max(total, 1)}


def _generate(prompt: str, seed: int, size: int, steps: int) -> None:
    p = processing.StableDiffusionProcessingTxt2Img(
        prompt=prompt, seed=seed, width=size, height=size, steps=steps, do_not_save_samples=True, do_not_save_grid=True
    )
    try:
        result = processing.process_images(p)
    finally:
        p.close()
    if not (result and result.images) and not shared.state.interrupted:
        raise JobError("The WebUI made no image: see its log.")


def _saved_message(path: Path, report: Report) -> str:
    builtin.rescan()
    outcome = Outcome.of(report, {})
    return " ⚠ ".join([f"Saved {path.name} ({outcome.headline}). Use it as <lora:{path.stem}:1>.", *outcome.warnings])


def _new_file(name: str) -> Path:
    stem = name.strip().removesuffix(".safetensors")
    if not FILE_STEM.fullmatch(stem):
        raise JobError("Give the new file a name of letters, digits, spaces and dashes.")
    path = builtin.folder() / f"{stem}.safetensors"
    if path.exists():
        raise JobError(f"{path.name} exists already: choose another name.")
    return path
