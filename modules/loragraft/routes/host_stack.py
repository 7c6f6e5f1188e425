"""The host's copy of a stack that is brought to the device for every call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from loragraft.routes.stack import DeviceStack


class _StorageView(NamedTuple):
    """Where a tensor lies in one of a `HostStack`'s buffers."""

    buffer: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int | torch.SymInt


class HostStack:
    """A device stack as its route prepared it, resting in RAM. Its loader copies it over, and prepares nothing again.

    Each storage is one buffer, so views stay views, and strengths stay on the device, where they follow the request.

    originals: pairs of a tensor of `loaded` and the adapter's own that it is a copy of. Those need no second copy.
    pinned: for copies on a stream, which from ordinary memory would hold up the caller.
    """

    def __init__(self, loaded: DeviceStack, originals: Sequence[tuple[Tensor, Tensor]], pinned: bool) -> None:
        self._device = loaded.ranks.device
        self._buffers: list[tuple[Tensor, torch.dtype]] = []
        self._views: list[_StorageView | Tensor] = []
        strengths = {id(tensor) for tensor in (loaded.ranks, loaded.weights, loaded.bias_weights)}
        known = {id(tensor): original for tensor, original in originals}
        numbers: dict[tuple[int, torch.dtype], int] = {}
        for tensor in loaded.tensors:
            if id(tensor) in strengths:
                self._views.append(tensor)
            elif id(tensor) in known:
                number = self._add(known[id(tensor)].contiguous(), tensor.dtype, pinned)
                self._views.append(_StorageView(number, tensor.shape, tensor.stride(), 0))
            else:
                storage = tensor.untyped_storage()
                key = storage.data_ptr(), tensor.dtype
                if key not in numbers:
                    whole = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
                    numbers[key] = self._add(whole.cpu(), tensor.dtype, pinned)
                self._views.append(_StorageView(numbers[key], tensor.shape, tensor.stride(), tensor.storage_offset()))

    def copied(self) -> list[Tensor]:
        """Its buffers on the device, copied on the current stream."""
        queued = self._device.type == "cuda"  # where a copy from pageable memory is safe without waiting for it
        copies = [(buffer.to(self._device, non_blocking=queued), dtype) for buffer, dtype in self._buffers]
        return [copy if copy.dtype == dtype else copy.to(dtype) for copy, dtype in copies]

    def tensors(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """The stack's tensors, in their order, as views of what `copied` gave."""
        return [view if isinstance(view, Tensor) else _viewed(buffers[view.buffer], view) for view in self._views]

    def _add(self, buffer: Tensor, dtype: torch.dtype, pinned: bool) -> int:
        self._buffers.append((buffer.to(dtype).pin_memory() if pinned else buffer, dtype))
        return len(self._buffers) - 1


def _viewed(buffer: Tensor, view: _StorageView) -> Tensor:
    if buffer.ndim > 1:  # one of the adapter's own tensors, and not a whole storage
        return buffer
    return buffer.as_strided(view.shape, view.strides, buffer.storage_offset() + view.offset)
