"""Finishing and writing a capture off the generation's thread."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from loragraft.solver.precision import no_autocast

log = logging.getLogger("loragraft")
Job = Callable[[], None]


class BackgroundJobs:
    """A calibrator's queue of slow jobs. They run in order, so an old checkpoint can't land after the finished capture.

    A job that fails is logged, and never raises into a generation.
    """

    def __init__(self) -> None:
        self._thread_name = f"loragraft-calibration-{id(self)}_"
        self._executor: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def submit(self, job: Job, wait: bool) -> None:
        if self._closed:
            _attempt([job])
            return
        if self._executor is None:
            self._executor = ThreadPoolExecutor(1, self._thread_name)
        try:
            self._latest = self._executor.submit(_attempt, [job])
        except RuntimeError:  # executors refuse work once Python has begun to exit
            self.wait()
            _attempt([job])
        if wait:
            self.wait()

    def wait(self) -> None:
        # The garbage collector may unload the model on the executor's own thread, which can't wait for itself.
        if self._latest is None or threading.current_thread().name.startswith(self._thread_name):
            return
        self._latest.result()
        self._executor = None  # which ends its idle thread

    def close(self) -> None:
        """Wait for the queue. Later jobs run on the caller's thread."""
        self.wait()
        self._closed = True


def _attempt(pending: list[Job]) -> None:
    """The job comes in a list and is taken out, so that the GPU memory it holds is free before its future is done."""
    try:
        with torch.inference_mode(False), torch.no_grad(), no_autocast():
            pending.pop()()
    except Exception as error:
        log.warning("Calibration: a capture could not be saved: %s", error, exc_info=True)
