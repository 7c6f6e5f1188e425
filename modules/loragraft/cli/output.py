"""What the commands that write a LoRA share: its options, a progress bar and the closing report."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.settings import CALIBRATIONS, Settings

if TYPE_CHECKING:
    from loragraft.report import Report


def arguments(parser: argparse.ArgumentParser, rank: int) -> None:
    parser.add_argument("--out", "-o", type=Path, required=True, metavar="FILE", help="the .safetensors file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    parser.add_argument("--rank", type=int, default=rank, help="the most that a layer gets (default: %(default)s)")
    parser.add_argument("--calibration", choices=CALIBRATIONS, default=Settings.calibration, help="weights the SVD")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    with tqdm(desc=title, unit="layer", disable=None) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance


def print_report(report: Report) -> None:
    print(report.summary())
    compressed = [layer for layer in report.layers if not layer.exact]
    if compressed:
        worst = min(compressed, key=lambda layer: layer.retained)
        print(f"Least kept: {worst.retained:.1%}, in {worst.name}")
    for skipped in report.skipped:
        print(f"Not in the file: {skipped.key!r}: {skipped.reason}")
    for warning in report.warnings:
        print(f"loragraft: {warning}", file=sys.stderr)
