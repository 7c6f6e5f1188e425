"""Bringing the solver's results to the host while it goes on solving.

`Tensor.cpu` fills new pages from within the driver, which holds up the solver's own copies, and a model has a thousand
factors. So here they travel in a few large slabs, which threads fill from pinned memory.
"""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy
import torch
from torch import Tensor

from loragraft.solver.upload import CHUNK_BYTES

SLAB_BYTES = 64 << 20
"""Tensors are cut from blocks of this size, for which numpy asks Linux for huge pages."""
WAITING_SLABS = 4
"""The most that may be on the GPU while they wait for their copy. Each has a thread."""
ALIGNMENT = 64


class Downloader:
    """Copies an adapter's compressed factors from a CUDA or ROCm device, for `prepare_adapter`.

    It is a context manager. The tensors that `to_host` gives have their values once it has been left.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(WAITING_SLABS)
        self._waiting: deque[Future[None]] = deque()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._slab = numpy.empty(0, numpy.uint8)
        self._sources: list[Tensor] = []
        self._used = 0

    def __enter__(self) -> Downloader:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._pool:
            if error is None:
                self._send_slab()
                self._wait_until(0)

    def to_host(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda or not tensor.numel():
            return tensor.cpu()
        size, padding = tensor.nbytes, -tensor.nbytes % ALIGNMENT
        if self._used + size + padding > len(self._slab) or tensor.device != self._sources[0].device:
            self._send_slab()
            self._slab = numpy.empty(max(size + padding, SLAB_BYTES), numpy.uint8)
        source = tensor.contiguous().view(-1).view(torch.uint8)
        self._sources += [source, source.new_zeros(padding)] if padding else [source]
        start, self._used = self._used, self._used + size + padding
        return torch.from_numpy(self._slab[start : start + size]).view(tensor.dtype).view(tensor.shape)

    def _send_slab(self) -> None:
        if not self._sources:
            return
        self._wait_until(WAITING_SLABS - 1)
        source, pages = torch.cat(self._sources), self._slab[: self._used]
        self._sources, self._used = [], 0
        if source.device not in self._streams:
            self._streams[source.device] = torch.cuda.Stream(source.device)
        ready = torch.cuda.current_stream(source.device).record_event()
        self._waiting.append(self._pool.submit(_fill, pages, source, ready, self._streams[source.device]))

    def _wait_until(self, count: int) -> None:
        while len(self._waiting) > count:
            self._waiting.popleft().result()


def _fill(pages: numpy.ndarray, source: Tensor, ready: torch.cuda.Event, stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):  # on the solver's own, it would wait for the next batch and hold that up
        pinned = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        stream.wait_event(ready)
        for start in range(0, len(pages), CHUNK_BYTES):
            place = pages[start : start + CHUNK_BYTES]
            place[:] = pinned[: len(place)].copy_(source[start : start + CHUNK_BYTES]).numpy()
