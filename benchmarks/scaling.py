"""Time and memory of a request at ten times the usual number of layers (and so of keys) and of adapters.

python benchmarks/scaling.py

Layers are narrow, so that bookkeeping, where a quadratic step would hide, is most of the work. Time is the process's
CPU time, the best of three; memory is Python's peak plus the tensors that the report counts.
"""

from __future__ import annotations

import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import loragraft

LAYERS, ADAPTERS, WIDTH, RANK = 500, 3, 64, 8


def write(folder: Path, layers: int, adapters: int) -> list[Path]:
    paths = [folder / f"{layers}-{index}.safetensors" for index in range(adapters)]
    shapes = {"lora_down.weight": (RANK, WIDTH), "lora_up.weight": (WIDTH, RANK), "alpha": ()}
    for path in paths:
        keys = {f"lora_unet_blocks_{n}.{role}": shape for n in range(layers) for role, shape in shapes.items()}
        save_file({key: torch.rand(shape) for key, shape in keys.items()}, path)
    return paths


def measure(layers: int, paths: list[Path]) -> tuple[float, float, float]:
    """Seconds for the first use, seconds for a change of strength, and bytes."""
    model = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))})
    settings, firsts, changes = loragraft.Settings(capture=False, calibration="off"), [], []
    for _ in range(3):
        start = time.process_time()
        graft = loragraft.attach(model, settings)
        graft.apply(dict.fromkeys(paths, 1.0))
        middle = time.process_time()
        graft.apply(dict.fromkeys(paths, 0.5))
        firsts.append(middle - start)
        changes.append(time.process_time() - middle)
        graft.detach()
    tracemalloc.start()
    report = loragraft.attach(model, settings).apply(dict.fromkeys(paths, 1.0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(firsts), min(changes), peak + sum(adapter.bytes for adapter in report.adapters)


def main() -> None:
    print("| Layers | Keys | Adapters | First use | Change of strength | Memory |\n|---|---|---|---|---|---|")
    usual = None
    with tempfile.TemporaryDirectory() as folder:
        for layers, adapters in ((LAYERS, ADAPTERS), (10 * LAYERS, ADAPTERS), (LAYERS, 10 * ADAPTERS)):
            found = measure(layers, write(Path(folder), layers, adapters))
            usual = usual or found
            texts = f"{found[0]:.2f} s", f"{found[1] * 1e3:.1f} ms", f"{found[2] / 1e6:.0f} MB"
            cells = [f"{text} (×{new / old:.1f})" for text, new, old in zip(texts, found, usual, strict=True)]
            print(f"| {layers:,} | {3 * layers * adapters:,} | {adapters} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
