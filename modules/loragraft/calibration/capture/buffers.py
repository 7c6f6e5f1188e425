"""The memory of the running sums: on the device where they arise while it has room, and on the host otherwise."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from loragraft.routes.residency import SPARE_BYTES
from loragraft.solver.free_memory import free_bytes

K = TypeVar("K", bound=Hashable)
DEVICE_BYTES = 430_000_000
"""The most that sums take on one GPU. FLUX.1's transformer needs 400 MB."""
SLAB_BYTES = 64_000_000
"""Buffers are cut from slabs of zeros, since each allocation holds up a step."""
CPU = torch.device("cpu")


class HostCopy:
    """A tensor being copied to the host, for whoever reads it later. From CUDA, starting it waits for nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to(CPU, non_blocking=tensor.is_cuda)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def arrived(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._tensor

    def unpin(self) -> None:
        """If it has arrived, move it to ordinary memory: the next copy can reuse the pinned buffer, slow to make."""
        if self._event is not None and self._event.query():
            self._tensor = self._tensor.clone()


def budget_on(device: torch.device) -> int:
    """How many bytes of sums a device may hold."""
    return DEVICE_BYTES if free_bytes(device) >= SPARE_BYTES + DEVICE_BYTES else 0


class SumBuffers(Generic[K]):
    """An accumulator's buffers: one vector of sums for each key and device, within each device's budget."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[K, torch.device], Tensor] = {}
        self._in_flight: deque[tuple[K, HostCopy]] = deque()
        self._budget: dict[torch.device, int] = {}
        self._slabs: dict[torch.device, Tensor] = {}  # the unused rest of each device's latest slab

    def has_room(self, device: torch.device, size: int = 1) -> bool:
        if device not in self._budget:
            self._budget[device] = budget_on(device)
        return device == CPU or self._budget[device] >= size

    def get(self, key: K, device: torch.device) -> Tensor | None:
        """The buffer that is kept there, to be added to in place."""
        return self._buffers.get((key, device))

    def allocate(self, key: K, device: torch.device, length: int) -> Tensor | None:
        """A buffer of zeros to keep there, if there is room."""
        span = -(-length // 128) * 128  # as aligned as a tensor of its own
        slab = self._slabs.get(device)
        if slab is None or slab.shape[0] < span:
            if not self.has_room(device, 4 * span):
                return None
            size = max(span, SLAB_BYTES // 4) if self._budget[device] > SLAB_BYTES else span
            with torch.inference_mode():
                slab = torch.zeros(size, dtype=torch.float32, device=device)
            self._budget[device] -= slab.nbytes
        self._slabs[device] = slab[span:]
        buffer = self._buffers[key, device] = slab[:length]
        return buffer

    def adopt(self, key: K, part: Tensor, often: bool) -> None:
        """Keep sums that were computed on a device with no buffer for the key.

        They become its buffer if they will be added to `often` and there is room. Otherwise they go to the host.
        """
        if part.device == CPU or (often and self.has_room(part.device, part.nbytes)):
            self._buffers[key, part.device] = part
            self._budget[part.device] = self._budget.get(part.device, 0) - part.nbytes
        else:
            self._in_flight.append((key, HostCopy(part)))
        while self._in_flight and self._in_flight[0][1].arrived():
            self._add_on_host(*self._in_flight.popleft())

    def evict(self, device: torch.device) -> None:
        """Memory ran out, or the model is offloaded: give the device's share back, and take none again."""
        self._budget[device] = 0
        self._slabs.pop(device, None)
        for key, place in list(self._buffers):
            if place == device != CPU:
                self._add_on_host(key, HostCopy(self._buffers.pop((key, place))))

    def snapshot(self) -> Iterator[tuple[K, Tensor]]:
        """Every key's sums, added up over all devices, on the host. It may be iterated on another thread.

        If sums are still being added to, one may be read a call ahead of its count, which a checkpoint can bear.
        """
        parts: dict[K, list[Tensor | HostCopy]] = {}
        for (key, _), buffer in list(self._buffers.items()):
            parts.setdefault(key, []).append(buffer)
        for key, transfer in list(self._in_flight):
            parts.setdefault(key, []).append(transfer)
        # Copies go on a stream of their own, so that they don't queue behind the model's next steps.
        streams = {device: torch.cuda.Stream(device) for device in self._budget if device.type == "cuda"}
        for device, stream in streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))
        return _fetched(parts, streams)

    def _add_on_host(self, key: K, transfer: HostCopy) -> None:
        buffer = self._buffers.get((key, CPU))
        if buffer is not None:
            buffer.add_(transfer.wait())
        else:
            self._buffers[key, CPU] = transfer.wait().clone()  # the pinned buffer goes back to its pool


def _fetched(
    parts: dict[K, list[Tensor | HostCopy]], streams: dict[torch.device, torch.cuda.Stream]
) -> Iterator[tuple[K, Tensor]]:
    def fetch(part: Tensor | HostCopy) -> Tensor:
        if isinstance(part, HostCopy):
            return part.wait()
        if not part.is_cuda:
            return part.to(CPU)
        # Not into pinned memory: making that holds up the model's launches.
        stream, fetched = streams[part.device], torch.empty_like(part, device=CPU)
        stream.record_event().synchronize()
        with torch.cuda.stream(stream):
            fetched.copy_(part, non_blocking=True)
        stream.record_event().synchronize()
        return fetched

    for key in list(parts):
        first, *others = map(fetch, parts.pop(key))
        yield key, sum(others, first)
