"""What the tab's buttons and the API's routes do."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.hosts.sdnext import builtin, preferences
from loragraft.hosts.sdnext.generation import Generation
from loragraft.hosts.sdnext.jobs import Job, JobBoard, JobError, JobResult, while_unchanged
from loragraft.hosts.sdnext.network import GENERATION, Network
from loragraft.hosts.sdnext.outcome import Outcome, TaggedAdapter, fidelity_of
from loragraft.hosts.sdnext.ownership import HandBack, claim
from loragraft.hosts.sdnext.request import describe
from loragraft.hosts.sdnext.session import loaded_model
from modules import call_queue, processing, sd_checkpoint, shared

if TYPE_CHECKING:
    from loragraft.graft import ShellGraft
    from loragraft.report import Report

CALIBRATION_IMAGES = 8
FILE_STEM = re.compile(r"\w[\w .,()+-]{0,99}")
"""What every system takes as a file's name and SD.Next as a tag's."""


class NotListedError(JobError):
    """Only the WebUI's own names are taken, never a path."""


class Tasks:
    """The work behind the tab and the API. A method that takes a `Job` is for `board.run`."""

    def __init__(self, network: Network) -> None:
        self.board = JobBoard()
        self._network, self._session = network, network.session

    def inspect(self, name: str) -> Outcome:
        """What generating with `<lora:name:1>` would give. It reads and compresses as that does, and mounts nothing."""
        file = builtin.listed().get(name)
        if file is None or not Path(file.filename).exists():
            raise NotListedError(f"The WebUI lists no adapter named {name!r}: refresh its list.")
        with call_queue.queue_lock:
            self._require_model()
            choices = preferences.read()
            claimed = claim(self._session, [[name, "1"]], 1, shared.opts.lora_apply_te, choices.enabled)
            if isinstance(claimed, HandBack):
                adapter = TaggedAdapter(name, trigger_words=describe(file.filename).trigger_words)
                return Outcome(claimed.verdict, adapters={file.filename: adapter})
            with self._session.temporary_graft(choices.settings) as graft:
                return claimed.outcome(graft.prepare(claimed.uses()).report())

    def calibrate(self, job: Job, prompts: Sequence[str], size: int, steps: int) -> JobResult:
        """Generate an image for each prompt, or for some of our own. A stopped run resumes if these are the same."""
        from loragraft.calibration.prompts import PROMPTS

        prompts = list(prompts or PROMPTS[:CALIBRATION_IMAGES])
        task = hashlib.sha256(ascii((prompts, size, steps)).encode()).hexdigest()[:16]
        with self._graft_for(job) as graft, graft.calibrating_task(task) as capture:
            job.report(capture.position, len(prompts))
            for done, prompt in list(enumerate(prompts, 1))[capture.position :]:
                _generate(prompt, done - 1, size, steps)
                job.report(done, len(prompts))
                capture.position = done
        status = graft.calibration_status()
        if status.path is None:
            raise JobError(f"No calibration was stored: {status.problem}")
        unused = " It is unused while calibration is off in Settings." if status.state == "off" else ""
        return self._calibration_result(f"Calibrated.{unused}")

    def reset_calibration(self, job: Job) -> JobResult:
        with self._graft_for(job) as graft:
            graft.restart_calibration()
            status = graft.calibration_status()
        if status.state == "off":
            return self._calibration_result("Nothing is captured while calibration is off in Settings.", "unchanged")
        kept = " The stored calibration stays in use until that is done." if status.id else ""
        return self._calibration_result(f"Capturing afresh as you generate.{kept}")

    def delete_calibration(self, job: Job) -> JobResult:
        with self._graft_for(job) as graft:
            before = graft.calibration_status()
            graft.delete_calibration()
        if before.id is None and not before.forwards and not before.stopped_forwards:
            return self._calibration_result("This model has no calibration to delete.", "unchanged")
        return self._calibration_result("This model's calibration is deleted.")

    def delete_stored(self, job: Job, fingerprint: str) -> JobResult:
        """Remove any checkpoint's calibration files."""
        from loragraft.calibration.store import delete_stored

        with job.turn():
            listed = {each.fingerprint: each for each in preferences.stored_calibrations()}
            if fingerprint not in listed:
                raise NotListedError("That calibration is no longer there.")
            graft = self._session.graft
            if graft is not None and graft.calibration_status().fingerprint == fingerprint:
                graft.delete_calibration()
            delete_stored(preferences.data_folder(), fingerprint)
        job.model = None  # the result is not about the loaded model
        message = f"Deleted the calibration of {listed[fingerprint].name or fingerprint}."
        return JobResult(message, while_unchanged(preferences.stored_calibrations))

    def export(self, job: Job, name: str, rank: int) -> JobResult:
        """Write the last request into the Lora folder."""
        path = _new_file(name)
        with self._graft_for(job) as graft:
            source = self._network.last.last_hosted
            if source is None:
                raise JobError("There is nothing to export: generate with the adapters first.")
            if source.model != job.model:
                raise JobError("The last request was made with an earlier model: generate with this one first.")
            self._network.apply(graft, source.outcome.uses)
            report = graft.export(path, rank=rank, progress=job.report, reader=builtin.reader())
        return _saved(path, report, source.tags)

    def restore(self, job: Job, checkpoint: str | None, name: str, rank: int) -> JobResult:
        """Likewise, a LoRA that undoes quantization error against one of the WebUI's checkpoints."""
        path = _new_file(name)
        if checkpoint not in sd_checkpoint.checkpoints_list:
            raise JobError("Choose the checkpoint that has this model's float weights.")
        reference = sd_checkpoint.checkpoints_list[checkpoint].path
        with self._graft_for(job) as graft:
            report = graft.restore(reference, path, rank=rank, progress=job.report, reader=builtin.reader())
        return _saved(path, report, str(checkpoint))

    @contextmanager
    def _graft_for(self, job: Job) -> Iterator[ShellGraft]:
        """Take the job's turn, and the loaded model from the WebUI's own LoRA support."""
        with job.turn():
            self._require_model()
            choices = preferences.read()
            if not self._session.quantized:
                raise JobError("The loaded model is not quantized: load one that is.")
            if not choices.enabled:
                raise JobError("loragraft is off: switch it on in Settings.")
            yield self._network.take_over(processing.StableDiffusionProcessingTxt2Img(), choices.settings)

    def _require_model(self) -> None:
        self._session.refresh()
        if self._session.model is None:
            raise JobError("No model is loaded: load one first.")

    def _calibration_result(self, message: str, state: str = "done") -> JobResult:
        def calibration() -> object:
            graft = self._session.graft
            status = None if graft is None else replace(graft.calibration_status(), progress=0.0, forwards=0)
            return loaded_model(), status

        return JobResult(message, while_unchanged(calibration), state)


def _generate(prompt: str, seed: int, size: int, steps: int) -> None:
    p = processing.StableDiffusionProcessingTxt2Img(
        prompt=prompt, seed=seed, width=size, height=size, steps=steps, do_not_save_samples=True, do_not_save_grid=True
    )
    setattr(p, GENERATION, Generation())
    try:
        result = processing.process_images(p)
    finally:
        p.close()
    if not (result and result.images) and not shared.state.interrupted:
        raise JobError("The WebUI made no image: see its log.")


def _new_file(name: str) -> Path:
    stem = name.strip().removesuffix(".safetensors")
    if not FILE_STEM.fullmatch(stem):
        raise JobError("Give the new file a name of letters, digits, spaces and dashes.")
    taken = builtin.file_with_tag_name(stem)
    if taken is not None:
        raise JobError(f"{taken} exists already, and a tag can't tell the two apart: choose another name.")
    return builtin.folder() / f"{stem}.safetensors"


def _saved(path: Path, report: Report, source: str) -> JobResult:
    builtin.rescan()
    about = f"{path.stat().st_size / 1e6:.1f} MB, {fidelity_of(report.adapters).headline}"
    message = f"Saved {path.name} ({about}) from {source}. Use it as <lora:{path.stem}:1>."
    return JobResult(" ⚠ ".join([message, *report.warnings]), path.exists)
