"""Copying tensors from the host to a device, for the solver and for a request's stacks.

The driver moves ordinary memory through a buffer of its own, on one core, whatever the number of threads that ask. So
here several cores fill pinned memory, from which a GPU copies by itself.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy
import torch
from torch import Tensor

from loragraft.files.memory import bytes_of

PINNED_BYTES = range(1 << 20, 1 << 25)
"""For a lone tensor. Below these sizes pinned memory gains nothing; above, it costs too much, as torch keeps it."""
LEAST_CHUNK_BYTES, CHUNK_BYTES = 1 << 20, 8 << 20
THREADS = 8
"""So many chunks are filled ahead of their turn, and as many may wait for the GPU."""
_pool = ThreadPoolExecutor(THREADS, "loragraft-upload")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`. On CUDA and ROCm the copy is only queued, and the caller may drop or change `tensor`."""
    if not _is_staged(tensor, device) or tensor.is_pinned():
        return tensor.to(device)
    if tensor.nbytes in PINNED_BYTES:
        tensor = tensor.pin_memory()
        torch.cuda.current_stream(device).synchronize()  # the last such copy ends, so that its block can be used again
    return tensor.to(device, non_blocking=True)


def upload_stacked(tensors: Sequence[Tensor], device: torch.device, size: int) -> Tensor:
    """`torch.stack` on the device, with the last tensor repeated to make `size`."""
    first, count = tensors[0], len(tensors)
    if not all(_is_staged(tensor, device) and tensor.dtype == first.dtype for tensor in tensors):
        moved = [tensor.to(device) for tensor in tensors]
        return torch.stack(moved + moved[-1:] * (size - count))
    stacked = torch.empty((size, *first.shape), dtype=first.dtype, device=device)
    _PinnedBytes(tensors).read_into(stacked[:count])
    if count < size:
        stacked[count:] = stacked[count - 1]
    return stacked


class Uploader:
    """Does `upload` for many tensors. Told which will be asked for, and in what order, it pins them ahead of time."""

    def __init__(self, expected: Iterable[tuple[Tensor, torch.device]] = ()) -> None:
        self._expected = deque(tensor for tensor, device in expected if _is_staged(tensor, device))
        self._bytes = _PinnedBytes(list(self._expected))

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        if not (self._expected and self._expected[0] is tensor):
            return upload(tensor, device)
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        self._expected.popleft()
        self._bytes.read_into(copy)
        return copy


class _PinnedBytes:
    """Host tensors' bytes, end to end, to be read once into tensors on a GPU. Threads pin them a chunk at a time."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        share = -(-sum(tensor.nbytes for tensor in tensors) // THREADS)
        self._chunks = _pinned_chunks(tensors, min(max(share, LEAST_CHUNK_BYTES), CHUNK_BYTES))
        self._chunk: Tensor | None = None
        self._read = 0
        self._copying: deque[torch.cuda.Event] = deque()

    def read_into(self, tensor: Tensor) -> None:
        place, done, size = tensor.view(-1).view(torch.uint8), 0, tensor.nbytes
        while done < size:
            if self._chunk is None or self._read == self._chunk.nbytes:
                self._next_chunk(tensor.device)
            assert self._chunk is not None
            count = min(size - done, self._chunk.nbytes - self._read)
            place[done : done + count].copy_(self._chunk[self._read : self._read + count], non_blocking=True)
            done, self._read = done + count, self._read + count

    def _next_chunk(self, device: torch.device) -> None:
        """torch reuses a pinned block once its copies have ended. Without the wait it might pin the whole request."""
        if self._chunk is not None:
            self._copying.append(torch.cuda.current_stream(device).record_event())
        if len(self._copying) > THREADS:
            self._copying.popleft().synchronize()
        self._chunk, self._read = next(self._chunks), 0


def _pinned_chunks(tensors: Sequence[Tensor], size: int) -> Iterator[Tensor]:
    filling: deque[Future[Tensor]] = deque()
    for pieces in _cut(tensors, size):
        pinned = torch.empty(sum(map(len, pieces)), dtype=torch.uint8, device="cpu", pin_memory=True)
        filling.append(_pool.submit(_filled, pinned, pieces))
        if len(filling) == THREADS:
            yield filling.popleft().result()
    while filling:
        yield filling.popleft().result()


def _cut(tensors: Sequence[Tensor], size: int) -> Iterator[list[numpy.ndarray]]:
    """The tensors' bytes, in lists of pieces that come to `size`. The last list may have less."""
    pieces: list[numpy.ndarray] = []
    room = size
    for tensor in tensors:
        rest = bytes_of(tensor.contiguous())
        while len(rest) >= room:
            yield [*pieces, rest[:room]]
            rest, pieces, room = rest[room:], [], size
        pieces.append(rest)
        room -= len(rest)
    if room < size:
        yield pieces


def _filled(pinned: Tensor, pieces: list[numpy.ndarray]) -> Tensor:
    numpy.concatenate(pieces, out=bytes_of(pinned))  # on this thread alone, where torch would wait for every core
    return pinned


def _is_staged(tensor: Tensor, device: torch.device) -> bool:
    return device.type == "cuda" and tensor.is_cpu and tensor.numel() > 0
