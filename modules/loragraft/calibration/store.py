"""One checkpoint's files in the data folder. No fault here stops a generation."""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from loragraft.calibration import files
from loragraft.calibration.record import Calibration

log = logging.getLogger("loragraft")
STALE_SECONDS = 3600
"""A temporary file this old was left by a process that was killed."""


def data_folder(chosen: str | os.PathLike[str] | None) -> Path:
    if chosen := chosen or os.environ.get("LORAGRAFT_DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local"
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Application Support"
    else:
        base = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(base) / "loragraft"


class Store:
    """`calibration` is the finished one, kept in memory even when the disk won't take it."""

    def __init__(self, folder: Path, checkpoint: str) -> None:
        self.folder, self.checkpoint = folder, checkpoint
        self.path = folder / f"{checkpoint}.safetensors"
        self.calibration: Calibration | None = None
        self.problem: str | None = None
        self._stamp: tuple[int, int, int] | None = None
        self._told: set[str] = set()

    def refresh(self) -> bool:
        """Read the file if it is new to us; another process may have written it. True if it gave a calibration."""
        stamp = _stamp(self.path)
        if stamp is None or stamp == self._stamp:
            return False
        self._stamp = stamp
        try:
            self.calibration = self._read(self.path)
        except files.NotOursToReplace as error:
            beside = self.folder / f"{self.checkpoint}.v{files.VERSION}.safetensors"
            if self.path == beside or _stamp(beside) is None:
                self.tell("kept", f"{error}. It is left as it is, and not used.")
            if self.path == beside:
                return False
            self.path = beside
            return self.refresh()
        except files.CalibrationError as error:
            self.tell("damaged", f"{error}. The next finished capture replaces it.")
            return False
        return True

    def save(self, calibration: Calibration) -> None:
        self.calibration = calibration
        if self._write(calibration, self.path):
            self._stamp, self.problem = _stamp(self.path), None
            self.drop_partial("automatic")
            self._sweep()

    def partial(self, slot: str) -> Calibration | None:
        """What an interrupted capture left."""
        path = self._partial_path(slot)
        try:
            return None if _stamp(path) is None else self._read(path)
        except files.CalibrationError as error:
            self.tell("partial", f"{error}. That capture starts again.")
            return None

    def save_partial(self, slot: str, calibration: Calibration) -> None:
        self._write(calibration, self._partial_path(slot))

    def drop_partial(self, slot: str) -> None:
        with suppress(OSError):
            self._partial_path(slot).unlink()

    def delete(self) -> None:
        """Raises OSError, since the user asked for it."""
        self.refresh()
        self.path.unlink(missing_ok=True)
        self.calibration = self.problem = self._stamp = None
        self.drop_partial("automatic")
        self.drop_partial("manual")

    def tell(self, topic: str, message: str) -> None:
        self.problem = message
        if topic not in self._told:
            self._told.add(topic)
            log.warning("Calibration: %s", message)

    def _partial_path(self, slot: str) -> Path:
        return self.folder / f"{self.checkpoint}.v{files.VERSION}.{slot}.partial"

    def _read(self, path: Path) -> Calibration:
        calibration = files.read(path)
        if calibration.checkpoint != self.checkpoint:
            raise files.NotOursToReplace(f"{path} is the calibration of another checkpoint")
        return calibration

    def _write(self, calibration: Calibration, path: Path) -> bool:
        try:
            files.write(calibration, path)
        except OSError as error:
            cause = error.strerror or error
            self.tell("write", f"{self.path} can't be written: {cause}. A capture lasts until the model is unloaded.")
            return False
        return True

    def _sweep(self) -> None:
        for path in self.folder.glob(f"{self.checkpoint}.*.tmp"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > STALE_SECONDS:
                    path.unlink()


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
