"""Deltas and weightings that are hard in different ways, and float64 arithmetic to judge a solution by."""

import torch

from loragraft.deltas import Dense, Hadamard, Kronecker, LowRank, Weighting

CPU = torch.device("cpu")


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(*shape, generator=generator)


def with_spectrum(values, rows, cols, draw):
    left, right = torch.linalg.qr(draw(rows, len(values))).Q, torch.linalg.qr(draw(cols, len(values))).Q
    return (left * values) @ right.T


def delta(kind, rows, cols, seed=0):
    draw = noise(seed)

    def pair(rank, **options):
        return LowRank(draw(rows, rank), draw(rank, cols), **options)

    def kronecker(**options):
        return Kronecker(draw(4, 4), draw(rows // 4, cols // 4), **options)

    return {
        "loha": lambda: [Hadamard(pair(10), pair(10), scale=0.01)],
        "wide loha": lambda: [Hadamard(pair(24), pair(24), scale=-0.5)],
        "lokr": lambda: [kronecker(scale=0.25)],
        "factored lokr": lambda: [Kronecker(draw(4, 4), LowRank(draw(rows // 4, 20), draw(20, cols // 4)))],
        "gained lokr": lambda: [kronecker(scale=2.0).gained(draw(rows), draw(cols))],
        "flat": lambda: [Dense(draw(rows, cols))],
        "decaying": lambda: [Dense(with_spectrum(1 / torch.arange(1.0, 201), rows, cols, draw))],
        "ill-conditioned": lambda: [Dense(with_spectrum(torch.logspace(0, -7, 64), rows, cols, draw))],
        "stack": lambda: [pair(30, scale=0.5), pair(40, scale=-2.0)],
        "mixed": lambda: [pair(8, scale=0.3), kronecker(), Dense(draw(rows, cols), scale=0.1)],
    }[kind]()


def weighting(kind, cols, seed=0):
    draw = noise(seed + 1000)
    root = (draw(cols) * 0.7).exp()
    if kind == "none":
        return None
    if kind in ("outliers", "huge outliers"):
        root[5:9] *= 50 if kind == "outliers" else 1e4
    if kind == "dead":
        root[::2] = 0
    return Weighting(root, None if kind in ("rms", "dead") else draw(cols, 8) / torch.arange(1, 9))


def dense(terms):
    return sum(term.to("cpu").dense(torch.float64) for term in terms)


def weighted(matrix, weighting):
    if weighting is None:
        return matrix
    parts = [matrix * weighting.root.cpu().double()]
    return torch.cat(parts + ([] if weighting.basis is None else [matrix @ weighting.basis.cpu().double()]), 1)


def losses(problem, solution):
    """The share of the energy that the solution loses, and the least that any of its rank can lose."""
    whole = dense(problem.terms)
    seen = weighted(whole, problem.weighting)
    energies = torch.linalg.svdvals(seen).square()
    lost = weighted(whole - dense([solution.factors]), problem.weighting).square().sum()
    return float(lost / energies.sum()), float(energies[problem.rank :].sum() / energies.sum())
