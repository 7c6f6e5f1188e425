"""Image distance by method, rank and bit width, on the built-in model, for prompts that calibration did not see.

python benchmarks/pictures.py --plot docs/images/pictures.png
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from loragraft import demo
from loragraft.demo.comparison import Comparison, calibration_prompts, distances

METHODS = {
    "plain SVD": {"calibration": "off", "route": "fold"},
    "RMS": {"calibration": "rms", "route": "fold"},
    "covariance": {"calibration": "covariance", "route": "fold"},
    "covariance, 8-bit": {"calibration": "covariance", "route": "branch"},  # twice the rank in the same memory
}
PHRASINGS = ("{}", "the {}", "a picture of a {}", "a cute {}, detailed")
COLOURS = {
    "requantized": "tab:red",
    "plain SVD": "tab:orange",
    "RMS": "tab:green",
    "covariance": "tab:blue",
    "covariance, 8-bit": "tab:purple",
}


@dataclass(frozen=True)
class Result:
    """`distances` has one value per picture. A method without a rank has rank 0."""

    bits: int
    method: str
    rank: int
    distances: Tensor

    def quartiles(self) -> list[float]:
        return self.distances.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()


def unseen_prompts(count: int) -> list[str]:
    """Calibration saw none of these subjects."""
    seen = calibration_prompts()
    names = [name for name in demo.names() if f"a {name}" not in seen]
    rng = random.Random(0)
    return [rng.choice(PHRASINGS).format(name) for name in rng.sample(names, count)]


def measure(comparison: Comparison, bits: int, ranks: list[int], adapter: Path, strength: float) -> Iterator[Result]:
    target, _ = comparison.hosted(adapter, strength, mode="exact")

    def result(method: str, rank: int, pictures: Tensor) -> Result:
        return Result(bits, method, rank, distances(pictures, target))

    yield result("no adapter", 0, comparison.hosted(None)[0])
    yield result("requantized", 0, comparison.requantized(adapter, strength))
    yield result("requantized stochastically", 0, comparison.requantized(adapter, strength, stochastic=True))
    for rank in ranks:
        for method, settings in METHODS.items():
            pictures, _ = comparison.hosted(adapter, strength, mode="svd", rank=rank, **settings)
            yield result(method, rank, pictures)
    yield result("default", 0, comparison.hosted(adapter, strength)[0])


def table(results: list[Result]) -> str:
    widths = list(dict.fromkeys(result.bits for result in results))
    rows: dict[tuple[str, int], list[str]] = {}
    for result in results:
        low, median, high = result.quartiles()
        rows.setdefault((result.method, result.rank), []).append(f"{median:.1f} ({low:.1f}-{high:.1f})")
    lines = [["Method", "Rank", *(f"{bits} bits" for bits in widths)], ["---"] * (2 + len(widths))]
    lines += [[method, str(rank or ""), *cells] for (method, rank), cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def wins(results: list[Result]) -> str:
    """Picture by picture, which the quartiles hide."""
    by_key = {(result.bits, result.method, result.rank): result.distances for result in results}
    lines = []
    for worse, better in pairwise(METHODS):
        pairs = [(each, by_key[bits, worse, rank]) for (bits, method, rank), each in by_key.items() if method == better]
        if not pairs:
            continue
        nearer = torch.cat([ours < theirs for ours, theirs in pairs])
        lines.append(f"{better} is nearer than {worse} in {nearer.sum()} of {len(nearer)} pictures")
    return "\n".join(lines)


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    widths = list(dict.fromkeys(result.bits for result in results))
    ranks = sorted({result.rank for result in results} - {0})
    figure = Figure(figsize=(2.8 * len(widths) + 0.6, 3.6), layout="constrained")
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False)[0]
    for panel, bits in zip(panels, widths, strict=True):
        for method, colour in COLOURS.items():
            points = [result.quartiles() for result in results if (result.bits, result.method) == (bits, method)]
            flat = method == "requantized"
            low, median, high = zip(*points * (len(ranks) if flat else 1), strict=True)
            panel.plot(ranks, median, "--" if flat else "o-", color=colour, label=method)
            panel.fill_between(ranks, low, high, color=colour, alpha=0.15, linewidth=0)
        panel.set(title=f"{bits} bits", xlabel="rank", xscale="log", yscale="log")
        panel.set_xticks(ranks, map(str, ranks))
        panel.set_xticks([], minor=True)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("distance from the exact adapter\n(median and quartiles)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--bits", type=int, nargs="+", default=[2, 3, 4, 8])
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 16, 32, 64])
    parser.add_argument("--adapter", type=Path, default=demo.LOKR)
    parser.add_argument("--strength", type=float, default=1.0)
    parser.add_argument("--plot", type=Path, metavar="PNG")
    args = parser.parse_args()
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        for bits in args.bits:
            with Comparison(f"uint{bits}", unseen_prompts(args.prompts), Path(folder)) as comparison:
                results += measure(comparison, bits, sorted(args.ranks), args.adapter, args.strength)
    print(table(results), wins(results), sep="\n\n")
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
