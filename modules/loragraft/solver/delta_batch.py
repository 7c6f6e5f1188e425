"""A batch of deltas of one form, multiplied with thin matrices without being built where that is cheaper."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.deltas import Dense, Hadamard, Kronecker, Term
from loragraft.solver.precision import bmm_float32
from loragraft.solver.problem import Problem
from loragraft.solver.upload import upload_stacked

TermSum = Sequence[Term]


class DeltaBatch(ABC):
    """A batch of deltas D (out, in), as subspace iteration sees them: by their products with thin matrices.

    It holds `size` of them: the given sums of terms, each without its `scale_of`, then padding.
    """

    @abstractmethod
    def __init__(self, sums: Sequence[TermSum], size: int, dtype: torch.dtype, device: torch.device) -> None: ...

    @staticmethod
    @abstractmethod
    def form(terms: TermSum) -> tuple[int, ...]:
        """The sizes, besides D's own, that must agree within a batch."""

    @staticmethod
    @abstractmethod
    def entries(problem: Problem) -> int:
        """How many numbers one matrix takes up in the batch, at the most."""

    @abstractmethod
    def times(self, x: Tensor) -> Tensor:
        """D·x: (size, in, k) to (size, out, k)."""

    @abstractmethod
    def transposed_times(self, x: Tensor, wide: bool = False) -> Tensor:
        """Dᵀ·x. `wide` leaves the sums unrounded, in float32."""

    @abstractmethod
    def column_energies(self) -> Tensor:
        """(size, in), in float32."""


class DenseBatch(DeltaBatch):
    """D as a whole matrix, for terms that have no smaller form."""

    def __init__(self, sums: Sequence[TermSum], size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.matrix = torch.empty((size, *sums[0][0].shape), dtype=dtype, device=device)
        self.matrix[len(sums) :] = 0
        for place, terms in zip(self.matrix, sums, strict=False):
            if len(terms) > 1:
                place.copy_(summed(terms, device))  # in float32, since terms may cancel
            else:
                place.copy_(terms[0].values if isinstance(terms[0], Dense) else terms[0].to(device).matrix(dtype))

    @staticmethod
    def form(terms: TermSum) -> tuple[int, ...]:
        return ()

    @staticmethod
    def entries(problem: Problem) -> int:
        return problem.shape[0] * problem.shape[1]

    def times(self, x: Tensor) -> Tensor:
        return torch.bmm(self.matrix, x)

    def transposed_times(self, x: Tensor, wide: bool = False) -> Tensor:
        return (bmm_float32 if wide else torch.bmm)(self.matrix.mT, x)

    def column_energies(self) -> Tensor:
        return _energies(self.matrix)


class FactorBatch(DeltaBatch):
    """D = up·down: low-rank terms side by side, or a Hadamard product with one rank for each pair of ranks."""

    def __init__(self, sums: Sequence[TermSum], size: int, dtype: torch.dtype, device: torch.device) -> None:
        def stack(tensors: Sequence[Tensor]) -> Tensor:
            return upload_stacked(tensors, device, size).to(dtype)

        if len(self.form(sums[0])) == 2:  # expanded for the whole batch at once, which saves a launch for each term
            terms: list[Any] = [terms[0] for terms in sums]
            ups = stack([term.first.up for term in terms]), stack([term.second.up for term in terms])
            downs = stack([term.first.down for term in terms]), stack([term.second.down for term in terms])
            self.up = (ups[0][:, :, :, None] * ups[1][:, :, None]).flatten(2)
            self.down = (downs[0][:, :, None] * downs[1][:, None]).flatten(1, 2)
            return
        (rows, cols), rank = sums[0][0].shape, self.form(sums[0])[0]
        self.up = torch.zeros((size, rows, rank), dtype=dtype, device=device)
        self.down = torch.zeros((size, rank, cols), dtype=dtype, device=device)
        for up, down, each in zip(self.up, self.down, sums, strict=False):
            start = 0
            for term in each:
                factors = term.scaled(1 / scale_of(each)).to(device).as_low_rank()
                up[:, start : start + factors.rank] = factors.up
                down[start : start + factors.rank] = factors.down.float() * factors.scale
                start += factors.rank

    @staticmethod
    def form(terms: TermSum) -> tuple[int, ...]:
        if len(terms) == 1 and isinstance(terms[0], Hadamard):
            return terms[0].first.rank, terms[0].second.rank
        return (sum(term.max_rank for term in terms),)

    @staticmethod
    def entries(problem: Problem) -> int:
        return problem.max_rank * (sum(problem.shape) + problem.max_rank)

    def times(self, x: Tensor) -> Tensor:
        return torch.bmm(self.up, torch.bmm(self.down, x))

    def transposed_times(self, x: Tensor, wide: bool = False) -> Tensor:
        return (bmm_float32 if wide else torch.bmm)(self.down.mT, torch.bmm(self.up.mT, x))

    def column_energies(self) -> Tensor:
        gram = torch.bmm(self.up.mT, self.up)
        pieces = self.down.split(2048, 2)  # bounds the temporary
        energies = [torch.bmm(gram, piece).mul_(piece).sum(1, dtype=torch.float32) for piece in pieces]
        return torch.cat(energies, 1).clamp_(min=0)  # where terms cancel, rounding may leave less


class KroneckerBatch(DeltaBatch):
    """D = w1 ⊗ w2. A product costs as much as with one row or column of D's blocks."""

    def __init__(self, sums: Sequence[TermSum], size: int, dtype: torch.dtype, device: torch.device) -> None:
        terms: list[Any] = [terms[0] for terms in sums]
        blocks = [term.w2 if isinstance(term.w2, Tensor) else term.w2.to(device).dense() for term in terms]
        self.w1 = upload_stacked([term.w1 for term in terms], device, size).to(dtype)
        w2 = upload_stacked(blocks, device, size).to(dtype)
        self._energies = (_energies(self.w1)[:, :, None] * _energies(w2)[:, None]).flatten(1)
        self.w2 = w2[:, None].expand(-1, self.w1.shape[2], -1, -1).flatten(0, 1)  # once for each column of w1

    @staticmethod
    def form(terms: TermSum) -> tuple[int, ...]:
        assert isinstance(terms[0], Kronecker)
        return tuple(terms[0].w1.shape)

    @staticmethod
    def entries(problem: Problem) -> int:
        return DenseBatch.entries(problem) // KroneckerBatch.form(problem.terms)[0]

    def times(self, x: Tensor) -> Tensor:
        size, _, width = x.shape
        blocks = torch.bmm(self.w2, x.reshape(len(self.w2), -1, width))
        return torch.bmm(self.w1, blocks.view(size, self.w1.shape[2], -1)).view(size, -1, width)

    def transposed_times(self, x: Tensor, wide: bool = False) -> Tensor:
        size, _, width = x.shape
        mixed = torch.bmm(self.w1.mT, x.reshape(size, self.w1.shape[1], -1)).view(len(self.w2), -1, width)
        return (bmm_float32 if wide else torch.bmm)(self.w2.mT, mixed).view(size, -1, width)

    def column_energies(self) -> Tensor:
        return self._energies


def cheapest_form(problem: Problem) -> type[DeltaBatch]:
    """A product costs one multiply-add for each entry held, so the smallest form is also the fastest."""
    kinds: list[type[DeltaBatch]] = [DenseBatch, FactorBatch]
    term, *others = problem.terms
    if not others and isinstance(term, Kronecker) and term.w1.shape[1] <= 4 * term.w1.shape[0]:
        kinds.append(KroneckerBatch)  # with a flatter w1, its intermediate result would dwarf the others
    return min(kinds, key=lambda kind: kind.entries(problem))


def scale_of(terms: TermSum) -> float:
    """The factor that a batch leaves out, so that it costs no pass over the matrix and rounds nothing."""
    return terms[0].scale if len(terms) == 1 else 1.0


def summed(terms: TermSum, device: torch.device) -> Tensor:
    """Σ terms, as a new float32 matrix."""
    total = torch.zeros(terms[0].shape, dtype=torch.float32, device=device)
    for term in terms:
        total.add_(term.to(device).matrix(torch.float32), alpha=term.scale)
    return total


def _energies(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack, dim=1, dtype=torch.float32).square()
