"""Resize and extract beside kohya's scripts, from file to file, on layers of FLUX.1's sizes. It needs a GPU.

    python -m benchmarks.toolbox_speed PATH/TO/sd-scripts

FLUX.1 has 19 times one double and two single blocks. kohya works a layer at a time and takes minutes for them all, so
it is timed on `--peer-sets` of those, and scaled. Weights are random; a change's singular values fall as 1/√n.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.kohya import Kohya
from loragraft.convert.conversion import Output
from loragraft.convert.extract import extract
from loragraft.convert.merge import resize
from loragraft.hosting.ram import return_freed_memory

FLUX_SETS, SOURCE_RANK, RANK = 19, 128, 32
STREAM = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4), "mod.lin": (6, 1)}
DOUBLE = {f"{side}_{leaf}": shape for side in ("img", "txt") for leaf, shape in STREAM.items()}
SINGLE = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}


def layers(sets: int, width: int) -> Iterator[tuple[str, int, int]]:
    for stack, count, leaves in (("double_blocks", sets, DOUBLE), ("single_blocks", 2 * sets, SINGLE)):
        for block in range(count):
            yield from ((f"{stack}.{block}.{leaf}", a * width, b * width) for leaf, (a, b) in leaves.items())


def factors(rows: int, cols: int, rank: int, device: str) -> tuple[Tensor, Tensor]:
    strengths = torch.arange(1, rank + 1, device=device).rsqrt()
    return torch.randn(rows, rank, device=device) * strengths / 30, torch.randn(rank, cols, device=device) / 100


def write_lora(path: Path, sets: int, width: int, device: str) -> Path:
    tensors = {}
    for name, rows, cols in layers(sets, width):
        up, down = factors(rows, cols, SOURCE_RANK, device)
        roles = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(SOURCE_RANK)}
        tensors |= {f"lora_unet_{name.replace('.', '_')}.{role}": each.half().cpu() for role, each in roles.items()}
    save_file(tensors, path)
    return path


def write_checkpoints(folder: Path, sets: int, width: int, device: str) -> tuple[Path, Path]:
    base, tuned = {}, {}
    for name, rows, cols in layers(sets, width):
        weight = torch.randn(rows, cols, device=device) / 50
        base[f"{name}.weight"] = weight.bfloat16().cpu()
        tuned[f"{name}.weight"] = weight.addmm_(*factors(rows, cols, width, device)).bfloat16().cpu()
    paths = folder / f"base-{sets}.safetensors", folder / f"tuned-{sets}.safetensors"
    save_file(base, paths[0])
    save_file(tuned, paths[1])
    return paths


def measured(work: Callable[[], object]) -> tuple[float, int]:
    """Its seconds, and by how many bytes the process's resident memory rose at the most."""
    return_freed_memory()
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    work()
    done.set()
    return time.perf_counter() - started, max(sizes) - sizes[0]


def main(ready: Callable[[], object] = lambda: None) -> None:
    """`ready` is called between writing the inputs and timing."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kohya", type=Path, help="a checkout of kohya-ss/sd-scripts")
    parser.add_argument("--peer-sets", type=int, default=1)
    parser.add_argument("--extract-sets", type=int, default=4, help="ours; each takes 2.5 GB of disk")
    parser.add_argument("--width", type=int, default=3072)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    kohya, size, device = Kohya(args.kohya), (args.width, args.device), torch.device(args.device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        out = folder / "out.safetensors"
        small, whole = (write_lora(folder / f"{sets}.safetensors", sets, *size) for sets in (args.peer_sets, FLUX_SETS))
        few, many = (write_checkpoints(folder, sets, *size) for sets in (args.peer_sets, args.extract_sets))
        by_rank, by_share = Output(out, RANK, overwrite=True), Output(out, keep=0.8, overwrite=True)
        runs = {
            "resize": (FLUX_SETS, partial(resize, whole, by_rank, device=device)),
            "extract": (args.extract_sets, partial(extract, *many, by_rank, device=device)),
            "kohya's resize": (args.peer_sets, partial(kohya.resize, small, out, RANK, args.device)),
            "kohya's extract": (args.peer_sets, partial(kohya.extract, *few, out, RANK, args.device)),
            "resize, keep 0.8": (FLUX_SETS, partial(resize, whole, by_share, device=device)),
            "extract, keep 0.8": (args.peer_sets, partial(extract, *few, by_share, device=device)),
        }
        resize(small, by_rank, device=device)  # both sides find the GPU's libraries loaded
        torch.linalg.svd(torch.randn(512, 512, device=device))
        ready()
        for label, (sets, work) in runs.items():
            taken, peak = measured(work)
            times = f"{taken:6.2f} s for {sets:2} sets, {taken * FLUX_SETS / sets:6.1f} s for FLUX.1"
            print(f"{label:<18}{times}; {peak / 1e6:5.0f} MB of RAM for {out.stat().st_size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
