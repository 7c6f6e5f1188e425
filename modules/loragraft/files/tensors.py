"""Reads tensors' values. The file is open only within a call, and is never mapped."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import torch
from torch import Tensor

from loragraft.files.header import Header, TensorInfo, damaged, refusal
from loragraft.files.pickles import load_pickle

THREADS, THREAD_BYTES = 4, 4_000_000
"""At most THREADS read at once, one per THREAD_BYTES: filling new memory is about half of a LoRA's first use."""
BATCH_BYTES = 64_000_000


class TensorReader:
    """Reads the tensors that a Header lists, to the CPU, for adapters and for a restore's reference."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._unpickled: dict[str, Tensor] | None = None

    def read(self, entries: Iterable[TensorInfo]) -> dict[str, Tensor]:
        wanted = list(entries)
        threads = min(THREADS, len(wanted), sum(entry.size for entry in wanted) // THREAD_BYTES)
        if threads < 2 or self._header.pickled:
            found = self._read_all(wanted)
        else:
            with ThreadPoolExecutor(threads) as pool:
                parts = pool.map(self._read_all, (wanted[first::threads] for first in range(threads)))
                found = {key: tensor for part in parts for key, tensor in part.items()}
        return {entry.key: _computable(found[entry.key]) for entry in wanted}

    def read_each(self, groups: Iterable[list[TensorInfo]]) -> Iterator[dict[str, Tensor]]:
        """Each group's values in turn. About BATCH_BYTES are read at once."""
        for batch in _batches(groups):
            values = self.read(entry for group in batch for entry in group)
            yield from ({entry.key: values[entry.key] for entry in group} for group in batch)
            del values  # before the next batch is read

    def _read_all(self, entries: list[TensorInfo]) -> dict[str, Tensor]:
        path = self._header.path
        try:
            with path.open("rb") as file:
                self._header.check_unchanged()
                return {entry.key: self._read(file, entry) for entry in entries}
        except OSError as error:
            raise refusal(path, f"cannot be read ({error.strerror})") from error

    def _read(self, file: BinaryIO, entry: TensorInfo) -> Tensor:
        if self._header.pickled:
            if self._unpickled is None:
                self._unpickled, _ = load_pickle(self._header, "cpu")
            return self._unpickled[entry.key].contiguous()
        raw = torch.empty(entry.size, dtype=torch.uint8, device="cpu")
        file.seek(entry.start)
        if file.readinto(raw.numpy()) != entry.size:  # type: ignore[attr-defined]
            raise damaged(self._header.path, f"cut short within {entry.key!r}")
        return raw.view(getattr(torch, entry.dtype)).view(entry.shape)


class MetaTensorReader(TensorReader):
    """Gives empty tensors on the meta device, so that `inspect` can build terms from the header alone."""

    def read(self, entries: Iterable[TensorInfo]) -> dict[str, Tensor]:
        return {
            entry.key: torch.empty(entry.shape, dtype=_computed_in(getattr(torch, entry.dtype)), device="meta")
            for entry in entries
        }


def _batches(groups: Iterable[list[TensorInfo]]) -> Iterator[list[list[TensorInfo]]]:
    batch, size = [], 0
    for group in groups:
        batch.append(group)
        size += sum(entry.size for entry in group)
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _computable(tensor: Tensor) -> Tensor:
    return tensor.to(_computed_in(tensor.dtype))


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    """Most operations fail on fp8, which bfloat16 holds exactly; Apple's GPUs have no float64."""
    if dtype.is_floating_point and dtype.itemsize == 1:
        return torch.bfloat16
    return torch.float32 if dtype == torch.float64 else dtype
