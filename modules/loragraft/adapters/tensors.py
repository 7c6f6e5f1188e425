"""Reads tensors' values. The file is open only while one group is read, and is never mapped."""

import os
from collections.abc import Iterable
from typing import BinaryIO

import torch
from torch import Tensor

from loragraft.adapters.header import Entry, Header, refusal, version_of
from loragraft.adapters.pickles import load_pickle


class Tensors:
    """A file's values, on the CPU."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._unpickled: dict[str, Tensor] | None = None

    def read(self, entries: Iterable[Entry]) -> dict[str, Tensor]:
        path = self._header.path
        try:
            with path.open("rb") as file:
                if version_of(os.fstat(file.fileno())) != self._header.version:
                    raise refusal(path, "it changed while it was being read; try again")
                return {entry.key: _computable(self._read(file, entry)) for entry in entries}
        except OSError as error:
            raise refusal(path, f"cannot be read ({error.strerror})") from error

    def _read(self, file: BinaryIO, entry: Entry) -> Tensor:
        if self._header.pickled:
            if self._unpickled is None:
                self._unpickled, _ = load_pickle(self._header, "cpu")
            return self._unpickled[entry.key].contiguous()
        raw = torch.empty(entry.size, dtype=torch.uint8, device="cpu")
        file.seek(entry.start)
        if file.readinto(raw.numpy()) != entry.size:  # type: ignore[attr-defined]
            raise refusal(self._header.path, f"cut short within {entry.key!r}")
        return raw.view(getattr(torch, entry.dtype)).view(entry.shape)


class Outlines(Tensors):
    """The same tensors on the meta device, from the header alone."""

    def read(self, entries: Iterable[Entry]) -> dict[str, Tensor]:
        return {
            entry.key: torch.empty(entry.shape, dtype=_computed_in(getattr(torch, entry.dtype)), device="meta")
            for entry in entries
        }


def _computable(tensor: Tensor) -> Tensor:
    return tensor.to(_computed_in(tensor.dtype))


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    """Most operations fail on fp8, which bfloat16 holds exactly; Apple's GPUs have no float64."""
    if dtype.is_floating_point and dtype.itemsize == 1:
        return torch.bfloat16
    return torch.float32 if dtype == torch.float64 else dtype
