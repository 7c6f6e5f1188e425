"""Reads tensors' values. The file is open only while a batch is read, and is never mapped."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from itertools import chain

import torch
from torch import Tensor

from loragraft.files.header import Header, TensorInfo, damaged, refusal
from loragraft.files.memory import bytes_of
from loragraft.files.pickles import load_pickle

THREADS, THREAD_BYTES = 4, 4_000_000
"""At most THREADS read at once, one per THREAD_BYTES: filling new memory is about half of a LoRA's first use."""
BATCH_BYTES = 64_000_000
MEASURED_DTYPES = ("bfloat16", "float16", "float32")
PendingRead = Callable[[], dict[str, Tensor]]
"""Waits for a batch that is being read, and gives its values."""


class TensorReader:
    """Reads the tensors that a Header lists, to the CPU, for adapters and for a restore's reference.

    measure: run by the reading threads on the 16- and 32-bit floats that they read, while those are in the cache.
    measured: its results, by key.
    """

    def __init__(self, header: Header, measure: Callable[[Tensor], float] | None = None) -> None:
        self.measured: dict[str, float] = {}
        self._header, self._measure = header, measure
        self._unpickled: dict[str, Tensor] | None = None

    def read(self, entries: Iterable[TensorInfo]) -> dict[str, Tensor]:
        (values,) = self.read_each([list(entries)])
        return values

    def read_each(self, groups: Iterable[list[TensorInfo]]) -> Iterator[dict[str, Tensor]]:
        """Each group's values in turn. About BATCH_BYTES are read at once, while the caller works on those before."""
        with ThreadPoolExecutor(THREADS) as pool:
            started = ((batch, self._start([*chain(*batch)], pool)) for batch in _batches(groups))
            following = next(started, None)
            while following is not None:
                batch, values = following[0], following[1]()
                following = next(started, None)
                yield from ({entry.key: values[entry.key] for entry in group} for group in batch)
                del values

    def _start(self, entries: list[TensorInfo], pool: ThreadPoolExecutor) -> PendingRead:
        if (held := self._header.held) is not None:  # copied, so that the caller may go on changing its own
            return lambda: {e.key: _computable(held[e.key].to("cpu", copy=True).contiguous()) for e in entries}
        if self._header.pickled:
            return partial(self._from_pickle, entries)
        # Allocated on this thread: glibc gives each other thread a heap of its own, and can't return all of those.
        tensors = {e.key: torch.empty(e.shape, dtype=getattr(torch, e.dtype), device="cpu") for e in entries}
        fills = [pool.submit(self._fill, share, tensors) for share in _shares(entries)]

        def finish() -> dict[str, Tensor]:
            for fill in fills:
                fill.result()
            return {key: _computable(tensor) for key, tensor in tensors.items()}

        return finish

    def _fill(self, entries: list[TensorInfo], tensors: dict[str, Tensor]) -> None:
        position = None
        with self._opened() as file:
            for entry in entries:
                if entry.start != position:  # a seek releases the GIL, which is slow to get back
                    file.seek(entry.start)
                position = entry.start + entry.size
                if file.readinto(bytes_of(tensors[entry.key]).data) != entry.size:
                    raise damaged(self._header.path, f"cut short within {entry.key!r}")
                if self._measure is not None and entry.size and entry.dtype in MEASURED_DTYPES:
                    self.measured[entry.key] = self._measure(tensors[entry.key])

    def _from_pickle(self, entries: list[TensorInfo]) -> dict[str, Tensor]:
        with self._opened():
            if self._unpickled is None:
                self._unpickled, _ = load_pickle(self._header, "cpu")
            return {entry.key: _computable(self._unpickled[entry.key].contiguous()) for entry in entries}

    @contextmanager
    def _opened(self) -> Iterator[BufferedReader]:
        path = self._header.path
        try:
            with path.open("rb") as file:
                self._header.check_unchanged()
                yield file
        except OSError as error:
            raise refusal(path, f"cannot be read ({error.strerror})") from error


class MetaTensorReader(TensorReader):
    """Gives empty tensors on the meta device, so that `inspect` can build terms from the header alone."""

    def _start(self, entries: list[TensorInfo], pool: ThreadPoolExecutor) -> PendingRead:
        return lambda: {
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


def _shares(entries: list[TensorInfo]) -> list[list[TensorInfo]]:
    """For each thread, a run of the file's tensors of about the same size."""
    total, done = sum(entry.size for entry in entries), 0
    shares: list[list[TensorInfo]] = [[] for _ in range(max(1, min(THREADS, total // THREAD_BYTES)))]
    for entry in sorted(entries, key=lambda entry: entry.start):
        shares[done * len(shares) // (total + 1)].append(entry)
        done += entry.size
    return shares


def _computable(tensor: Tensor) -> Tensor:
    dtype = _computed_in(tensor.dtype)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)  # `to` releases the GIL even for no change


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    """Most operations fail on fp8, which bfloat16 holds exactly; Apple's GPUs have no float64."""
    if dtype.is_floating_point and dtype.itemsize == 1:
        return torch.bfloat16
    return torch.float32 if dtype == torch.float64 else dtype
