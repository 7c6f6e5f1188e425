"""Each captured layer's input: how it is read as rows, and which layers are given the same one."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from loragraft.routes.layer import InputView, Layer


SAMPLE_TOKENS = 128
"""A large picture counts as one sample for so many of its tokens."""
SAME_TENSOR_CALLS = 2
"""An automatic capture takes this many calls to find out which layers are given one tensor."""
SAME_VALUE_FORWARDS = 4
"""After this many forwards it compares small inputs by value: two timesteps of true CFG, less one copy in flight."""


def view_of(layer: Layer) -> InputView | None:
    """Where to read the layer's input. None for an embedding or a transposed convolution, which take no weighting."""
    return layer.input_view() if layer.op in ("linear", "conv") else None


class LayerInput:
    """What a capture knows of one layer's input; called `source` throughout. It holds no module."""

    def __init__(self, layer: Layer, key: str, derive: Callable[[Tensor], Tensor] | None) -> None:
        self.key, self.component, self.width = key, layer.component, layer.size[1]
        self.reader = PatchRows(layer.module) if layer.op == "conv" else TokenRows()
        self.derive = derive
        self.shareable = layer.op == "linear" and derive is None
        self.calls = self.samples = 0
        self.missed = 0  # forwards that went by while its hook was off
        self.rate = 1.0  # the fraction of its calls that are sampled
        self.shares_with: LayerInput | None = None  # the layer that is measured in its stead
        self.counted = True  # whether its calls are used to count its denoiser's forwards
        self.compiled = False  # whether its latest call came from a compiled graph
        self.overwritten = False  # whether its input has been changed in place after its call
        self._last: tuple[weakref.ref[Tensor], int] | None = None

    def rows(self, x: Tensor, stride: int, phase: int) -> Tensor:
        rows = self.reader.take(x, stride, phase)
        self.samples += samples_in(rows.shape[0], self.reader.items(x))
        if self.derive is not None:
            rows = self.derive(rows)
        return rows if rows.shape[1] == self.width else rows[:, : self.width]  # a control LoRA widens the input

    def remember(self, x: Tensor) -> None:
        self._last = weakref.ref(x), version_of(x)

    def same_tensor_as(self, other: LayerInput, x: Tensor) -> bool:
        """Whether `other` has just been given this very tensor, and as often as this layer."""
        if other._last is None or other._last[0]() is not x or other._last[1] != version_of(x):
            return False
        return other is not self and other.calls == self.calls and other.width == self.width


def samples_in(rows: int, items: int) -> int:
    """How many independent samples so many rows, from a batch of so many items, count as."""
    items = min(items, rows)
    return items * max(1, rows // (items * SAMPLE_TOKENS))


def version_of(x: Tensor) -> int:
    """A counter that moves when the tensor is changed in place. Inference tensors have none, and count as unchanged."""
    return 0 if x.is_inference() else x._version


class TokenRows:
    """Reads a linear layer's input (..., channels) as rows, one for each token."""

    def items(self, x: Tensor) -> int:
        """The size of the batch."""
        return x.shape[0] if x.ndim > 1 else 1

    def count(self, x: Tensor) -> int:
        return math.prod(x.shape[:-1])

    def take(self, x: Tensor, stride: int, phase: int) -> Tensor:
        """About every `stride`-th row, from a start that `phase` moves. A view wherever the layout allows."""
        if x.ndim > 2 and x.shape[-2] >= 4 * stride:  # slicing first keeps a copy small, and every batch item in
            return (x if stride == 1 else x[..., phase % stride :: stride, :]).reshape(-1, x.shape[-1])
        return x.reshape(-1, x.shape[-1])[phase % stride :: stride]


class PatchRows(TokenRows):
    """Reads a convolution's input as rows, one for each window and group: all groups share one statistic."""

    def __init__(self, module: Any) -> None:
        self.kernel, self.strides, self.dilation = module.kernel_size, module.stride, module.dilation
        self.groups = module.groups
        self.padding = tuple(module._reversed_padding_repeated_twice)
        self.mode = "constant" if module.padding_mode == "zeros" else module.padding_mode

    def items(self, x: Tensor) -> int:
        return len(x) if x.ndim > len(self.kernel) + 1 else 1

    def count(self, x: Tensor) -> int:
        dims = len(self.kernel)
        return max(1, x.numel() // x.shape[-dims - 1] * self.groups // math.prod(self.strides))

    def take(self, x: Tensor, stride: int, phase: int) -> Tensor:
        dims = len(self.kernel)
        windows = x.reshape(-1, *x.shape[-dims - 1 :])
        if any(self.padding):
            windows = functional.pad(windows, self.padding, self.mode)
        for axis, (size, step, gap) in enumerate(zip(self.kernel, self.strides, self.dilation, strict=True), 2):
            windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
        for axis in range(2, 2 + dims):  # thin the positions evenly, before anything is copied
            skip = min(windows.shape[axis], math.ceil(stride ** (1 / (2 + dims - axis))))
            windows = windows[(slice(None),) * axis + (slice(phase % skip, None, skip),)]
            stride, phase = -(-stride // skip), phase // skip
        rows = windows.movedim(1, 1 + dims).reshape(-1, windows.shape[1] // self.groups * math.prod(self.kernel))
        return rows[phase % stride :: stride]


class SharedTensorFinder:
    """Tells a capture which layers are given the very same tensor, as q, k and v are."""

    def __init__(self) -> None:
        self._first_readers: dict[int, LayerInput] = {}

    def is_shared(self, source: LayerInput, x: Tensor) -> bool:
        """Whether another layer has been given the same tensor on every call so far. Sets `shares_with`."""
        # A compiled graph reuses its buffers, so identity means nothing there.
        if source.compiled or not source.shareable:
            source.shares_with = None
            return False
        if source.calls == 1:
            first = self._first_readers.get(id(x))
            if first is not None and first.component == source.component:
                source.shares_with = first
        if source.shares_with is not None and source.same_tensor_as(source.shares_with, x):
            return True
        source.shares_with = None
        source.remember(x)
        if source.calls == 1:
            self._first_readers[id(x)] = source
        return False


def share_equal_inputs(sources: Iterable[LayerInput], inputs: Mapping[LayerInput, list[bytes]]) -> list[LayerInput]:
    """Set `shares_with` where small inputs are equal bit for bit, and return those layers.

    Each block computes its modulation's input anew, so these are equal without being one tensor. `inputs` has each
    call's bytes, empty if they are not known yet. Inputs that have never changed prove nothing:
    a timestep and a guidance of 1 look alike at first.
    """
    groups: dict[tuple[str, int, tuple[bytes, ...]], list[LayerInput]] = defaultdict(list)
    for source, calls in inputs.items():
        if source.shares_with is None and len(calls) == source.calls and len(set(calls) - {b""}) > 1:
            groups[source.component, source.width, tuple(calls)].append(source)
    measured_by = {other: first for first, *others in groups.values() for other in others}
    for source in sources:
        source.shares_with = measured_by.get(source.shares_with or source, source.shares_with)
    return list(measured_by)
