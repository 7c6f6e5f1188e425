"""All the adapters of one layer, and their copy on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loragraft.deltas import Delta, LowRank, Term
from loragraft.routes.strengths import Strengths


def padded_rank(rank: int) -> int:
    """16, 32, then multiples of 64: few sizes, so that kernels and compiled graphs are reused."""
    return next((size for size in (0, 16, 32) if rank <= size), -(-rank // 64) * 64)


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


class Stack:
    """What hosting hands a route: one layer's deltas in its own layout, each with its slot in the strengths."""

    def __init__(self, deltas: Sequence[tuple[Delta, int]], strengths: Strengths) -> None:
        self.deltas = deltas
        self.strengths = strengths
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

    def load(self, device: torch.device, dtype: torch.dtype) -> DeviceStack:
        ranks, weights, bias_weights = (self.strengths.view(span, device) for span in self._spans)
        up = _joined([term.up for term in self.low_rank], 1, self.rank, device, dtype)
        down = _joined([term.down for term in self.low_rank], 0, self.rank, device, dtype)
        terms = tuple(term.with_scale(1.0).to(device, dtype).map(Tensor.contiguous) for term in self.others)
        biases = torch.stack([bias.to(device, torch.float32) for bias in self.biases]) if self.biases else None
        return DeviceStack(up, down, ranks, terms, weights, biases, bias_weights)


def _joined(factors: list[Tensor], dim: int, rank: int, device: torch.device, dtype: torch.dtype) -> Tensor | None:
    if not factors:
        return None
    queued = device.type == "cuda"  # where a copy from pageable memory is safe without waiting for it
    factors = [factor.to(device, non_blocking=queued).to(dtype) for factor in factors]
    if missing := rank - sum(factor.shape[dim] for factor in factors):
        factors.append(factors[0].new_zeros((factors[0].shape[0], missing) if dim else (missing, factors[0].shape[1])))
    return torch.cat(factors, dim) if len(factors) > 1 else factors[0].contiguous()


class StackLoader:
    """Keeps an interceptor's `DeviceStack` on the device and in the dtype of the layer's input.

    It is a plain attribute, never a parameter or buffer: offload hooks, fp8 casting and saving pass it by.
    `prepare` lets a route put the tensors into its own form, once per move.
    """

    def __init__(
        self,
        stack: Stack,
        device: torch.device,
        dtype: torch.dtype,
        prepare: Callable[[DeviceStack], DeviceStack] | None = None,
    ) -> None:
        self._stack = stack
        self._prepare = prepare
        self._load(device, dtype)

    def on(self, device: torch.device, dtype: torch.dtype) -> DeviceStack:
        if device != self.device or dtype != self.dtype:
            if torch.compiler.is_compiling():
                return self.loaded.moved(device, dtype)
            self._load(device, dtype)
        return self.loaded

    def _load(self, device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):  # or a later change of strength could not write to the buffer
            loaded = self._stack.load(device, dtype)
            self.loaded = loaded if self._prepare is None else self._prepare(loaded)
        self.device, self.dtype = self.loaded.ranks.device, dtype
