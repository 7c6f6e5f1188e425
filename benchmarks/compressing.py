"""The time that a user waits for a request that compresses, from the file to the mounted adapter.

    python -m benchmarks.compressing          # all of FLUX.1 at uint4, mode="svd", rank 256, on a GPU
    python -m benchmarks.compressing --tiny   # to try the benchmark itself on a CPU

The file is in the page cache. Each request has a new graft, so nothing comes from its cache. The first of a process
also loads the GPU's libraries.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import loragraft
from benchmarks.speed_models import Bench

CASES = (("loha", 32), ("lokr", 8))


def request_seconds(model: torch.nn.Module, path: Path, settings: loragraft.Settings) -> tuple[float, float]:
    """The whole request, and its reading and compressing alone."""
    graft = loragraft.attach(model, settings)
    started = time.perf_counter()
    report = graft.apply({path: 1.0})
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    graft.detach()
    assert report.adapters[0].exact == (settings.mode == "auto")
    return seconds, report.adapters[0].seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    bench = Bench("cpu" if args.tiny else "cuda", args.tiny)
    model = bench.flux(19, 38)
    print("| Adapter | File | First | Median of the rest | Before mounting | Exact, the default |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        compressing = loragraft.Settings(mode="svd", rank=8 if args.tiny else 256, capture=False, data_dir=folder)
        for family, size in CASES:
            path = bench.write_adapter(Path(folder) / f"{family}.safetensors", model, family, size)
            exact, _ = request_seconds(model, path, loragraft.Settings(capture=False, data_dir=folder))
            (first, _), *rest = (request_seconds(model, path, compressing) for _ in range(1 + args.rounds))
            whole, prepared = (statistics.median(column) for column in zip(*rest, strict=True))
            times = " | ".join(f"{seconds:.2f} s" for seconds in (first, whole, prepared, exact))
            print(f"| {family} {size} | {path.stat().st_size / 1e6:.0f} MB | {times} |", flush=True)


if __name__ == "__main__":
    main()
