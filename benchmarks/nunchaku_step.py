"""A step on Nunchaku's real INT4 kernels, with each kind of adapter. It needs a GPU, nunchaku, and 8 GB of disk.

    python -m benchmarks.nunchaku_step [v2] [v1] [switch] [capture] [full]

Two double and four single blocks of FLUX.1 with random weights, on 4,608 tokens, with an adapter on all their linears.
A LoKr's values are random too, which is the worst case for a fold. The last three parts use all 57 blocks
of FLUX v1. A switch reads a rank-32 LoRA anew, from the system's file cache. `full` fills the card but for 2 GB.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import loragraft
from tests.nunchaku import compiled

ROUNDS = 3
FULL_CARD_FREE_BYTES = 2_000_000_000
CASES = (
    ("lora", 32, {}),
    ("lora", 256, {}),
    ("dora", 32, {}),
    ("lokr", 8, {}),
    ("lokr", 8, {"keep": 0.0}),
    ("lokr", 4, {}),
    ("lokr", 4, {"keep": 0.0}),
)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - started


def median_time(step: Callable[[], object]) -> float:
    step()
    return statistics.median(seconds(step) for _ in range(ROUNDS))


def beside(taken: float, bare: float) -> str:
    return f"{taken / bare:.3f}×, {1000 * (taken - bare):+.1f} ms"


def float_step() -> float:
    """A yardstick for the added time on a GPU without INT4 units, such as Hopper, where the bare step is very slow."""
    with torch.device(compiled.DEVICE):
        model = FluxTransformer2DModel(**compiled.config(compiled.LIVE)).bfloat16()
    return median_time(partial(model, **compiled.inputs()))


def first_blocks(model: Any) -> Callable[[], None]:
    """FLUX v1's step through the blocks that the adapters are on. Its C++ object can't be made with fewer than 57."""
    blocks, inputs = model.transformer_blocks[0], compiled.inputs()
    sin_cos = model.pos_embed(torch.cat([inputs["txt_ids"], inputs["img_ids"]]))[0]
    image, text = model.x_embedder(inputs["hidden_states"]), model.context_embedder(inputs["encoder_hidden_states"])
    temb, cut = model.time_text_embed(inputs["timestep"].to(image), inputs["pooled_projections"]), text.shape[1]
    *rotations, joint_rotary = map(blocks.pack_rotemb, (sin_cos[:, cut:], sin_cos[:, :cut], sin_cos))

    def step() -> None:
        streams = image, text
        for index in range(compiled.LIVE[0]):
            streams = blocks.m.forward_layer(index, *streams, temb, *rotations)
        joint = torch.cat(streams[::-1], 1)
        for index in range(compiled.LIVE[1]):
            joint = blocks.m.forward_single_layer(index, joint, temb, joint_rotary)

    return step


def compare(model: Any, step: Callable[[], object], checkpoint: Path) -> None:
    bare = median_time(step)
    print(f"  bare: {1000 * bare:.1f} ms", flush=True)
    graft = loragraft.attach(model, loragraft.Settings(capture=False), checkpoint=checkpoint)
    for family, number, settings in CASES:
        path = compiled.write_adapter(checkpoint.with_name(f"{family}{number}.safetensors"), family, number)
        graft.settings = loragraft.Settings(capture=False, **settings)
        report = graft.apply({path: 1})
        kept = [row.retained for row in report.layers]
        routes = "+".join(sorted({row.route for row in report.layers}))
        print(
            f"  {family} {number} {settings or ''}: {beside(median_time(step), bare)}, {routes}, keeps "
            f"{statistics.mean(kept):.0%} (worst {min(kept):.0%}), applied in {report.seconds:.2f} s",
            flush=True,
        )
        graft.apply({})
        if family == "lora" and hasattr(model, "update_lora_params"):
            loading = seconds(model.update_lora_params, str(path))
            print(f"    nunchaku's own loader: {beside(median_time(step), bare)}, applied in {loading:.2f} s")
            model.reset_lora()
    print(f"  bare again: {median_time(step) / bare:.3f}×")
    graft.detach()


def switch(model: Any, folder: Path) -> None:
    from nunchaku.lora.flux.compose import compose_lora

    path = compiled.write_adapter(folder / "whole lora.safetensors", "lora", 32, blocks=compiled.WHOLE)
    graft = loragraft.attach(model, loragraft.Settings(capture=False))
    graft.apply({path: 1})
    switches = []
    for _ in range(3):
        os.utime(path)  # so that it counts as another file
        switches.append(seconds(graft.apply, {path: 1}))
    strength, removal = seconds(graft.apply, {path: 0.5}), seconds(graft.apply, {})
    graft.detach()
    print(f"  switch {statistics.median(switches):.2f} s, change of strength {strength:.3f}, removal {removal:.2f}")
    own = [seconds(lambda: model.update_lora_params(compose_lora([(str(path), 1.0)]))) for _ in range(2)]
    print(f"    nunchaku's own loader, as SD.Next calls it: {min(own):.2f} s", flush=True)
    model.reset_lora()


def capture(model: Any, checkpoint: Path) -> None:
    """Of a capture's 48 steps, the first and about every sixth are replayed."""
    step = partial(model, **compiled.inputs())
    step()
    bare = seconds(step)
    with tempfile.TemporaryDirectory() as folder:
        settings, grafts = loragraft.Settings(data_dir=folder), []
        attaching = seconds(lambda: grafts.append(loragraft.attach(model, settings, checkpoint=checkpoint)))
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        replayed, other = seconds(step), seconds(step)
        peak = (torch.cuda.max_memory_allocated() - held) / 1e6
        print(f"  attach {attaching:.2f} s; a step: bare {bare:.2f} s, replayed {replayed:.2f}, others {other:.2f}")
        print(f"  torch's peak memory: {peak:.0f} MB over the model's", flush=True)
        grafts[0].detach()


def driver_free_bytes() -> int:
    """The driver's count, as the C++ side has a pool of its own. That keeps what a step has used."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def full(model: Any, folder: Path) -> None:
    """A rank-256 LoRA on a card with room for it, and on one without."""
    step, path = partial(model, **compiled.inputs()), folder / "wide lora.safetensors"
    if not path.exists():
        compiled.write_adapter(path, "lora", 256, blocks=compiled.WHOLE)
    bare, graft = median_time(step), loragraft.attach(model, loragraft.Settings(capture=False))
    print(f"  bare: {1000 * bare:.0f} ms", flush=True)
    for is_full in (False, True):
        step()
        ballast = torch.empty(is_full * (driver_free_bytes() - FULL_CARD_FREE_BYTES), dtype=torch.uint8, device="cuda")
        before, report = driver_free_bytes(), graft.apply({path: 1})
        taken, added = beside(median_time(step), bare), (before - driver_free_bytes()) / 1e6
        where = "in RAM" if any("stay in RAM" in warning for warning in report.warnings) else "on the GPU"
        print(f"  factors {where}: {taken}, {added:+,.0f} MB, applied in {report.seconds:.1f} s", flush=True)
        graft.apply({})
        del ballast
        torch.cuda.empty_cache()
    graft.detach()


def main(parts: list[str]) -> None:
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        if "v2" in parts:
            print(f"bfloat16: {1000 * float_step():.1f} ms")
            print("FLUX V2")
            checkpoint = compiled.write_checkpoint(Path(folder, "small.safetensors"), compiled.LIVE)
            model = compiled.load_v2(checkpoint)
            compare(model, partial(model, **compiled.inputs()), checkpoint)
        if {"v1", "switch", "capture", "full"} & set(parts):
            print("FLUX v1")
            checkpoint = compiled.write_checkpoint(Path(folder, "whole.safetensors"), compiled.WHOLE)
            model = compiled.load_v1(checkpoint)
            if "v1" in parts:
                compare(model, first_blocks(model), checkpoint)
            if "switch" in parts:
                switch(model, Path(folder))
            if "capture" in parts:
                capture(model, checkpoint)
            if "full" in parts:
                full(model, Path(folder))
                print("FLUX v1 under its own offload")
                full(compiled.load_v1(checkpoint, offload=True), Path(folder))


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:] or ["v2", "v1", "switch", "capture", "full"])
