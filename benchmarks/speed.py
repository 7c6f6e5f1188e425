"""What adapters cost on a GPU, beside the bare model, the branch route, SDNQ's own channel and PEFT.

    python benchmarks/speed.py                 # the whole table
    python benchmarks/speed.py flux int8       # some suites

Each suite has a fresh process. Its variants take turns step by step, so drifting clocks touch all alike.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

SUITES = ("flux", "int8", "qwen", "sdxl", "capture", "requests", "solver", "cpu_solver")
COLUMNS = ("", "loragraft", "Branch", "SDNQ's channel", "PEFT", "Must", "Aim", "Meets", "Notes")


def run(name: str, rounds: int, tiny: bool) -> None:
    import speed_suites
    import torch

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        for row in speed_suites.prepare(name, Path(folder), rounds, tiny):
            print("| " + " | ".join(row.cells()) + " |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=9, help="timed steps of each variant")
    parser.add_argument("--tiny", action="store_true", help="toy models, to try the benchmark itself on any machine")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    failed = []
    for name in args.suites or SUITES:
        process = multiprocessing.get_context("spawn").Process(target=run, args=(name, args.rounds, args.tiny))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    if failed:
        print(f"These suites failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
