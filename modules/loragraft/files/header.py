"""What a file says it holds, checked before anything is believed. A safetensors header is read without torch.

The safetensors package is not used for reading. Its `safe_open` (0.8) refuses a whole file over bytes after the last
tensor, a number in the metadata or one unknown dtype, and holds the GIL while it reads, which stalls a WebUI. Before
0.8 it can only map the file, which on Windows then can't be replaced or deleted while a tensor of it lives.
"""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from loragraft.errors import AdapterError
from loragraft.files.stamp import FileStamp, file_stamp
from loragraft.files.suffixes import PICKLE_SUFFIXES

MAX_HEADER_BYTES = 32 << 20
MAX_TENSORS = 50_000
MAX_KEY_LENGTH = 500
MAX_DIMENSIONS = 8
_MAX_JSON_CONTAINERS = 1_000_000

PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.safetensors")

# safetensors' name: torch's name, bytes per element
_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "BOOL": ("bool", 1),
}
DTYPES = frozenset(name for name, _ in _DTYPES.values())


class TensorInfo(NamedTuple):
    """One tensor in a Header. `dtype` is torch's name for it; `start` and `size` count bytes of the file."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    start: int = 0
    size: int = 0


@dataclass
class Header:
    """A file's list of tensors and its metadata, from `read_header`. A TensorReader takes it to read the values."""

    path: Path
    stamp: FileStamp
    entries: list[TensorInfo] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    pickled: bool = False
    others: list[str] = field(default_factory=list)
    """The keys of a pickle or a state dict that hold no tensor."""
    held: dict[str, Any] | None = None
    """The tensors of a caller's state dict. There is no file then, and `path` is only a name."""

    @property
    def version(self) -> tuple[int, ...]:
        """The stamp without the time that a chmod or a backup moves, since neither should end a long restore.

        A restore's journal is named after this tuple's text, so its order is part of that stored format.
        """
        return self.stamp.size, self.stamp.modified_ns, self.stamp.inode

    def check_unchanged(self) -> None:
        """Raises AdapterError if the file is no longer the one that was listed, or OSError if it is gone."""
        if Header(self.path, file_stamp(self.path)).version != self.version:
            raise refusal(self.path, "it changed while it was being read; try again")


def refusal(path: Path, cause: str) -> AdapterError:
    return AdapterError(f"{path}: {cause}")


def damaged(path: Path, cause: str) -> AdapterError:
    """The refusal of a file that is not whole."""
    return refusal(path, f"{cause}; download it again")


def locate(path: str | os.PathLike[str]) -> Path:
    """The file that `path` stands for: itself, or the weights in a PEFT folder."""
    given = Path(path)
    try:
        for candidate in (given, *(given / name for name in PEFT_FILES)):
            if candidate.is_file():
                return candidate
        if given.is_dir():
            raise refusal(given, f"a folder without {PEFT_FILES[0]}")
        raise refusal(given, "not a regular file" if given.exists() else "no such file")
    except OSError as error:
        raise refusal(given, f"cannot be read ({error.strerror})") from error


def read_header(given: str | os.PathLike[str] | Header) -> Header:
    if isinstance(given, Header):
        return given
    path = locate(given)
    try:
        header = Header(path, file_stamp(path))
        with path.open("rb") as file:
            opening = file.read(64)
            if opening[8:9] == b"{":  # safetensors: 8 bytes of length, then a JSON object
                length = _header_length(path, opening, header.stamp.size)
                file.seek(8)
                _parse_listing(header, file.read(length), header.stamp.size)
                return header
    except OSError as error:
        raise refusal(path, f"cannot be read ({error.strerror})") from error
    if path.suffix.lower() not in PICKLE_SUFFIXES or not opening.startswith((b"PK", b"\x80")):
        raise refusal(path, _diagnose_download(opening))
    from loragraft.files.pickles import list_pickle  # only pickles need torch

    list_pickle(header)
    return header


def parse_json(text: bytes | str) -> Any:
    """`json.loads`, raising ValueError also for what would exhaust the stack or the memory."""
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    if raw.count(b"[") + raw.count(b"{") > _MAX_JSON_CONTAINERS:
        raise ValueError("too many entries")
    try:
        return json.loads(raw)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def check_limits(header: Header, count: int, longest_key: int) -> None:
    if count > MAX_TENSORS:
        raise refusal(header.path, f"has {count:,} keys; the limit is {MAX_TENSORS:,}")
    if longest_key > MAX_KEY_LENGTH:
        cause = f"has a key of {longest_key:,} characters; the limit is {MAX_KEY_LENGTH}"
        raise refusal(header.path, cause)


def _diagnose_download(opening: bytes) -> str:
    if not opening:
        return "the file is empty; download it again"
    if opening.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the file itself; download it again, or run `git lfs pull`"
    if opening.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "an HTML page, not an adapter; log in to the site, and download it again"
    if opening.startswith(b"GGUF"):
        return "a GGUF file, not an adapter; download the adapter in safetensors form"
    if opening.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04")):
        return f"a zip archive or a pickle; pickles are read only as {', '.join(PICKLE_SUFFIXES)}: unpack or rename it"
    if len(opening) < 9:
        return f"cut short: only {len(opening)} bytes; download it again"
    return "not a safetensors file; download it again"


def _header_length(path: Path, opening: bytes, file_size: int) -> int:
    length = int.from_bytes(opening[:8], "little")
    if length > file_size - 8:
        cause = f"cut short or damaged: a header of {length:,} bytes in a file of {file_size:,}"
        raise damaged(path, cause)
    if length > MAX_HEADER_BYTES:
        raise refusal(path, f"its header has {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    return length


def _parse_listing(header: Header, raw: bytes, file_size: int) -> None:
    try:
        listing = parse_json(raw)
    except ValueError as error:
        raise damaged(header.path, f"damaged: its header is not valid JSON ({error})") from error
    metadata = listing.pop("__metadata__", None)
    if isinstance(metadata, dict):
        header.metadata = {key: text for key, text in metadata.items() if isinstance(text, str)}
    check_limits(header, len(listing), max(map(len, listing), default=0))
    base = 8 + len(raw)
    header.entries = [_parse_entry(header.path, key, listing[key], base) for key in sorted(listing)]
    needed = max((entry.start + entry.size for entry in header.entries), default=0)
    if needed > file_size:
        cause = f"cut short: its header claims {needed:,} bytes, but it has {file_size:,}"
        raise damaged(header.path, cause)
    if sum(entry.size for entry in header.entries) > file_size - base:
        raise damaged(header.path, "damaged: its tensors overlap")


def _parse_entry(path: Path, key: str, listed: Any, base: int) -> TensorInfo:
    try:
        name, shape, (start, stop) = listed["dtype"], tuple(listed["shape"]), listed["data_offsets"]
        dtype, width = _DTYPES.get(name, (str(name), 0))
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"damaged: the header's entry for {key!r} is malformed") from error
    whole = all(type(n) is int and 0 <= n < 1 << 62 for n in (start, stop, *shape))
    if not whole or stop < start or len(shape) > MAX_DIMENSIONS:
        raise damaged(path, f"damaged: {key!r} has an impossible shape or place")
    if width and math.prod(shape) * width != stop - start:
        cause = f"damaged: {key!r} claims the shape {list(shape)} but has {stop - start:,} bytes"
        raise damaged(path, cause)
    return TensorInfo(key, dtype, shape, base + start, stop - start)
