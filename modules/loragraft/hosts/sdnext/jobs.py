"""Long work that the user starts: it waits for the WebUI's queue, shows progress, obeys Stop and keeps its result.

To add a job, write a function of a `Job` that returns a `JobResult`, and give it a button with `controls.job_buttons`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from loragraft.hosts.sdnext import builtin, notices, preferences
from loragraft.hosts.sdnext.session import LoadedModel, loaded_model
from modules import call_queue, shared

STOP_CHECK_SECONDS = 0.1


class JobError(Exception):
    """The job can't be done now. The message says what to do."""


class JobStopped(JobError):
    """The user stopped the job."""


@dataclass(frozen=True)
class JobResult:
    """How a job ended. The page shows it for as long as `holds()` says that it is still so.

    state: "done", "unchanged" (there was nothing to do), "stopped" or "failed".
    """

    message: str
    holds: Callable[[], bool]
    state: str = "done"
    warnings: Sequence[str] = ()


class Job:
    """One run of some work, which is given this to take its turn and to report progress.

    panel: the part of the tab that shows it. progress: None while it waits.
    """

    def __init__(self, panel: str, name: str) -> None:
        self.panel, self.name = panel, name
        self.progress: float | None = None
        self.result: JobResult | None = None
        self.model: LoadedModel | None = None
        self._stopping = False
        self._has_turn = False
        self._turn_lock = threading.Lock()  # so that Stop never interrupts the generation that follows

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for the WebUI's queue, and hold it. Only then may the work touch the model."""
        while not call_queue.queue_lock.acquire(timeout=STOP_CHECK_SECONDS):
            if self._stopping:
                raise JobStopped("Stopped before it began.")
        try:
            task = shared.state.begin(self.name)
            self._has_turn, self.model = True, loaded_model()
            try:
                self.report(0, 1)
                yield
            finally:
                with self._turn_lock:
                    self._has_turn = False
                shared.state.end(task)
        finally:
            call_queue.queue_lock.release()

    def report(self, done: int, total: int) -> None:
        """The library's `Progress`. Raises JobStopped after this job's Stop, or during its turn the WebUI's."""
        if self._stopping or (self._has_turn and shared.state.interrupted):
            raise JobStopped("Stopped.")
        self.progress = done / max(total, 1)
        if self._has_turn:
            shared.state.sampling_step, shared.state.sampling_steps = done, total

    def stop(self) -> None:
        self._stopping = True  # the WebUI forgets an interrupt whenever a stage of a generation begins
        with self._turn_lock:
            if self._has_turn:
                shared.state.interrupt()

    def as_json(self) -> dict[str, Any]:
        result, model = self.result, self.model
        unfinished = "waiting" if self.progress is None else "running"
        return {
            "name": self.name,
            "state": unfinished if result is None else result.state,
            "progress": self.progress,
            "message": None if result is None else result.message,
            "warnings": [] if result is None else list(result.warnings),
            "earlier_model": None if model is None or model.is_loaded else model.name,
        }


class JobBoard:
    """The jobs that are under way, and each panel's latest result, for the tab and the API."""

    def __init__(self) -> None:
        self._unfinished: list[Job] = []
        self._finished: dict[str, Job] = {}

    def run(self, panel: str, name: str, work: Callable[[Job], JobResult]) -> None:
        """Do the work on this thread. An error becomes the job's result, and is raised too."""
        job = Job(panel, name)
        self._unfinished.append(job)
        try:
            job.result = work(job)
        except Exception as error:
            stopped = isinstance(error, JobStopped)
            if not stopped:
                notices.warn(f"{name}: {error}")
            message = builtin.without_folder(error)
            job.result = JobResult(message, while_unchanged(_circumstances), "stopped" if stopped else "failed")
            raise
        finally:
            self._finished[panel] = job
            self._unfinished.remove(job)

    def unfinished(self, panel: str) -> list[Job]:
        return [job for job in list(self._unfinished) if job.panel == panel]

    def stop(self, panel: str) -> None:
        for job in self.unfinished(panel):
            job.stop()

    @property
    def running(self) -> Job | None:
        return next((job for job in list(self._unfinished) if job.progress is not None), None)

    def as_json(self) -> dict[str, dict[str, Any]]:
        """By panel: its oldest job that is under way, or else its last result if that still holds."""
        shown = {panel: job for panel, job in dict(self._finished).items() if job.result and job.result.holds()}
        shown |= {job.panel: job for job in self._unfinished[::-1]}
        return {panel: job.as_json() for panel, job in shown.items()}


def while_unchanged(read: Callable[[], object]) -> Callable[[], bool]:
    """A result's `holds`: true for as long as `read` gives what it gives now."""
    now = read()
    return lambda: read() == now


def _circumstances() -> object:
    """What a user changes to mend a failed job, after which its message is out of date."""
    return loaded_model(), preferences.read()
