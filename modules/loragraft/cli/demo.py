"""`loragraft demo`: ways of hosting a small and a large LoKr on the quantized built-in model, side by side."""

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
            sections = [
                _adapter_section(comparison, demo.SMALL_LOKR, {"no adapter": comparison.hosted(None)[0]}),
                _adapter_section(comparison, demo.LOKR, _compressed(comparison, demo.LOKR)),
            ]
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


def _compressed(comparison: Comparison, adapter: Path) -> dict[str, Tensor]:
    from loragraft.demo.comparison import SVDS

    # Folded, because a branch would give the covariance method 8-bit factors of twice the rank.
    return {
        f"{label}, rank {RANK}": comparison.hosted(adapter, mode="svd", route="fold", rank=RANK, calibration=kind)[0]
        for label, kind in SVDS.items()
    }


def _adapter_section(comparison: Comparison, adapter: Path, more_rows: dict[str, Tensor]) -> tuple[str, list[Row]]:
    target = "float model with the adapter"
    by_default, report = comparison.hosted(adapter)
    choice = "stays exact" if all(layer.exact for layer in report.layers) else "compresses"
    pictures = {
        target: comparison.in_float(adapter),
        f"loragraft's default ({choice})": by_default,
        "merged, rounded to nearest": comparison.requantized(adapter),
        "merged, rounded stochastically": comparison.requantized(adapter, stochastic=True),
        **more_rows,
    }
    size = comparison.relative_size(adapter)
    heading = f"The LoKr '{adapter.stem}', {size:.1%} of the weights' norm, on the {comparison.quantization} model"
    return heading, _rows(pictures, target)


def _restore_section(comparison: Comparison) -> tuple[str, list[Row]]:
    target = "float model"
    pictures = {
        target: demo.draw(demo.load(None), PROMPTS),
        comparison.quantization: comparison.hosted(None)[0],
        f"{comparison.quantization} with restore, rank {RANK}": comparison.restored(RANK),
        f"{demo.QUANTIZATION}, without restore": demo.draw(demo.load(), PROMPTS),
    }
    return "Restore wins back part of what quantization lost. More bits win back more.", _rows(pictures, target)


def _rows(pictures: dict[str, Tensor], target: str) -> list[Row]:
    from loragraft.demo.comparison import distances
    from loragraft.demo.sheet import Row

    def note(label: str) -> str:
        return (
            "the target" if label == target else f"distance {distances(pictures[label], pictures[target]).mean():.1f}"
        )

    return [Row(label, note(label), each) for label, each in pictures.items()]
