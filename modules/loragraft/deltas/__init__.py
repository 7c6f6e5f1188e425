"""One algebra for every adapter family: W' = W + Σ strength · term. It knows neither files nor quantizers."""

from loragraft.deltas.axis import Axis, Index
from loragraft.deltas.delta import Delta
from loragraft.deltas.factored import Dense, Hadamard, Kronecker
from loragraft.deltas.relative import BlockDiagonal, Chain, Diagonal, MixesParts, Relative
from loragraft.deltas.site import Component, Site
from loragraft.deltas.term import Framed, LowRank, Term
from loragraft.deltas.weighting import SketchWeighting, Weighting

__all__ = [
    "Axis",
    "BlockDiagonal",
    "Chain",
    "Component",
    "Delta",
    "Dense",
    "Diagonal",
    "Framed",
    "Hadamard",
    "Index",
    "Kronecker",
    "LowRank",
    "MixesParts",
    "Relative",
    "Site",
    "SketchWeighting",
    "Term",
    "Weighting",
]
