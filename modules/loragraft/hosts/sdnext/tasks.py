"""Inspecting and calibrating, for the tab's buttons and the API's routes."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from pathlib import Path

from loragraft.hosts.sdnext import builtin, preferences
from loragraft.hosts.sdnext.job_steps import Images, hosting_graft, require_model
from loragraft.hosts.sdnext.jobs import Job, JobBoard, JobError, JobResult, while_unchanged
from loragraft.hosts.sdnext.network import Network
from loragraft.hosts.sdnext.outcome import Outcome, TaggedAdapter
from loragraft.hosts.sdnext.ownership import HandBack, claim
from loragraft.hosts.sdnext.request import describe
from loragraft.hosts.sdnext.session import loaded_model
from modules import call_queue, shared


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
            require_model(self._session)
            choices = preferences.read()
            claimed = claim(self._session, [[name, "1"]], 1, shared.opts.lora_apply_te, choices.enabled)
            if isinstance(claimed, HandBack):
                adapter = TaggedAdapter(name, trigger_words=describe(file.filename).trigger_words)
                return Outcome(claimed.verdict, adapters={file.filename: adapter})
            with self._session.temporary_graft(choices.settings) as graft:
                return claimed.outcome(graft.prepare(claimed.uses()).report())

    def calibrate(self, job: Job, images: Images) -> JobResult:
        """Generate an image for each prompt, or for some of our own. A stopped run resumes if these are the same."""
        prompts = images.chosen_prompts()
        task = hashlib.sha256(ascii((prompts, images.size, images.steps)).encode()).hexdigest()[:16]
        with hosting_graft(job, self._network) as graft, graft.calibrating_task(task) as capture:
            job.report(capture.position, len(prompts))
            for done, prompt in list(enumerate(prompts, 1))[capture.position :]:
                images.generate(prompt, done - 1)
                job.report(done, len(prompts))
                capture.position = done
        status = graft.calibration_status()
        if status.path is None:
            raise JobError(f"No calibration was stored: {status.problem}")
        unused = " It is unused while calibration is off in Settings." if status.state == "off" else ""
        return self._calibration_result(f"Calibrated.{unused}")

    def reset_calibration(self, job: Job) -> JobResult:
        with hosting_graft(job, self._network) as graft:
            graft.restart_calibration()
            status = graft.calibration_status()
        if status.state == "off":
            return self._calibration_result("Nothing is captured while calibration is off in Settings.", "unchanged")
        kept = " The stored calibration stays in use until that is done." if status.id else ""
        return self._calibration_result(f"Capturing afresh as you generate.{kept}")

    def delete_calibration(self, job: Job) -> JobResult:
        with hosting_graft(job, self._network) as graft:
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

    def _calibration_result(self, message: str, state: str = "done") -> JobResult:
        def calibration() -> object:
            graft = self._session.graft
            status = None if graft is None else replace(graft.calibration_status(), progress=0.0, forwards=0)
            return loaded_model(), status

        return JobResult(message, while_unchanged(calibration), state)
