"""Named tensors in memory, from a pickle or from the caller, listed as a file's are."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loragraft.files.header import MAX_TENSORS, Header, TensorInfo, check_limits, refusal
from loragraft.files.memory import bytes_of
from loragraft.files.stamp import FileStamp

_WRAPPERS = ("state_dict", "module", "model", "lora")
_MAX_DEPTH = 4


def header_of(state_dict: Mapping[Any, Any], name: str) -> Header:
    """A header that stands for no file, and holds the caller's tensors themselves. Messages call it `name`."""
    header = Header(Path(name), FileStamp(0, 0, 0, 0))
    header.held, header.others = collect(header, state_dict)
    refuse_without_values(header, header.held)
    header.entries = listing(header.held)
    return header


def digest(tensors: Mapping[str, Tensor]) -> bytes:
    """Of all names and values. Nothing cheaper notices a write through `.data`, numpy or inference mode."""
    hasher = hashlib.sha256(repr(listing(tensors)).encode())
    for key in sorted(tensors):
        hasher.update(bytes_of(tensors[key].cpu().contiguous()).data)
    return hasher.digest()


def listing(tensors: Mapping[str, Tensor]) -> list[TensorInfo]:
    return [
        TensorInfo(key, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), size=tensor.nbytes)
        for key, tensor in sorted(tensors.items())
    ]


def refuse_without_values(header: Header, tensors: Mapping[str, Tensor]) -> None:
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta]:
        cause = f"{empty[0]!r} has no values, as it was saved from the meta device; save the loaded adapter again"
        raise refusal(header.path, cause)


def collect(header: Header, content: Mapping[Any, Any]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors by key, out of any nesting, and the keys that hold something else."""
    tensors: dict[str, Tensor] = {}
    others: list[str] = []
    pending = [("", content, 0)]
    seen = 0
    while pending and seen <= MAX_TENSORS:
        prefix, mapping, depth = pending.pop()
        seen += len(mapping)
        for name, value in mapping.items():
            key = f"{prefix}{name if isinstance(name, str | int) else type(name).__name__}"
            if isinstance(value, Mapping) and depth < _MAX_DEPTH:
                unwrap = not prefix and name in _WRAPPERS
                pending.append(("" if unwrap else f"{key}.", value, depth + 1))
            elif key not in tensors and (tensor := _as_tensor(key, value)) is not None:
                tensors[key] = tensor
            else:
                others.append(key)
    check_limits(header, seen, max(map(len, [*tensors, *others]), default=0))
    return tensors, others


def _as_tensor(key: str, value: object) -> Tensor | None:
    if isinstance(value, Tensor):
        plain = value.layout == torch.strided and not value.is_nested
        return value.detach() if plain else None
    if isinstance(value, int | float) and key.endswith(("alpha", "scale", "scalar", "on_input")):
        return torch.tensor(max(min(value, 1e300), -1e300), dtype=torch.float64, device="cpu")
    return None
