"""Writing a safetensors file so that a crash or a full disk never leaves half of one."""

import os
import re
import uuid
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

_TEMPORARY_NAME = re.compile(r".*\.[0-9a-f]{32}\.tmp")


def write_atomically(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], overwrite: bool = True) -> None:
    """Whatever happens, `path` is afterwards as it was, or the whole new file. Raises OSError."""
    # Random, since another process may be writing too; short, since the target's name may be at the length limit.
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
        mode = temporary.stat().st_mode
        save_file(tensors, temporary, metadata)
        temporary.chmod(mode)  # safetensors 0.8 makes the file private, whatever the umask
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if not overwrite and os.path.lexists(path):  # it may have appeared since the caller looked
            raise FileExistsError(path)
        _replace(path, temporary)
    except SafetensorError as error:
        raise OSError(f"{path} can't be written: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def _replace(path: Path, temporary: Path) -> None:
    try:
        temporary.replace(path)
    except PermissionError as error:  # Windows replaces no file that a program has open or mapped
        remedy = "another program has it open, or it is read-only; close that program, or choose another name"
        raise PermissionError(error.errno, remedy, str(path)) from error


def is_temporary(path: Path) -> bool:
    """Whether `path` is a write in progress, or what a process that was killed left of one."""
    return _TEMPORARY_NAME.fullmatch(path.name) is not None
