"""The calibration file (versioned safetensors, checked when read), and a checkpoint's files in the data folder."""

from __future__ import annotations

import json
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loragraft.calibration.statistics import COLUMNS, Calibration, Statistic
from loragraft.files.atomic import is_temporary, write_atomically
from loragraft.files.stamp import FileStamp, file_stamp

log = logging.getLogger("loragraft")
STALE_SECONDS = 3600
"""A temporary file this old was left by a process that was killed."""
FORMAT, VERSION = "loragraft-calibration", 1
MAX_COUNT = 2**53


class CalibrationError(ValueError):
    """A calibration file that can't be used. The message names the file and the cause."""


class ForeignFileError(CalibrationError):
    """The file may be perfectly good: it is from a newer version, or we may not read it."""


def data_folder(chosen: str | os.PathLike[str] | None) -> Path:
    chosen = chosen or os.environ.get("LORAGRAFT_DATA_DIR")
    if chosen:
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local"
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Application Support"
    else:
        base = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(base) / "loragraft"


class Store:
    """One checkpoint's calibration files, as the calibrator uses them. No fault here stops a generation.

    `calibration` is the finished one, kept in memory even when the disk won't take it. An unfinished capture has a
    `.partial` file of its own for each slot, "automatic" and "manual".
    """

    def __init__(self, folder: Path, checkpoint: str) -> None:
        self.folder, self.checkpoint = folder, checkpoint
        self.path = folder / f"{checkpoint}.safetensors"
        self.calibration: Calibration | None = None
        self.problem: str | None = None
        self._stamp: FileStamp | None = None
        self._reported: set[str] = set()

    def refresh(self) -> bool:
        """Read the file if it is new to us; another process may have written it. True if it gave a calibration."""
        stamp = _stamp(self.path)
        if stamp is None or stamp == self._stamp:
            return False
        self._stamp = stamp
        try:
            self.calibration = self._read(self.path)
        except ForeignFileError as error:
            beside = self.folder / f"{self.checkpoint}.v{VERSION}.safetensors"
            if self.path == beside or _stamp(beside) is None:
                self.report("kept", f"{error}. It is left as it is, and not used.")
            if self.path == beside:
                return False
            self.path = beside
            return self.refresh()
        except CalibrationError as error:
            self.report("damaged", f"{error}. The next finished capture replaces it.")
            return False
        return True

    def save(self, calibration: Calibration) -> None:
        self.calibration = calibration
        if self._write(calibration, self.path):
            self._stamp, self.problem = _stamp(self.path), None
            self.drop_partial("automatic")
            self._remove_stale_temporaries()

    def partial(self, slot: str) -> Calibration | None:
        """What an interrupted capture left."""
        path = self._partial_path(slot)
        try:
            return None if _stamp(path) is None else self._read(path)
        except CalibrationError as error:
            self.report("partial", f"{error}. That capture starts again.")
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

    def report(self, topic: str, message: str) -> None:
        """Show a problem in the status, and log it once for each topic."""
        self.problem = message
        if topic not in self._reported:
            self._reported.add(topic)
            log.warning("Calibration: %s", message)

    def _partial_path(self, slot: str) -> Path:
        return self.folder / f"{self.checkpoint}.v{VERSION}.{slot}.partial"

    def _read(self, path: Path) -> Calibration:
        calibration = read(path)
        if calibration.checkpoint != self.checkpoint:
            raise ForeignFileError(f"{path} is the calibration of another checkpoint")
        return calibration

    def _write(self, calibration: Calibration, path: Path) -> bool:
        try:
            write(calibration, path)
        except OSError as error:
            cause = error.strerror or error
            self.report("write", f"{self.path} can't be written: {cause}. A capture lasts until the model is unloaded.")
            return False
        return True

    def _remove_stale_temporaries(self) -> None:
        for path in filter(is_temporary, self.folder.glob("*.tmp")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > STALE_SECONDS:
                    path.unlink()


def _stamp(path: Path) -> FileStamp | None:
    try:
        return file_stamp(path)
    except OSError:
        return None


def write(calibration: Calibration, path: Path) -> None:
    """Whatever happens, `path` is afterwards the whole old file or the whole new one. Raises OSError."""
    tensors = {}
    for index, (_, statistic) in enumerate(calibration.groups):
        for name, tensor in (("rms", statistic.rms), ("codes", statistic.codes), ("scales", statistic.scales)):
            if tensor is not None:
                tensors[f"{index}.{name}"] = tensor.contiguous()
    groups = [{"layers": keys, "tokens": each.tokens, "samples": each.samples} for keys, each in calibration.groups]
    metadata = {name: str(getattr(calibration, name)) for name in ("id", "checkpoint", "forwards", "task", "position")}
    metadata |= {"format": FORMAT, "version": str(VERSION), "groups": json.dumps(groups)}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, tensors, metadata)


def read(path: Path) -> Calibration:
    """The file is neither open nor mapped afterwards."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise CalibrationError(f"{path} is not a calibration file")
            if int(metadata["version"]) > VERSION:
                raise ForeignFileError(f"{path} was written by a newer version of loragraft")
            names = set(file.keys())

            def take(name: str) -> Tensor | None:
                return file.get_tensor(name).clone() if name in names else None

            calibration = _parsed(metadata, take)
    except CalibrationError:
        raise
    except OSError as error:
        raise ForeignFileError(f"{path} can't be read: {error}") from error
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise CalibrationError(f"{path} is damaged: {error}") from error
    return calibration


def _parsed(metadata: dict[str, str], take: Callable[[str], Tensor | None]) -> Calibration:
    statistics = {}
    for index, group in enumerate(json.loads(metadata["groups"])):
        tensors = (take(f"{index}.{name}") for name in ("rms", "codes", "scales"))
        statistic = _checked(group["tokens"], group["samples"], *tensors)
        statistics.update(dict.fromkeys(map(str, group["layers"]), statistic))
    forwards, position = int(metadata["forwards"]), int(metadata["position"])
    if not statistics or not 0 <= forwards < MAX_COUNT or not 0 <= position < MAX_COUNT:
        raise ValueError("its counts are impossible")
    calibration = Calibration(metadata["checkpoint"], statistics, forwards, metadata["task"], position)
    if calibration.id != metadata["id"]:
        raise ValueError("its contents don't match its id")
    return calibration


def _checked(tokens: int, samples: int, rms: Tensor | None, codes: Tensor | None, scales: Tensor | None) -> Statistic:
    if not all(type(count) is int and 0 < count < MAX_COUNT for count in (tokens, samples)):
        raise ValueError("a token count is impossible")
    if rms is None or not _is_magnitudes(rms, 1e20):
        raise ValueError("a layer's RMS is missing or not finite")
    if codes is None and scales is None:
        return Statistic(tokens, samples, rms)
    if codes is None or scales is None or not _is_magnitudes(scales, 1) or len(scales) > COLUMNS:
        raise ValueError("a layer's sketch is incomplete or not finite")
    if codes.dtype != torch.int8 or codes.shape != (len(rms), len(scales)):
        raise ValueError("a layer's sketch has the wrong shape")
    return Statistic(tokens, samples, rms, codes, scales)


def _is_magnitudes(vector: Tensor, limit: float) -> bool:
    if vector.dtype != torch.float32 or vector.ndim != 1 or not len(vector):
        return False
    return bool(((vector >= 0) & (vector <= limit)).all())
