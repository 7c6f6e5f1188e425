"""Every strength of a request in one buffer per device, so that changing them touches no layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 4
"""Views start on 16 bytes, which kernels and compiled graphs assume."""


class Strengths:
    """The buffer from which all of a request's stacks read their strengths.

    Each entry is one slot's strength times a fixed factor. Reserve all entries, then `set`.
    """

    def __init__(self) -> None:
        self.values: Sequence[float] = ()
        self._runs: list[tuple[int, float, int]] = []
        self._size = 0
        self._layout: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._buffers: dict[torch.device, Tensor] = {}
        self._nothing: dict[torch.device, Tensor] = {}
        self._host = torch.empty(0)

    def reserve(self, runs: Sequence[tuple[int, float, int]], size: int = 0) -> slice:
        """Add (slot, factor, count) runs, and zeros up to `size` entries."""
        start, used = self._size, sum(count for _, _, count in runs)
        stop = start + max(size, used)
        self._size = -(-stop // ALIGNMENT) * ALIGNMENT
        self._runs += [*runs, (0, 0.0, self._size - start - used)]
        return slice(start, stop)

    def set(self, values: Sequence[float]) -> None:
        """Give every slot its strength."""
        if self._layout is None:
            runs = np.array(self._runs, dtype=np.float64).reshape(-1, 3)
            self._layout = runs[:, 0].astype(np.int64), runs[:, 1], runs[:, 2].astype(np.int64)
        slots, factors, counts = self._layout
        self.values = values
        self._host = torch.from_numpy((np.asarray(values or [0.0])[slots] * factors).astype(np.float32).repeat(counts))
        for buffer in self._buffers.values():
            buffer.copy_(self._host)

    def view(self, span: slice, device: torch.device) -> Tensor:
        """Float32 entries that follow every later `set`."""
        if device not in self._buffers:
            self._buffers[device] = self._host.to(device, copy=True)
            self._nothing[device] = torch.empty(0, device=device)
        return self._buffers[device][span].detach() if span.stop > span.start else self._nothing[device]
