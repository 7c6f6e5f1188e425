"""What adapters cost on a GPU, beside the bare model, the bfloat16 model, and the faster of SDNQ's channel and PEFT.

    python benchmarks/speed.py                   # a step's time in every format
    python benchmarks/speed.py svd q4_k          # in some
    python benchmarks/speed.py capture requests  # other suites

A cell is the step's time over the bfloat16 model's, and in brackets what it adds to the bare quantized model's.
Each suite has a fresh process. Its variants take turns step by step, so drifting clocks touch all alike.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import speed_steps
import speed_suites
import torch
from speed_models import Bench


def serve(name: str, rounds: int, tiny: bool, parent: Connection) -> None:
    """Prepare a suite, and measure it when the parent says that the machine is quiet."""
    torch.manual_seed(0)
    bench = Bench("cuda" if torch.cuda.is_available() else "cpu", tiny)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        if name in speed_steps.SETUPS:
            rows = speed_steps.Steps(speed_steps.SETUPS[name], bench, Path(folder)).rows(rounds)
        else:
            rows = speed_suites.SUITES[name](speed_suites.Suites(bench, Path(folder)))
        gc.collect()
        gc.freeze()  # or a collection would walk all the variants' modules in the middle of someone's step
        parent.send("ready")
        parent.recv()
        for row in rows:
            print_row(row)
        gc.unfreeze()  # or Triton reports its objects as leaked
        parent.send("done")
        parent.recv()


def run_together(names: Sequence[str], rounds: int, tiny: bool) -> Iterator[str]:
    """Prepare these suites side by side, and measure them in turn. Yields those that succeed."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name in names:
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(name, rounds, tiny, theirs)))
        processes[-1].start()
        theirs.close()
    ready = [name for name in names if answers(pipes[name])]
    for name in ready:
        pipes[name].send("measure")
        if answers(pipes[name]):
            yield name
    for pipe in pipes.values():
        with suppress(OSError):  # a suite that failed is gone
            pipe.send("end")
    for process in processes:
        process.join()


def answers(pipe: Connection) -> bool:
    try:
        return bool(pipe.recv())
    except EOFError:
        return False


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> int:
    tables = {speed_steps.COLUMNS: speed_steps.SETUPS, speed_suites.COLUMNS: speed_suites.SUITES}
    known = [name for suites in tables.values() for name in suites]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(speed_steps.SETUPS), help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each variant")
    parser.add_argument("--jobs", type=int, default=1, help="suites to prepare at once; each takes 6 GB of the GPU")
    parser.add_argument("--tiny", action="store_true", help="toy models, to try the benchmark itself on any machine")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(known):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if not (args.tiny or args.suites == ["cpu_solver"] or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU; --tiny tries it without one")
    failed = set(args.suites)
    for columns, suites in tables.items():
        names = [name for name in args.suites if name in suites]
        if names:
            print_row(columns)
            print_row(["---"] * len(columns))
        for start in range(0, len(names), args.jobs):
            failed -= set(run_together(names[start : start + args.jobs], args.rounds, args.tiny))
    if failed:
        print(f"These suites failed: {', '.join(sorted(failed))}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
