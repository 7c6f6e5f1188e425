"""`loragraft demo`: ways of hosting a LoKr on the quantized built-in model, side by side."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft import demo

if TYPE_CHECKING:
    from torch import Tensor

    from loragraft.demo.comparison import Comparison
    from loragraft.demo.sheet import Row

PROMPTS = ("a cat", "a fox", "an owl", "a butterfly", "a rocket", "a pizza", "a guitar", "a penguin")
RANK = 32
COARSE = "uint2"  # at 4 bits, what restore wins back can be measured but hardly seen


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="gets demo.png (default: out)")


def run(args: argparse.Namespace) -> int:
    args.out.mkdir(parents=True, exist_ok=True)
    print("Quantizing the built-in model, calibrating it and drawing...", flush=True)
    from loragraft.demo.comparison import Comparison
    from loragraft.demo.sheet import sheet

    with tempfile.TemporaryDirectory() as folder:
        with Comparison(demo.QUANTIZATION, PROMPTS, Path(folder)) as comparison:
            sections = [_adapter_section(comparison)]
        with Comparison(COARSE, PROMPTS, Path(folder)) as comparison:
            sections.append(_restore_section(comparison))
    for heading, rows in sections:
        print(f"\n{heading}")
        for row in rows:
            print(f"  {row.label:<36}{row.note}")
    print(f"\nDistance: RMS pixel difference from the target in levels of 255, mean of {len(PROMPTS)} pictures.")
    sheet(PROMPTS, sections).save(path := args.out / "demo.png")
    print(f"Sheet: {path}")
    return 0


def _adapter_section(comparison: Comparison) -> tuple[str, list[Row]]:
    def compressed(calibration: str) -> Tensor:
        # Folded, because a branch would give the covariance method 8-bit factors of twice the rank.
        return comparison.hosted(demo.LOKR, mode="svd", route="fold", rank=RANK, calibration=calibration)[0]

    target = "exact adapter"
    by_default, report = comparison.hosted(demo.LOKR)
    choice = "stays exact" if all(layer.exact for layer in report.layers) else "compresses"
    pictures = {
        "no adapter": comparison.hosted(None)[0],
        target: comparison.hosted(demo.LOKR, mode="exact")[0],
        "merged and requantized": comparison.requantized(demo.LOKR),
        f"plain SVD, rank {RANK}": compressed("off"),
        f"RMS-weighted SVD, rank {RANK}": compressed("rms"),
        f"covariance-weighted SVD, rank {RANK}": compressed("covariance"),
        f"loragraft's default ({choice})": by_default,
    }
    size = comparison.relative_size(demo.LOKR)
    heading = f"A LoKr on the {comparison.quantization} model. Its size is {size:.1%} of the weights' norm."
    return heading, _rows(pictures, target)


def _restore_section(comparison: Comparison) -> tuple[str, list[Row]]:
    target = "float model"
    pictures = {
        target: demo.draw(demo.load(None), PROMPTS),
        comparison.quantization: comparison.hosted(None)[0],
        f"{comparison.quantization} with restore, rank {RANK}": comparison.restored(RANK),
    }
    return "Restore: winning back what quantization lost", _rows(pictures, target)


def _rows(pictures: dict[str, Tensor], target: str) -> list[Row]:
    from loragraft.demo.comparison import distances
    from loragraft.demo.sheet import Row

    def note(label: str) -> str:
        return (
            "the target" if label == target else f"distance {distances(pictures[label], pictures[target]).mean():.2f}"
        )

    return [Row(label, note(label), each) for label, each in pictures.items()]
