"""Bringing the solver's results to the host while it goes on solving.

`Tensor.cpu` spends most of its time on the first touch of each new page, on one thread, within the driver. So here
several threads touch the pages first, and the driver only copies.
"""

from __future__ import annotations

import mmap
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy
import torch
from torch import Tensor

THREADS = 8
SLAB_BYTES = 64 << 20
"""Tensors are cut from blocks of this size, for which numpy asks Linux for huge pages."""
WAITING_BYTES = 256 << 20
"""The most that results may hold of the GPU while they wait for their copy."""
ALIGNMENT = 64


class Downloader:
    """Copies an adapter's compressed factors from a CUDA or ROCm device, for `prepare_adapter`.

    It is a context manager. The tensors that `to_host` gives have their values once it has been left.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS)
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._waiting_bytes = 0
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._slab = numpy.empty(0, numpy.uint8)

    def __enter__(self) -> Downloader:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown(cancel_futures=error is not None)
        if error is None:
            self._wait_until(0)

    def to_host(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda or not tensor.numel():
            return tensor.cpu()
        if tensor.device not in self._streams:
            self._streams[tensor.device] = torch.cuda.Stream(tensor.device)
        pages = self._allocate(tensor.nbytes)
        copy = torch.from_numpy(pages).view(tensor.dtype).view(tensor.shape)
        source = tensor.contiguous()
        ready = torch.cuda.current_stream(tensor.device).record_event()
        future = self._pool.submit(_fill, pages, copy, source, ready, self._streams[tensor.device])
        self._waiting.append((future, tensor.nbytes))
        self._waiting_bytes += tensor.nbytes
        self._wait_until(WAITING_BYTES)
        return copy

    def _allocate(self, size: int) -> numpy.ndarray:
        if len(self._slab) < size:
            self._slab = numpy.empty(max(size, SLAB_BYTES), numpy.uint8)
        pages, self._slab = self._slab[:size], self._slab[-(-size // ALIGNMENT) * ALIGNMENT :]
        return pages

    def _wait_until(self, size: int) -> None:
        while self._waiting_bytes > size:
            future, copied = self._waiting.popleft()
            future.result()
            self._waiting_bytes -= copied


def _fill(
    pages: numpy.ndarray, copy: Tensor, source: Tensor, ready: torch.cuda.Event, stream: torch.cuda.Stream
) -> None:
    pages[:: mmap.PAGESIZE].fill(0)
    with torch.cuda.stream(stream):  # on the solver's own, it would wait for the next batch and hold that up
        stream.wait_event(ready)
        copy.copy_(source)
