"""All the adapters of one layer, and their copy on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loragraft.deltas import Delta, LowRank, Term
from loragraft.routes.graph_fetch import StackFetcher
from loragraft.routes.host_stack import HostStack
from loragraft.routes.placement import DepartureWatch, Placement
from loragraft.routes.residency import Residency
from loragraft.routes.strengths import Strengths
from loragraft.solver.precision import no_autocast
from loragraft.solver.upload import upload


def padded_rank(rank: int) -> int:
    """16, 32, then multiples of 64: few sizes, so that kernels and compiled graphs are reused."""
    return next((size for size in (0, 16, 32) if rank <= size), -(-rank // 64) * 64)


def stack_bytes(deltas: Sequence[Delta], dtype: torch.dtype) -> int:
    """What one layer's deltas take on a device, before a route adds anything of its own."""
    terms = [term for delta in deltas for term in delta.terms]
    low_rank = [term for term in terms if isinstance(term, LowRank)]
    joined = padded_rank(sum(term.rank for term in low_rank)) * sum(low_rank[0].shape) if low_rank else 0
    others = sum(term.nbytes(dtype) for term in terms if not isinstance(term, LowRank))
    return joined * dtype.itemsize + others + sum(4 * delta.bias.numel() for delta in deltas if delta.bias is not None)


@dataclass(frozen=True, eq=False)
class DeviceStack:
    """A stack's tensors on one device, in one dtype, as routes compute with them.

    The float32 vectors `ranks`, `weights` and `bias_weights` are views of the request's strengths.

    ΔW = up · diag(ranks) · down + Σ weights[i] · terms[i],  Δb = bias_weights · biases

    up (out, R) and down (R, in) join all low-rank terms, zero-padded to `padded_rank`; None without any.
    terms are the others. Their scale is 1: it is part of their weight. biases is (n, out) in float32, or None.
    """

    up: Tensor | None
    down: Tensor | None
    ranks: Tensor
    terms: tuple[Term, ...]
    weights: Tensor
    biases: Tensor | None
    bias_weights: Tensor

    def bias(self) -> Tensor | None:
        """Δb in float32."""
        return None if self.biases is None else (self.bias_weights[:, None] * self.biases).sum(0)

    def map(self, change: Callable[[Tensor], Tensor]) -> DeviceStack:
        """This stack with every tensor replaced, those in a subclass's fields too."""
        names = type(self).__match_args__  # torch 2.11 can't trace `vars` of a frozen dataclass
        return type(self)(*[_mapped(getattr(self, name), change) for name in names])

    @property
    def tensors(self) -> list[Tensor]:
        """In the order of `map`."""
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.map(note)
        return found

    def with_tensors(self, tensors: Sequence[Tensor]) -> DeviceStack:
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))

    def moved(self, device: torch.device, dtype: torch.dtype) -> DeviceStack:
        return DeviceStack(
            None if self.up is None else self.up.to(device, dtype),
            None if self.down is None else self.down.to(device, dtype),
            self.ranks.to(device),
            tuple(term.to(device, dtype) for term in self.terms),
            self.weights.to(device),
            None if self.biases is None else self.biases.to(device),
            self.bias_weights.to(device),
        )


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is tuple:
        return tuple(_mapped(each, change) for each in value)
    return value.map(change) if isinstance(value, Term) else value


class Residence(NamedTuple):
    """What a stack's loader consults to follow its layer."""

    request: Residency
    layer: Placement


class Stack:
    """What hosting hands a route: one layer's deltas in its own layout, each with its slot in the strengths.

    Its tensors are the host's, and stay so. Without a `residence`, its loader loads it at once and keeps it.
    """

    def __init__(
        self, deltas: Sequence[tuple[Delta, int]], strengths: Strengths, residence: Residence | None = None
    ) -> None:
        self.deltas = deltas
        self.strengths = strengths
        self.residence = residence
        terms = [(term, slot) for delta, slot in deltas for term in delta.terms]
        low_rank = [(term, slot) for term, slot in terms if isinstance(term, LowRank)]
        others = [(term, slot) for term, slot in terms if not isinstance(term, LowRank)]
        biases = [(delta.bias, slot) for delta, slot in deltas if delta.bias is not None]
        self.low_rank = [term for term, _ in low_rank]
        self.others = [term for term, _ in others]
        self.biases = [bias for bias, _ in biases]
        self.rank = padded_rank(sum(term.rank for term in self.low_rank))
        self._spans = (
            strengths.reserve([(slot, term.scale, term.rank) for term, slot in low_rank], self.rank),
            strengths.reserve([(slot, term.scale, 1) for term, slot in others]),
            strengths.reserve([(slot, 1.0, 1) for _, slot in biases]),
        )

    @property
    def tensors(self) -> list[Tensor]:
        """Those of its terms, in the order in which `load` uploads them."""
        factors = [term.up for term in self.low_rank] + [term.down for term in self.low_rank]
        return factors + [tensor for term in self.others for tensor in term.tensors]

    @torch.inference_mode(False)  # or a later change of strength could not write to the buffer
    def load(self, device: torch.device, dtype: torch.dtype) -> DeviceStack:
        ranks, weights, bias_weights = (self.strengths.view(span, device) for span in self._spans)
        send = upload if self.residence is None else self.residence.request.uploader.upload

        def moved(tensor: Tensor) -> Tensor:
            return send(tensor, device).to(dtype if tensor.is_floating_point() else tensor.dtype).contiguous()

        up = _joined([moved(term.up) for term in self.low_rank], 1, self.rank)
        down = _joined([moved(term.down) for term in self.low_rank], 0, self.rank)
        terms = tuple(term.with_scale(1.0).map(moved) for term in self.others)
        biases = torch.stack([bias.to(device, torch.float32) for bias in self.biases]) if self.biases else None
        return DeviceStack(up, down, ranks, terms, weights, biases, bias_weights)

    def originals(self, loaded: DeviceStack) -> list[tuple[Tensor, Tensor]]:
        """The tensors of what `load` gave that are mere copies, each with the adapter's own."""
        terms = list(zip(loaded.terms, self.others, strict=True))
        if loaded.up is not None and loaded.down is not None and self.low_rank[0].rank == self.rank:
            terms.append((LowRank(loaded.up, loaded.down), self.low_rank[0]))
        return [pair for copied, own in terms for pair in zip(copied.tensors, own.tensors, strict=True)]


def _joined(factors: list[Tensor], dim: int, rank: int) -> Tensor | None:
    if not factors:
        return None
    if missing := rank - sum(factor.shape[dim] for factor in factors):
        factors.append(factors[0].new_zeros((factors[0].shape[0], missing) if dim else (missing, factors[0].shape[1])))
    return torch.cat(factors, dim) if len(factors) > 1 else factors[0]


class StackLoader:
    """Gives an interceptor its `DeviceStack`, on the device and in the dtype of the layer's input.

    It is a plain attribute, never a parameter or buffer: offload hooks, fp8 casting and saving pass it by. So it
    follows the layer by itself, in one of two ways:

    - While the layer's weights stay on the device, so does the stack. It is released when they leave, and loaded again
      by the first call after they return.
    - Where they come for one call or one block, or the stack doesn't fit, each call gets a copy from a `HostStack`.

    `prepare` lets a route put the tensors into its own form. It runs at every load.
    """

    def __init__(
        self,
        stack: Stack,
        device: torch.device,
        dtype: torch.dtype,
        prepare: Callable[[DeviceStack], DeviceStack] | None = None,
    ) -> None:
        self.device = torch.empty(0, device=device).device  # as tensors report it: with its index
        self.dtype = dtype
        self._stack, self._prepare = stack, prepare
        self._kept: DeviceStack | None = None
        self._on_host: HostStack | None = None
        self._prefetched: tuple[list[Tensor], torch.Event] | None = None
        self._watch: DepartureWatch | None = None
        self._fetcher: StackFetcher | None = None
        if stack.residence is None:
            self._kept = self._loaded()
        else:
            stack.residence.request.add(self)

    @property
    def is_kept(self) -> bool:
        return self._kept is not None

    @property
    def uploads(self) -> list[tuple[Tensor, torch.device]]:
        """What a load sends where, in order."""
        return [(tensor, self.device) for tensor in self._stack.tensors]

    def on(self, device: torch.device, dtype: torch.dtype) -> DeviceStack:
        """The stack for this call. Don't keep it."""
        if self._fetcher is not None and torch.compiler.is_compiling():
            return self._fetcher.fetch(device, dtype)
        kept = self._kept
        if kept is not None:
            if device == self.device and dtype == self.dtype:
                return kept
            if torch.compiler.is_compiling():
                return kept.moved(device, dtype)
        return self._arrive(device, dtype)

    def settle(self) -> None:
        """As the request goes on: load the stack if its layer is on the device. If not, make sure that it can be."""
        self.release()
        if self._try_to_keep():
            self._fetcher = None
        elif self._fetcher is None:
            self._fetcher = StackFetcher(self, self._loaded())

    def release(self) -> None:
        self._kept = self._prefetched = self._watch = None

    def evict(self) -> None:
        """Let go of a kept stack while the request stays on."""
        if self._fetcher is None and self._kept is not None:
            self._fetcher = StackFetcher(self, self._kept)
        self._kept = None

    def start_copy(self, arrival: torch.Event) -> None:
        """Copy the stack over for the next call, which will wait for `arrival`."""
        residence = self._stack.residence
        if residence is None or self._on_host is None or self._prefetched is not None:
            return
        self._prefetched = self._on_host.copied(), arrival
        self._watch = residence.layer.watch(self.device, self.release)  # a step cache may skip the call

    def __deepcopy__(self, memo: dict[int, Any]) -> StackLoader:
        """A copy of a model belongs to no request, and its stacks stay where they last ran."""
        stack = copy(self._stack)
        stack.residence, stack.strengths = None, deepcopy(stack.strengths, memo)
        return StackLoader(stack, self.device, self.dtype, self._prepare)

    def _arrive(self, device: torch.device, dtype: torch.dtype) -> DeviceStack:
        if device != self.device or dtype != self.dtype:
            self.release()
            self._on_host = None
            self._fetcher = self._fetcher if dtype == self.dtype else None
            self.device, self.dtype = device, dtype
        residence = self._stack.residence
        if residence is None:
            self._kept = self._loaded()
        elif self._prefetched is not None or not self._try_to_keep():
            return self._copy_for_call(residence)
        assert self._kept is not None
        return self._kept

    def _try_to_keep(self) -> bool:
        assert self._stack.residence is not None
        request, layer = self._stack.residence
        if not layer.stays_on(self.device):
            return False
        if self._watch is None:  # also without room, since there may be some after the weights' next return
            self._watch = layer.watch(self.device, self._on_weights_leaving)
        size = stack_bytes([delta for delta, _ in self._stack.deltas], self.dtype)
        if not request.take_room(self.device, size, layer.is_offloaded(self.device)):
            return False
        with suppress(torch.OutOfMemoryError):
            self._kept = self._loaded()
        if self._kept is None:
            request.evict(self.device)
            return False
        self._on_host = None
        return True

    def _on_weights_leaving(self) -> None:
        assert self._stack.residence is not None
        self.evict()
        self.release()
        self._stack.residence.request.note_departure(self.device)

    def _copy_for_call(self, residence: Residence) -> DeviceStack:
        hook = residence.layer.prefetching_hook()
        if hook is not None:
            residence.request.prefetch_after(self, hook)
            if self._prefetched is None:
                residence.request.add_to_group(self, hook.group)
        if self._on_host is None:
            loaded = self._stack.load(self.device, self.dtype)
            prepared = self._prepared(loaded)
            self._fetcher = self._fetcher or StackFetcher(self, prepared)
            self._on_host = HostStack(prepared, self._stack.originals(loaded), residence.layer.is_pinned())
            return prepared
        if self._prefetched is None:
            buffers = self._on_host.copied()
        else:
            buffers, arrival = self._prefetched
            self.release()
            stream = torch.get_device_module(self.device).current_stream(self.device)
            stream.wait_event(arrival)
            for buffer in buffers:
                buffer.record_stream(stream)  # or the next prefetch could write over it while it is being read
        assert self._fetcher is not None
        return self._fetcher.outline.with_tensors(self._on_host.tensors(buffers))

    def _loaded(self) -> DeviceStack:
        return self._prepared(self._stack.load(self.device, self.dtype))

    def _prepared(self, loaded: DeviceStack) -> DeviceStack:
        if self._prepare is None:
            return loaded
        with torch.inference_mode(False), no_autocast():  # a load within a forward must give the bits of one outside
            return self._prepare(loaded)
