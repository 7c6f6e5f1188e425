"""How long reading an adapter takes, beside safetensors' own loader, and how that grows.

    python benchmarks/reading.py

Times are processor seconds, the best of five, with the file in the page cache. The last rows are the mean of five by
the clock, while other processes keep every core busy: a stall shows in some runs only.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from timeit import timeit

import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import load_file, save_file

from loragraft import adapters
from loragraft.deltas import Component
from loragraft.layers.discovery import Model


def seconds(action: Callable[[], object]) -> float:
    def once() -> float:
        start = time.process_time()
        action()
        return time.process_time() - start

    return min(once() for _ in range(5))


@contextmanager
def busy_cores() -> Iterator[None]:
    with ExitStack() as running:
        for _ in range(os.cpu_count() or 1):
            spinner = running.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            running.callback(spinner.kill)
        yield


def flux(times: int = 1, **config: int) -> torch.nn.Module:
    with torch.device("meta"):
        return FluxTransformer2DModel(num_layers=19 * times, num_single_layers=38 * times, **config)


def write(path: Path, model: torch.nn.Module, rank: int, alpha_in_header: bool = False) -> int:
    """A bfloat16 LoRA on every linear of the blocks. Returns its number of keys."""
    tensors, alphas = {}, {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "blocks" in name:
            key = f"transformer.{name}" if alpha_in_header else "lora_transformer_" + name.replace(".", "_")
            tensors[f"{key}.lora_down.weight"] = torch.rand(rank, layer.in_features, dtype=torch.bfloat16)
            tensors[f"{key}.lora_up.weight"] = torch.rand(layer.out_features, rank, dtype=torch.bfloat16)
            tensors |= {} if alpha_in_header else {f"{key}.alpha": torch.tensor(1.0)}
            alphas[name] = 2
    metadata = {"lora_adapter_metadata": json.dumps({"transformer.alpha_pattern": alphas})}
    save_file(tensors, path, metadata if alpha_in_header else None)
    return len(tensors)


def read(path: Path, components: Mapping[str, Component]) -> object:
    return list(adapters.resolve(path, components).deltas())


def full_size(path: Path) -> None:
    model = flux()
    keys, components = write(path, model, 32), Model({"": model}).components
    peer = seconds(lambda: {key: tensor.clone() for key, tensor in load_file(path).items()})
    print(f"FLUX.1, rank 32: {path.stat().st_size / 1e6:.0f} MB, {keys} keys")
    for label, taken in {
        "safetensors, load and copy": peer,
        "describe": seconds(lambda: adapters.describe(path)),
        "resolve": seconds(lambda: adapters.resolve(path, components)),
        "resolve, read and check": seconds(lambda: read(path, components)),
    }.items():
        print(f"  {label:<28}{taken:7.3f} s {taken / peer:6.2f}x")
    with busy_cores():
        peer, ours = (timeit(each, number=5) / 5 for each in (path.read_bytes, lambda: read(path, components)))
    print(f"With every core busy, on {torch.get_num_threads()} threads")
    print(f"  {'the bytes alone':<28}{peer:7.3f} s\n  {'resolve, read and check':<28}{ours:7.3f} s {ours / peer:6.2f}x")


def growth(path: Path, times: int) -> tuple[int, float, int]:
    model = flux(times, num_attention_heads=1)
    keys, components = write(path, model, 1, alpha_in_header=True), Model({"": model}).components
    taken = seconds(lambda: read(path, components))
    tracemalloc.start()
    read(path, components)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return keys, taken, peak


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "adapter.safetensors")
        full_size(path)
        usual, tenfold = growth(path, 1), growth(path, 10)
    print(f"{usual[0]} to {tenfold[0]} keys, with an alpha pattern for each layer")
    print(f"  time {tenfold[1] / usual[1]:.1f}x, Python's memory {tenfold[2] / usual[2]:.1f}x")


if __name__ == "__main__":
    main()
