"""What a 2 GB LoRA leaves in the process's memory after `detach`. It needs no GPU.

    python benchmarks/ram.py

The layers have FLUX.1's shapes, and weights that take no memory. Each round has a new graft.
"""

import multiprocessing
import tempfile
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from torch import nn

import loragraft

DOUBLE_BLOCK = 2 * [(18432, 3072), *4 * [(3072, 3072)], (12288, 3072), (3072, 12288)]
SINGLE_BLOCK = [(9216, 3072), (12288, 3072), (3072, 15360), *3 * [(3072, 3072)]]
SHAPES = 19 * DOUBLE_BLOCK + 38 * SINGLE_BLOCK
RANK, ROUNDS = 192, 3


def write_lora(path: Path) -> None:
    keys = {}
    for index, (rows, columns) in enumerate(SHAPES):
        keys |= {f"{index}.lora_A.weight": (RANK, columns), f"{index}.lora_B.weight": (rows, RANK)}
    save_file({key: torch.ones(shape, dtype=torch.bfloat16) for key, shape in keys.items()}, path)


def main() -> None:
    model = nn.Sequential(*(nn.Linear(columns, rows, bias=False, device="meta") for rows, columns in SHAPES))
    for layer in model:
        layer.weight = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16).expand(layer.weight.shape))
    with tempfile.TemporaryDirectory() as folder:
        path, process = Path(folder) / "lora.safetensors", psutil.Process()
        writer = multiprocessing.Process(target=write_lora, args=(path,))  # so that it leaves nothing on our heap
        writer.start()
        writer.join()
        before = process.memory_info().rss
        print(f"The file has {path.stat().st_size / 1e6:.0f} MB.")
        for _ in range(ROUNDS):
            graft = loragraft.attach(model, loragraft.Settings(capture=False, data_dir=folder))
            graft.apply({path: 1.0})
            mounted = process.memory_info().rss - before
            graft.detach()
            left = process.memory_info().rss - before
            print(f"Mounted: {mounted / 1e6:+.0f} MB. After detach: {left / 1e6:+.0f} MB.", flush=True)


if __name__ == "__main__":
    main()
