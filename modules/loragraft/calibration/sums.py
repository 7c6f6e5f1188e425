"""Running sums, kept on the device where they arise while it has room, and on the host otherwise."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

K = TypeVar("K", bound=Hashable)
DEVICE_BYTES = 430_000_000
"""The most that sums take on one GPU. FLUX.1's transformer needs 400 MB."""
SPARE_BYTES = 2 * 2**30
"""With less than this free, a GPU holds no sums."""
SLAB_BYTES = 64_000_000
"""Totals are cut from slabs of zeros, since each allocation holds up a step."""
CPU = torch.device("cpu")


class Transfer:
    """A tensor on its way to the host. From a CUDA device, starting it waits for nothing."""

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
        """For one that is kept: if it has arrived, the next can have its pinned buffer, which is slow to make."""
        if self._event is not None and self._event.query():
            self._tensor = self._tensor.clone()


def room_on(device: torch.device) -> int:
    """How many bytes of sums a device may hold."""
    if device.type != "cuda":
        return DEVICE_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return DEVICE_BYTES if torch.cuda.mem_get_info(device)[0] + cached >= SPARE_BYTES else 0


class Sums(Generic[K]):
    """One total for each key and device."""

    def __init__(self) -> None:
        self._totals: dict[tuple[K, torch.device], Tensor] = {}
        self._arriving: deque[tuple[K, Transfer]] = deque()
        self._room: dict[torch.device, int] = {}
        self._slabs: dict[torch.device, Tensor] = {}  # what is left of the latest

    def has_room(self, device: torch.device, size: int = 1) -> bool:
        if device not in self._room:
            self._room[device] = room_on(device)
        return device == CPU or self._room[device] >= size

    def on(self, key: K, device: torch.device) -> Tensor | None:
        """The total that is kept there, to be added to in place."""
        return self._totals.get((key, device))

    def begin(self, key: K, device: torch.device, length: int) -> Tensor | None:
        """A total of zeros to keep there, if there is room."""
        span = -(-length // 128) * 128  # as aligned as a tensor of its own
        if (slab := self._slabs.get(device)) is None or slab.shape[0] < span:
            if not self.has_room(device, 4 * span):
                return None
            size = max(span, SLAB_BYTES // 4) if self._room[device] > SLAB_BYTES else span
            with torch.inference_mode():
                slab = torch.zeros(size, dtype=torch.float32, device=device)
            self._room[device] -= slab.nbytes
        self._slabs[device] = slab[span:]
        total = self._totals[key, device] = slab[:length]
        return total

    def take(self, key: K, part: Tensor, often: bool) -> None:
        """`part`, from a device that has no total for the key, becomes ours.

        Sums that aren't added to `often` don't deserve a GPU's memory.
        """
        if part.device == CPU or (often and self.has_room(part.device, part.nbytes)):
            self._totals[key, part.device] = part
            self._room[part.device] = self._room.get(part.device, 0) - part.nbytes
        else:
            self._arriving.append((key, Transfer(part)))
        while self._arriving and self._arriving[0][1].arrived():
            self._land(*self._arriving.popleft())

    def vacate(self, device: torch.device) -> None:
        """Memory ran out: give the device's share back, and take none again."""
        self._room[device] = 0
        self._slabs.pop(device, None)
        for key, place in list(self._totals):
            if place == device != CPU:
                self._land(key, Transfer(self._totals.pop((key, place))))

    def snapshot(self) -> Iterator[tuple[K, Tensor]]:
        """Every key's total over all devices, on the host. It may be iterated on another thread.

        If sums are still being added to, one may be read a visit ahead of its count, which a checkpoint can bear.
        """
        parts: dict[K, list[Tensor | Transfer]] = {}
        for (key, _), total in list(self._totals.items()):
            parts.setdefault(key, []).append(total)
        for key, transfer in list(self._arriving):
            parts.setdefault(key, []).append(transfer)
        # Copies go on a stream of their own, so that they don't queue behind the model's next steps.
        streams = {device: torch.cuda.Stream(device) for device in self._room if device.type == "cuda"}
        for device, stream in streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))
        return _fetched(parts, streams)

    def _land(self, key: K, transfer: Transfer) -> None:
        if (total := self._totals.get((key, CPU))) is not None:
            total.add_(transfer.wait())
        else:
            self._totals[key, CPU] = transfer.wait().clone()  # the pinned buffer goes back to its pool


def _fetched(
    parts: dict[K, list[Tensor | Transfer]], streams: dict[torch.device, torch.cuda.Stream]
) -> Iterator[tuple[K, Tensor]]:
    def fetch(part: Tensor | Transfer) -> Tensor:
        if isinstance(part, Transfer):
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
