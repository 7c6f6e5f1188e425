"""The data folder, and one checkpoint's calibration files in it."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from loragraft.calibration.file import VERSION, CalibrationError, ForeignFileError, PassingReadError, read, write
from loragraft.calibration.fingerprint import Identity, combined
from loragraft.calibration.statistics import Calibration
from loragraft.calibration.svd_signature import same_weights
from loragraft.errors import AdapterError
from loragraft.files.atomic import is_temporary
from loragraft.files.header import read_header
from loragraft.files.stamp import FileStamp, file_stamp

log = logging.getLogger("loragraft")
STALE_SECONDS = 3600
"""A temporary file this old was left by a process that was killed."""
IMPROVING_SLOTS = ("plain", "adapted")
"""The automatic captures that improve a provisional calibration: without adapters, and with others than before."""
SLOTS = ("automatic", *IMPROVING_SLOTS, "manual")
FILE_NAME = re.compile(r"([0-9a-f]{24}(?:-[0-9a-f]{8})?)(?:\.v\d+)?\.(safetensors|\w+\.partial|restart)")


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


@dataclass(frozen=True)
class StoredCalibration:
    """One checkpoint's files in the data folder, for a shell to list. `name` is what its host called the model."""

    fingerprint: str
    name: str | None
    bytes: int
    finished: bool


def list_stored(folder: Path) -> list[StoredCalibration]:
    """It reads each file's header once, so a page may poll it."""
    listed = []
    for fingerprint, paths in _files_in(folder).items():
        size = sum(stamp.size for stamp in map(_stamp, paths) if stamp is not None)
        name = next(filter(None, (_labels(path).get("name") for path in paths)), None)
        if size:
            listed.append(StoredCalibration(fingerprint, name, size, any(p.suffix == ".safetensors" for p in paths)))
    return listed


def delete_stored(folder: Path, fingerprint: str) -> None:
    """Raises OSError."""
    for path in _files_in(folder).get(fingerprint, ()):
        path.unlink(missing_ok=True)


class Store:
    """One checkpoint's calibration files, as the calibrator uses them. No fault here stops a generation.

    calibration: the finished one, kept in memory even when the disk won't take it. source: its file, if it has one.
    unread: there is a file that could not be read just now, and that must not be replaced for that.
    An unfinished capture has a `.partial` file for its slot. Files under version 1's names are read, never written.
    """

    def __init__(self, folder: Path, identity: Identity, name: str | None = None) -> None:
        self.folder, self.checkpoint, self._identity = folder, identity.fingerprint, identity
        self.stem = _stem_for(folder, identity)
        self.calibration: Calibration | None = None
        self.source: Path | None = None
        self.problem: str | None = None
        self.unread = False
        self._labels = {"name": name or "", "signature": json.dumps(identity.signature)}
        self._main, self._beside = (folder / f"{self.stem}{infix}.safetensors" for infix in ("", f".v{VERSION}"))
        v1_paths = (folder / f"{identity.v1_fingerprint}{infix}.safetensors" for infix in (".v1", ""))
        self._candidates = list(dict.fromkeys((self._main, self._beside, *v1_paths)))
        self._marker = folder / f"{self.stem}.v{VERSION}.restart"
        self._restart_asked = _stamp(self._marker) is not None
        self._in_use: tuple[Path, FileStamp | None] | None = None
        self._refused: dict[Path, FileStamp] = {}
        self._foreign: set[Path] = set()
        self._reported: set[str] = set()
        self._remove_stale_temporaries()

    @property
    def restart_asked(self) -> bool:
        """Whether the user wants a fresh capture. The wish outlasts the model, until that capture is stored."""
        return self._restart_asked

    @restart_asked.setter
    def restart_asked(self, asked: bool) -> None:
        self._restart_asked = asked
        with suppress(OSError):
            if asked:
                self._marker.touch()
            else:
                self._marker.unlink()

    def refresh(self) -> None:
        """Take up what has happened in the folder: another process may have written a file, or the user removed it."""
        if self.unread:
            self.unread, self.problem = False, None
        if self.source is not None and _stamp(self.source) is None:
            self.calibration = self.source = self._in_use = None
        for path in self._candidates:
            stamp = _stamp(path)
            usable = stamp is not None and self._refused.get(path) != stamp
            if stamp is not None and usable and ((path, stamp) == self._in_use or self._try(path, stamp)):
                return

    def save(self, calibration: Calibration) -> None:
        path = self._beside if self._main in self._foreign else self._main
        self.calibration = calibration = replace(calibration)  # a renamed one still has the id of its old keys
        self.source = None
        if self._write(calibration, path):
            self.source, self._in_use, self.problem = path, (path, _stamp(path)), None
            self.drop_partials("automatic", *(() if calibration.provisional else IMPROVING_SLOTS))
            self._remove_stale_temporaries()

    def as_ours(self, calibration: Calibration) -> Calibration | None:
        """Under the fingerprints of today's version; None if it is another checkpoint's."""
        if calibration.checkpoint == self.checkpoint:
            return calibration
        if calibration.checkpoint == self._identity.v1_fingerprint:
            return calibration.renamed(self.checkpoint, self._identity.v1_components)
        return None

    def partial(self, slot: str) -> Calibration | None:
        """What an interrupted capture left. Raises PassingReadError, since starting again would replace that."""
        path = next(filter(_stamp, self._partial_paths(slot)), None)
        try:
            return None if path is None else self._read(path)
        except PassingReadError:
            raise
        except CalibrationError as error:
            self.report("partial", f"{error}. That capture starts again.")
            return None

    def partial_forwards(self, slot: str) -> int:
        forwards = next(filter(None, map(_labels, self._partial_paths(slot))), {}).get("forwards", "")
        return int(forwards) if forwards.isdecimal() else 0

    def save_partial(self, slot: str, calibration: Calibration) -> None:
        self._write(calibration, self._partial_paths(slot)[0])

    def drop_partials(self, *slots: str) -> None:
        for slot in slots:
            for path in self._partial_paths(slot):
                with suppress(OSError):
                    path.unlink()

    def delete(self) -> None:
        """Raises OSError, since the user asked for it."""
        self.refresh()
        for path in self._candidates:
            if path not in self._foreign:
                path.unlink(missing_ok=True)
        self.calibration = self.source = self.problem = self._in_use = None
        self.restart_asked = False
        self.drop_partials(*SLOTS)

    def report(self, topic: str, message: str) -> None:
        """Show a problem in the status, and log it once for each topic."""
        self.problem = message
        if topic not in self._reported:
            self._reported.add(topic)
            log.warning("Calibration: %s", message)

    def _try(self, path: Path, stamp: FileStamp) -> bool:
        """Read a finished file. False if it is no good, so that the next candidate should be tried."""
        try:
            self.calibration = self._read(path)
        except PassingReadError as error:
            self.unread = True
            self.report("unread", f"{error}. The next request tries again.")
            return True
        except CalibrationError as error:
            self._refused[path] = stamp
            if not isinstance(error, ForeignFileError):
                self.report("damaged", f"{error}. The next finished capture replaces it.")
                return False
            self._foreign.add(path)
            if path == self._beside or _stamp(self._beside) is None:
                self.report("kept", f"{error}. It is left as it is, and not used.")
            return False
        self.source, self._in_use = path, (path, stamp)
        return True

    def _partial_paths(self, slot: str) -> tuple[Path, Path]:
        ours, v1 = f"{self.stem}.v{VERSION}", f"{self._identity.v1_fingerprint}.v1"
        return self.folder / f"{ours}.{slot}.partial", self.folder / f"{v1}.{slot}.partial"

    def _read(self, path: Path) -> Calibration:
        calibration = self.as_ours(read(path))
        if calibration is None:
            raise ForeignFileError(f"{path} is the calibration of another checkpoint")
        return calibration

    def _write(self, calibration: Calibration, path: Path) -> bool:
        try:
            write(calibration, path, self._labels)
        except OSError as error:
            cause = error.strerror or error
            message = f"{self._main} can't be written: {cause}. A capture lasts until the model is unloaded."
            self.report("write", message)
            return False
        return True

    def _remove_stale_temporaries(self) -> None:
        for path in filter(is_temporary, self.folder.glob("*.tmp")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > STALE_SECONDS:
                    path.unlink()


def _stem_for(folder: Path, identity: Identity) -> str:
    """What a checkpoint's files are named by. Relatives with SDNQ's SVD share a fingerprint, and get a suffix each."""
    if not identity.signature:
        return identity.fingerprint
    for stem, paths in _files_in(folder).items():
        for path in paths if stem.startswith(identity.fingerprint) else ():
            with suppress(KeyError, TypeError, ValueError):  # a damaged header is no match
                if same_weights(identity.signature, json.loads(_labels(path)["signature"])):
                    return stem
    return f"{identity.fingerprint}-{combined([ascii(identity.signature).encode()])[:8]}"


def _files_in(folder: Path) -> dict[str, list[Path]]:
    """Ours, by stem."""
    files: dict[str, list[Path]] = {}
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            match = FILE_NAME.fullmatch(path.name)
            if match:
                files.setdefault(match[1], []).append(path)
    return files


def _labels(path: Path) -> Mapping[str, str]:
    """The short fields of a file's header; none if it can't be read."""
    stamp = _stamp(path)
    try:
        return {} if stamp is None else _read_labels(path, stamp)
    except AdapterError:
        return {}


@lru_cache(maxsize=256)
def _read_labels(path: Path, stamp: FileStamp) -> Mapping[str, str]:
    return {name: value for name, value in read_header(path).metadata.items() if name != "groups"}


def _stamp(path: Path) -> FileStamp | None:
    try:
        return file_stamp(path)
    except OSError:
        return None
