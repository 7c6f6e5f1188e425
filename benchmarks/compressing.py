"""The time that a user waits for a request that compresses, from the file to the mounted adapter.

    python -m benchmarks.compressing          # all of FLUX.1 at uint4, mode="svd", rank 256, on a GPU
    python -m benchmarks.compressing --tiny   # to try the benchmark itself on a CPU

The file is in the page cache. Each request has a new graft, so nothing comes from its cache. The first of a process
also loads the GPU's libraries. A checkpoint is calibrated after its first generations, so that is the usual case.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import loragraft
from benchmarks.speed_models import Bench

CASES = (("loha", 32), ("lokr", 8))
FORWARDS = 32
"""Enough that the layers that read one token get a weighting too."""


def request_seconds(model: torch.nn.Module, path: Path, settings: loragraft.Settings) -> tuple[float, float]:
    """The whole request, and its reading and compressing alone."""
    graft = loragraft.attach(model, settings)
    graft.apply({})  # it reads the calibration, which a process does once
    started = time.perf_counter()
    report = graft.apply({path: 1.0})
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    graft.detach()
    assert report.adapters[0].exact == (settings.mode == "auto")
    assert settings.mode == "auto" or any(row.weighting for row in report.layers) == (settings.calibration != "off")
    return seconds, report.adapters[0].seconds


def calibrate(model: torch.nn.Module, inputs: dict, settings: loragraft.Settings) -> None:
    graft = loragraft.attach(model, settings)
    with graft.calibrating(), torch.no_grad():
        for _ in range(FORWARDS):
            model(**inputs)
    graft.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    bench = Bench("cpu" if args.tiny else "cuda", args.tiny)
    model = bench.flux(19, 38)
    print("| Adapter | File | Calibration | First | Median of the rest | Before mounting | Exact, the default |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        compressing = loragraft.Settings(mode="svd", rank=8 if args.tiny else 256, capture=False, data_dir=folder)
        calibrate(model, bench.flux_inputs(256, 64), compressing)
        for family, size in CASES:
            path = bench.write_adapter(Path(folder) / f"{family}.safetensors", model, family, size)
            exact, _ = request_seconds(model, path, loragraft.Settings(capture=False, data_dir=folder))
            for kind in ("covariance", "off"):
                settings = replace(compressing, calibration=kind)
                (first, _), *rest = (request_seconds(model, path, settings) for _ in range(1 + args.rounds))
                whole, prepared = (statistics.median(column) for column in zip(*rest, strict=True))
                times = " | ".join(f"{seconds:.2f} s" for seconds in (first, whole, prepared, exact))
                print(f"| {family} {size} | {path.stat().st_size / 1e6:.0f} MB | {kind} | {times} |", flush=True)


if __name__ == "__main__":
    main()
