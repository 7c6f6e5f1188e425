"""Telling whether a file has changed, without reading it."""

from pathlib import Path
from typing import NamedTuple


class FileStamp(NamedTuple):
    """A file's identity for caches and readers. It differs once the file has been written or replaced."""

    size: int
    modified_ns: int
    inode: int
    changed_ns: int
    """On POSIX this moves even when a tool rewrites a file and then puts its date back."""


def file_stamp(path: Path) -> FileStamp:
    """Raises OSError."""
    status = path.stat()
    return FileStamp(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
