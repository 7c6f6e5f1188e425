"""Factoring and writing a capture off the generation's thread, one job at a time."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

log = logging.getLogger("loragraft")


class Worker:
    """A thread of its own also leaves the caller's autocast, grad and inference modes behind."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return (thread := self._thread) is not None and thread.is_alive()

    def submit(self, job: Callable[[], None], wait: bool) -> None:
        """Jobs run in the order given, so an old checkpoint can't land after the finished capture."""
        before = self._thread

        def run() -> None:
            if before is not None:
                before.join()
            _attempt(job)

        if self._closed:  # no thread can be started while Python exits
            _attempt(job)
            return
        thread = threading.Thread(target=run, name="loragraft-calibration")
        thread.start()
        self._thread = thread
        if wait:
            self.wait()

    def wait(self) -> None:
        if (thread := self._thread) is not None:
            with suppress(RuntimeError):  # the garbage collector may unload the model on this very thread
                thread.join()

    def close(self) -> None:
        self.wait()
        self._closed = True


def _attempt(job: Callable[[], None]) -> None:
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            job()
    except Exception as error:
        log.warning("Calibration: a capture could not be saved: %s", error, exc_info=True)
