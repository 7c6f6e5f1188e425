"""What adapters cost on a GPU, beside the bare model, the branch route, SDNQ's own channel and PEFT.

    python benchmarks/speed.py                 # the whole table
    python benchmarks/speed.py flux int8       # some suites
    python benchmarks/speed.py --together      # all suites compile at once, then are timed in turn; about 40 GB

Each suite has a process of its own. Its variants take turns step by step, so drifting clocks touch all alike.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

SUITES = ("flux", "int8", "qwen", "sdxl", "capture", "requests", "solver")
COLUMNS = ("", "loragraft", "Branch", "SDNQ's channel", "PEFT", "Must", "Aim", "Meets", "Notes")


def run(name: str, args: argparse.Namespace, ready: threading.Barrier, turn: threading.Lock) -> None:
    import speed_suites
    import torch

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        stack.enter_context(torch.no_grad())
        torch.manual_seed(0)
        try:
            rows = speed_suites.prepare(name, folder, args.rounds, args.tiny)
        finally:
            ready.wait()
        with turn:
            for row in rows:
                print("| " + " | ".join(row.cells()) + " |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=11, help="timed steps of each variant")
    parser.add_argument("--together", action="store_true", help="prepare all suites at once")
    parser.add_argument("--tiny", action="store_true", help="toy models, to try the benchmark itself on any machine")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    names, context = args.suites or SUITES, multiprocessing.get_context("spawn")
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    failed = []
    for batch in [names] if args.together else [[name] for name in names]:
        ready, turn = context.Barrier(len(batch)), context.Lock()
        processes = {name: context.Process(target=run, args=(name, args, ready, turn)) for name in batch}
        for process in processes.values():
            process.start()
        for name, process in processes.items():
            process.join()
            failed += [name] if process.exitcode else []
    if failed:
        print(f"These suites failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
