"""What the commands that write a LoRA share: its options, a progress bar and the closing report."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.settings import CALIBRATIONS, Settings

if TYPE_CHECKING:
    from loragraft.report import Report

_SKIPPED_SHOWN = 10


def arguments(parser: argparse.ArgumentParser, rank: int | None) -> None:
    parser.add_argument("--out", "-o", type=Path, required=True, metavar="FILE", help="the .safetensors file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    default = "" if rank is None else f" (default: {rank})"
    parser.add_argument("--rank", type=int, default=rank, help=f"the most that a layer gets{default}")
    parser.add_argument("--calibration", choices=CALIBRATIONS, default=Settings.calibration, help="weights the SVD")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    from tqdm import tqdm

    with tqdm(desc=title, unit="layer", disable=None) as bar:

        def advance(done: int, total: int) -> None:
            if done < bar.n:  # a second pass
                bar.reset()
            bar.total = total
            bar.update(done - bar.n)

        yield advance


def print_report(report: Report) -> None:
    print(report.summary())
    compressed = [layer for layer in report.layers if not layer.exact]
    if compressed:
        worst = min(compressed, key=lambda layer: layer.retained)
        print(f"Least kept: {worst.retained:.1%}, in {worst.name}")
    for skipped in report.skipped[:_SKIPPED_SHOWN]:
        print(f"Not in the file: {skipped.key!r}: {skipped.reason}")
    for reason, count in Counter(skipped.reason for skipped in report.skipped[_SKIPPED_SHOWN:]).items():
        print(f"Not in the file: {count} more: {reason}")
    for warning in report.warnings:
        print(f"loragraft: {warning}", file=sys.stderr)
