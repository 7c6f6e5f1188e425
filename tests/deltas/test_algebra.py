"""Every term, after any run of cuts, placements and gains, is the matrix that plain indexing gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loragraft.deltas import BlockDiagonal, Chain, Delta, Dense, Diagonal, Hadamard, Kronecker, LowRank, Relative

ROWS, COLS = 12, 8


def make(kind, noise):
    """A term, its matrix, and the weight that it refers to."""
    weight = noise(ROWS, COLS)
    a, b, c, d = noise(ROWS, 2), noise(2, COLS), noise(ROWS, 2), noise(2, COLS)
    w1, up, down = noise(3, 2), noise(4, 2), noise(2, 4)
    first, then, right, gains = noise(3, 4, 4), noise(2, 6, 6), noise(2, 4, 4), noise(ROWS)
    eye, size = torch.eye(ROWS), (ROWS, COLS)
    chained = (eye + torch.block_diag(*then)) @ (eye + torch.block_diag(*first)) - eye
    term, matrix = {
        "low-rank": (LowRank(a, b), a @ b),
        "dense": (Dense(a @ b + 1), a @ b + 1),
        "kronecker": (Kronecker(w1, up @ down), torch.kron(w1, up @ down)),
        "factored kronecker": (Kronecker(w1, LowRank(up, down)), torch.kron(w1, up @ down)),
        "hadamard": (Hadamard(LowRank(a, b), LowRank(c, d)), (a @ b) * (c @ d)),
        "gain": (Relative(size, left=Diagonal(gains)), gains[:, None] * weight),
        "input blocks": (Relative(size, right=BlockDiagonal(right)), weight @ torch.block_diag(*right)),
        "output blocks": (Relative(size, left=BlockDiagonal(first)), torch.block_diag(*first) @ weight),
        "butterfly": (Relative(size, left=Chain(BlockDiagonal(first), BlockDiagonal(then))), chained @ weight),
    }[kind]
    return term.scaled(0.5), matrix * 0.5, weight


KINDS = ["low-rank", "dense", "kronecker", "factored kronecker", "hadamard"]
KINDS += ["gain", "input blocks", "output blocks", "butterfly"]


def some_of(size):
    slices = st.integers(0, size - 1).flatmap(lambda a: st.integers(a + 1, size).map(lambda b: slice(a, b)))
    return st.none() | slices | st.permutations(range(size)).map(torch.tensor)


def spots_in(size):
    shifted = st.integers(0, 3).map(lambda start: (size + 3, slice(start, start + size)))
    scattered = st.permutations(range(size + 3)).map(lambda order: (size + 3, torch.tensor(order[:size])))
    return st.just((size, None)) | shifted | scattered


def at(rows, cols, shape):
    rows, cols = (torch.arange(n)[slice(None) if i is None else i] for i, n in zip((rows, cols), shape, strict=True))
    return rows[:, None], cols


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_operations_agree_with_the_dense_matrix(kind, data):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    term, matrix, weight = make(kind, noise)
    for step in data.draw(st.lists(st.sampled_from(["select", "place", "gain"]), max_size=3)):
        height, width = matrix.shape
        if step == "select":
            rows, cols = data.draw(some_of(height)), data.draw(some_of(width))
            (term,) = Delta((term,)).select(rows, cols, lambda weight=weight: weight).terms
            matrix, weight = (each[at(rows, cols, each.shape)] for each in (matrix, weight))
        elif step == "place":
            (height, rows), (width, cols) = data.draw(spots_in(height)), data.draw(spots_in(width))
            term = term.place((height, width), rows, cols)
            around, larger = torch.zeros(height, width), noise(height, width)
            around[at(rows, cols, around.shape)], larger[at(rows, cols, around.shape)] = matrix, weight
            matrix, weight = around, larger
        else:
            rows, cols = noise(height), noise(width)
            term, matrix = term.gained(rows, cols), rows[:, None] * matrix * cols

    assert term.shape == matrix.shape
    term = term.bind(lambda: weight)
    x, low_rank = noise(2, 3, matrix.shape[1]), term.as_low_rank()
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(term.dense(), matrix, **close)
    torch.testing.assert_close(term.apply(x), x @ matrix.T, **close)
    torch.testing.assert_close(term.transposed().dense(), matrix.T, **close)
    torch.testing.assert_close(low_rank.dense(), matrix, **close)
    assert low_rank.rank == term.max_rank
    torch.testing.assert_close(term.balanced().dense(), matrix, **close)
