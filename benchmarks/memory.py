"""What adapters cost whole FLUX.1 at uint4 under each kind of offload, beside the bare model and PEFT.

    python benchmarks/memory.py peaks                  # GPU memory, in MB, and whether results are bit-equal
    python benchmarks/memory.py steps blocks leaves    # the time of a step, under some kinds
    python benchmarks/memory.py full                   # no offload, on a card too full for the adapter

The weights are random, and a step has 4,608 tokens. All blocks of a kind have the same codes.
"""

from __future__ import annotations

import argparse
import copy
import gc
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import accelerate
import diffusers
import torch
from diffusers.hooks import apply_group_offloading
from speed_models import Bench, with_peft

import loragraft

Model = torch.nn.Module
GROUPS = {
    "blocks": {"num_blocks_per_group": 1},
    "leaves": {"offload_type": "leaf_level"},
    "streamed-blocks": {"num_blocks_per_group": 1, "use_stream": True},
    "streamed-leaves": {"offload_type": "leaf_level", "use_stream": True},
    "disk": {"num_blocks_per_group": 1},
}
MODES = ("none", "model", "balanced", "sequential", *GROUPS)
PEAK_COLUMNS = ("Bare", "PEFT 128", "LoRA 128", "LoKr 4", "Capture", "Switch", "Left behind", "Bit-equal")
STEP_COLUMNS = ("Bare, ms", "LoRA 32", "PEFT 32")
FULL_COLUMNS = ("Free", "Capture", "LoRA 128", "Warned", "Bit-equal")
FULL_SPARE_BYTES = 700_000_000
"""What a full card has beyond the bare model's peak: half of the rank-128 LoRA."""
BALANCED_SHARE = 0.7
"""Of the blocks, those that stay on the GPU, as with SD.Next's default on a card of 8 GB."""


def fresh(module: Model) -> Model:
    """A copy with parameters of its own around the same memory, so that it is offloaded by itself and costs no RAM."""
    parameters = {id(each): torch.nn.Parameter(each.data, requires_grad=False) for each in module.parameters()}
    return copy.deepcopy(module, parameters)


class Workload:
    """The models, adapters and inputs that all rows share."""

    def __init__(self, bench: Bench, folder: Path, counts: Sequence[int]) -> None:
        self.bench, self.folder, self.counts = bench, folder, counts
        self.inputs = bench.flux_inputs(4096, 512)
        self.device = self.inputs["timestep"].device
        self._files: dict[tuple[str, int], Path] = {}
        self._templates: dict[tuple[int, bool], Model] = {}
        self._seed = bench.quantized(
            diffusers.FluxTransformer2DModel,
            num_layers=2,  # SDNQ leaves one layer of the first in float
            num_single_layers=1,
            num_attention_heads=1 if bench.tiny else 24,
        ).cpu()

    def whole(self, peft_rank: int = 0, pinned: bool = False, device: torch.device | str = "cpu") -> Model:
        """Its blocks share memory until they are moved. Streamed offload pins all weights, so here that is once."""
        if (peft_rank, pinned) not in self._templates:
            template = fresh(self._seed)
            if peft_rank:
                template = with_peft(template.to(self.device), peft_rank, 1).cpu()
            for parameter in template.parameters() if pinned else ():
                parameter.data = parameter.data.pin_memory()
            self._templates[peft_rank, pinned] = template
        model = fresh(self._templates[peft_rank, pinned]).to(device)
        lists = model.transformer_blocks, model.single_transformer_blocks
        for blocks, count in zip(lists, self.counts, strict=True):
            blocks.extend([fresh(blocks[-1]) for _ in range(count - len(blocks))])
        return model

    def request(self, family: str, size: int) -> dict[Path, float]:
        if (family, size) not in self._files:
            torch.manual_seed(size)
            path = self.folder / f"{family}{size}.safetensors"
            self._files[family, size] = self.bench.write_adapter(path, self.whole(), family, size)
        return {self._files[family, size]: 1.0}

    def offloaded(self, mode: str, peft_rank: int = 0) -> Model:
        model = self.whole(peft_rank, pinned=mode.startswith("streamed"))
        if mode == "none":
            model.to(self.device)
        elif mode == "model":
            accelerate.cpu_offload_with_hook(model, self.device)
        elif mode == "sequential":
            accelerate.cpu_offload(model, self.device)
        elif mode == "balanced":
            self._dispatch(model)
        else:
            path = tempfile.mkdtemp(dir=self.folder) if mode == "disk" else None
            apply_group_offloading(model, self.device, offload_to_disk_path=path, **GROUPS[mode])
        return model

    def step(self, model: Model) -> torch.Tensor:
        return model(**self.inputs).sample.cpu()

    def seconds(self, model: Model) -> float:
        """Of one step, whose result's copy to the host waits for the GPU."""
        started = time.perf_counter()
        self.step(model)
        return time.perf_counter() - started

    @cached_property
    def without_offload(self) -> list[torch.Tensor]:
        model, outputs = self.whole(device=self.device), []
        graft = loragraft.attach(model, loragraft.Settings(capture=False))
        for request in (self.request("lora", 128), self.request("lokr", 4)):
            graft.apply(request)
            outputs.append(self.step(model))
        graft.detach()
        return outputs

    def _dispatch(self, model: Model) -> None:
        gpu = self.device.index if self.device.type == "cuda" else "cpu"
        places = {name: gpu for name, _ in model.named_children() if not name.endswith("blocks")}
        for name in ("transformer_blocks", "single_transformer_blocks"):
            count = len(getattr(model, name))
            places |= {f"{name}.{index}": gpu if index < BALANCED_SHARE * count else "cpu" for index in range(count)}
        accelerate.dispatch_model(model, places, self.device, force_hooks=True)


def allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if torch.cuda.is_available() else 0


def peak_of(work: Callable[[], object]) -> int:
    if not torch.cuda.is_available():
        work()
        return 0
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def put_away(model: Model, mode: str) -> None:
    """As when another component runs. The other kinds of offload leave the GPU after every step."""
    if mode == "balanced":
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
    if mode in ("none", "model", "balanced"):
        model.cpu()


def peaks(work: Workload, mode: str) -> Iterator[str]:
    """The bare model's peak, what each variant adds to it, and what a switch adds to the model at rest."""
    expected, outputs = work.without_offload, []
    steps = 2 if mode.startswith("streamed") else 1  # prefetching starts with the second

    def run(model: Model) -> None:
        outputs.append([work.step(model) for _ in range(steps)][-1])

    before = allocated()
    peft = peak_of(partial(run, work.offloaded(mode, peft_rank=128)))
    allocated()
    model = work.offloaded(mode)
    bare = peak_of(partial(run, model))
    graft = loragraft.attach(model, loragraft.Settings(data_dir=tempfile.mkdtemp(dir=work.folder)))
    capture = peak_of(partial(run, model))  # its first step reads every layer
    graft.settings = loragraft.Settings(capture=False)
    at_rest = allocated()
    graft.apply(work.request("lora", 128))
    lora = peak_of(partial(run, model))
    switch = peak_of(partial(graft.apply, work.request("lokr", 4)))
    lokr = peak_of(partial(run, model))
    put_away(model, mode)
    with_adapter = allocated()
    graft.detach()
    left = with_adapter - allocated()
    yield f"{(bare - before) / 1e6:,.0f}"
    yield from (f"{(peak - bare) / 1e6:+,.0f}" for peak in (peft, lora, lokr, capture))
    yield f"{(switch - at_rest) / 1e6:,.0f}"
    yield f"{left / 1e6:.1f}"
    yield "yes" if all(map(torch.equal, outputs[-2:], expected)) else "NO"


def full(work: Workload, mode: str) -> Iterator[str]:
    """What capture and a LoRA add to the peak when the process is capped a little above the bare model's."""
    expected, model, outputs = work.without_offload[0], work.offloaded(mode), []
    allocated()
    torch.cuda.empty_cache()
    bare = peak_of(partial(work.step, model))
    total = torch.cuda.get_device_properties(work.device).total_memory
    cap = torch.cuda.memory_reserved() + FULL_SPARE_BYTES
    torch.cuda.set_per_process_memory_fraction(cap / total)
    try:
        graft = loragraft.attach(model, loragraft.Settings(data_dir=tempfile.mkdtemp(dir=work.folder)))
        capture = peak_of(partial(work.step, model))
        graft.settings = loragraft.Settings(capture=False)
        report = graft.apply(work.request("lora", 128))
        lora = peak_of(lambda: outputs.extend(work.step(model) for _ in range(2)))
        graft.detach()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    yield f"{(cap - bare) / 1e6:,.0f}"
    yield from (f"{(peak - bare) / 1e6:+,.0f}" for peak in (capture, lora))
    yield "yes" if any("don't all fit" in warning for warning in report.warnings) else "NO"
    yield "yes" if all(torch.equal(output, expected) for output in outputs) else "NO"


def variants(work: Workload, mode: str) -> list[Model]:
    """The bare model, one with our LoRA and one with PEFT's, warmed up."""
    models = [work.offloaded(mode), work.offloaded(mode), work.offloaded(mode, peft_rank=32)]
    loragraft.attach(models[1], loragraft.Settings(capture=False)).apply(work.request("lora", 32))
    for model in models * (2 if mode.startswith("streamed") else 1):
        work.step(model)
    return models


def step_times(work: Workload, models: Sequence[Model], rounds: int) -> Iterator[str]:
    """The bare model's median step, then what each variant adds. They take turns, so drifting clocks touch all."""
    times = [[work.seconds(model) for model in models] for _ in range(rounds)]
    bare, *others = (median(column) for column in zip(*times, strict=True))
    yield f"{bare * 1e3:,.0f}"
    yield from (f"{other / bare - 1:+.0%}" for other in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("peaks", "steps", "full"))
    parser.add_argument("modes", nargs="*", help=", ".join(MODES))
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each variant")
    parser.add_argument("--blocks", type=int, nargs=2, default=(19, 38), help="double and single blocks")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the benchmark itself on any machine")
    args = parser.parse_args()
    if unknown := set(args.modes) - set(MODES):
        parser.error(f"no such kind of offload: {', '.join(sorted(unknown))}")
    columns, row, modes = {
        "peaks": (PEAK_COLUMNS, peaks, MODES),
        "steps": (STEP_COLUMNS, lambda work, mode: step_times(work, variants(work, mode), args.rounds), MODES),
        "full": (FULL_COLUMNS, full, ["none"]),
    }[args.table]
    print("| Offload | " + " | ".join(columns) + " |\n|---" + "|---" * len(columns) + "|", flush=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        work = Workload(Bench("cuda" if torch.cuda.is_available() else "cpu", args.tiny), Path(folder), args.blocks)
        for mode in args.modes or modes:
            print(f"| {mode} | " + " | ".join(row(work, mode)) + " |", flush=True)


if __name__ == "__main__":
    main()
