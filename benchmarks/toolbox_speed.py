"""Resize and extract beside kohya's scripts, from file to file, on layers of FLUX.1's sizes. It needs a GPU.

    python -m benchmarks.toolbox_speed PATH/TO/sd-scripts

FLUX.1 has 19 sets of one double and two single blocks. We resize all, and extract from a few, with the time scaled.
kohya works a layer at a time and takes minutes for them all, so it is timed on one layer of each shape, times that
shape's count. Weights are random; a change's singular values fall as 1/√n.
"""

import argparse
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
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

Layer = tuple[str, int, int]


def layers(sets: int, width: int) -> Iterator[Layer]:
    for stack, count, leaves in (("double_blocks", sets, DOUBLE), ("single_blocks", 2 * sets, SINGLE)):
        for block in range(count):
            yield from ((f"{stack}.{block}.{leaf}", a * width, b * width) for leaf, (a, b) in leaves.items())


def factors(rows: int, cols: int, rank: int, device: str) -> tuple[Tensor, Tensor]:
    strengths = torch.arange(1, rank + 1, device=device).rsqrt()
    return torch.randn(rows, rank, device=device) * strengths / 30, torch.randn(rank, cols, device=device) / 100


def write_lora(path: Path, chosen: Iterable[Layer], device: str) -> Path:
    tensors = {}
    for name, rows, cols in chosen:
        up, down = factors(rows, cols, SOURCE_RANK, device)
        roles = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(SOURCE_RANK)}
        tensors |= {f"lora_unet_{name.replace('.', '_')}.{role}": each.half().cpu() for role, each in roles.items()}
    save_file(tensors, path)
    return path


def write_checkpoints(path: Path, chosen: Iterable[Layer], device: str) -> tuple[Path, Path]:
    base, tuned = {}, {}
    for name, rows, cols in chosen:
        weight = torch.randn(rows, cols, device=device) / 50
        base[f"{name}.weight"] = weight.bfloat16().cpu()
        tuned[f"{name}.weight"] = weight.addmm_(*factors(rows, cols, min(rows, cols), device)).bfloat16().cpu()
    paths = path.with_suffix(".base.safetensors"), path.with_suffix(".tuned.safetensors")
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
    parser.add_argument("--extract-sets", type=int, default=3, help="each takes 2.5 GB of disk")
    parser.add_argument("--width", type=int, default=3072)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    kohya, device, sets = Kohya(args.kohya), torch.device(args.device), args.extract_sets
    flux = list(layers(FLUX_SETS, args.width))
    counts = Counter(layer[1:] for layer in flux)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        out = folder / "out.safetensors"
        lora = write_lora(folder / "lora.safetensors", flux, args.device)
        pair = write_checkpoints(folder / "sets", layers(sets, args.width), args.device)
        samples = []
        for layer in {layer[1:]: layer for layer in flux}.values():
            path = folder / f"{len(samples)}.safetensors"
            files = write_lora(path, [layer], args.device), write_checkpoints(path, [layer], args.device)
            samples.append((counts[layer[1:]], *files))

        def ours(label: str, scale: float, work: Callable[[], object]) -> None:
            seconds, peak = measured(work)
            sizes = f"{peak / 1e6:.0f} MB of RAM for an output of {out.stat().st_size / 1e6:.0f} MB"
            print(f"{label:<18}{seconds * scale:7.1f} s; {sizes}", flush=True)

        by_rank, by_share = Output(out, RANK, overwrite=True), Output(out, keep=0.8, overwrite=True)
        extract(*samples[0][2], by_rank, device=device)  # both sides find the GPU's libraries loaded
        torch.linalg.svd(torch.randn(512, 512, device=device))
        ready()
        ours("resize", 1, partial(resize, lora, by_rank, device=device))
        ours("extract", FLUX_SETS / sets, partial(extract, *pair, by_rank, device=device))
        peers = {
            "kohya's extract": [(n, partial(kohya.extract, *two, out, RANK, args.device)) for n, _, two in samples],
            "kohya's resize": [(n, partial(kohya.resize, one, out, RANK, args.device)) for n, one, _ in samples],
        }
        for label, works in peers.items():
            print(f"{label:<18}{sum(count * measured(work)[0] for count, work in works):7.1f} s", flush=True)
        ours("resize, keep 0.8", 1, partial(resize, lora, by_share, device=device))


if __name__ == "__main__":
    main()
