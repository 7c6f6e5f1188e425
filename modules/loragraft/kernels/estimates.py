"""What work on the weight costs, from shapes alone. The unit is one multiply-add per element of the weight.

The constants suit a consumer card, which does about 60 multiply-adds in the time that it moves a byte.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from loragraft.deltas import Hadamard, LowRank, Term
from loragraft.kernels.packing import TermKind, has_runs, kind_of, unframed

BYTE = 60
WEIGHT_PASS = 5 * BYTE
"""Reading the codes, then writing the dense weight and reading it back. Every call pays it, adapted or not."""
HIDDEN = 64
"""This much arithmetic hides behind that traffic."""
TILE_PASS = 32
"""The element-wise work of a term that is not part of the joined low-rank product."""
TOKENS = 4096
"""What a layer is taken to see, unless its name says that it reads one vector per image."""
VECTOR_TOKENS = 2
"""For one vector or a CFG pair, decoding the weight once for each costs less than writing it out."""

_ONE_TOKEN = re.compile(
    r"(^|\.)(norm\w*\.linear|\w*_mod\.\w+|\w*modulation\w*|time\w*_(embed\w*|proj)|t_embedder)(\.|$)", re.IGNORECASE
)


def expected_tokens(name: str) -> int:
    return 1 if _ONE_TOKEN.search(name) else TOKENS


def beside_work(rank: int, size: tuple[int, int], tokens: int) -> float:
    """A low-rank branch: two thin products, which read the input and the factors, and rewrite the output."""
    rows, columns = size
    moved = 2 * (tokens * (columns + 2 * rows) + rank * (rows + columns))
    return (tokens * rank * (rows + columns) + BYTE * moved) / (rows * columns)


def cheaper_beside(rank: int, size: tuple[int, int], tokens: int) -> bool:
    """Whether so few tokens meet so many ranks that a branch does less than the kernel would."""
    return rank > HIDDEN and beside_work(rank, size, tokens) < rank - HIDDEN


def weight_work(terms: Sequence[Term], rank: int) -> int:
    """The kernel's, for the terms that are not low-rank and a joined low-rank product of `rank`."""
    return max(0, rank + sum(_work(term) for term in terms if not isinstance(term, LowRank)) - HIDDEN)


def _work(term: Term) -> int:
    if isinstance(term, Hadamard):
        return TILE_PASS + 2 * max(term.first.rank, term.second.rank)
    if kind_of(term) is TermKind.GAIN:
        return TILE_PASS // 2
    w2 = unframed(term)[0].w2
    return TILE_PASS * (1 if has_runs(term) else 4) + (w2.rank if isinstance(w2, LowRank) else 0)
