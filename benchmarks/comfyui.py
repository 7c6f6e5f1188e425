"""loragraft's loader beside ComfyUI's own, in a real ComfyUI and through its `/prompt`.

    COMFYUI_DIR=~/ComfyUI python -m benchmarks.comfyui error [FORMAT ...]
    COMFYUI_DIR=~/ComfyUI python -m benchmarks.comfyui speed [FORMAT ...]    (needs a GPU)

`error` draws with the built-in model, and `speed` times random FLUX.1-size blocks. See tests/comfyui/harness.py for
the other variables.
"""

import argparse
import random
import runpy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from loragraft import demo
from tests.comfyui import harness
from tests.comfyui.harness import ComfyUI, Node, built_in, encode, flux, ours, probe, sample, settings

WEIGHTS = runpy.run_path(str(harness.HERE / "models" / "weights.py"))
RANK = 32
calibrated: set[str] = set()


def write_lora(path: Path, norms: dict[str, tuple[Sequence[int], float]], seed: int) -> str:
    """A random LoRA, whose change of each layer has the given shape and about the given norm."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, ((rows, columns), norm) in norms.items():
        up, down = torch.randn(rows, RANK, generator=generator), torch.randn(RANK, columns, generator=generator)
        tensors[f"diffusion_model.{name}.lora_up.weight"] = (up * norm / (rows * RANK) ** 0.5).bfloat16()
        tensors[f"diffusion_model.{name}.lora_down.weight"] = (down / columns**0.5).bfloat16()
    save_file(tensors, path)
    return path.name


def error(comfy: ComfyUI, formats: Sequence[str]) -> None:
    """The latents' distance from the float model's with the same LoRA, over 8 prompts with 4 seeds each."""
    state = WEIGHTS["built_in"](demo.MODEL)
    linears = {key.removesuffix(".weight"): w for key, w in state.items() if "_blocks." in key and w.ndim == 2}
    norms = {name: (weight.shape, 0.01 * float(weight.norm())) for name, weight in linears.items()}
    faint = write_lora(comfy.loras / "faint.safetensors", norms, 0)
    # ComfyUI's loader can't place the diffusers names of `gold` in a GGUF model's fused layers by itself.
    save = Node("LoragraftSave", model=ours(flux("float"), demo.LORA.name), filename_prefix="loras/gold", rank=256)
    comfy.run(save)
    prompts = demo.names()[::41][:8]

    def draw(model: Node) -> torch.Tensor:
        return torch.cat(
            comfy.values(*(sample(model, encode(text), seed, batch=4) for seed, text in enumerate(prompts)))
        )

    loras = (faint, "gold_00001_.safetensors")
    truths = [draw(built_in(flux("float"), name)) for name in loras]
    print("| Format | 1% LoRA: built-in | loragraft | `gold`: built-in | loragraft |\n|---|---|---|---|---|")
    for format in formats:
        errors = [
            (draw(loader(flux(format), name)) - truth).norm() / truth.norm()
            for name, truth in zip(loras, truths, strict=True)
            for loader in (built_in, ours)
        ]
        print(f"| {format} | " + " | ".join(f"{each:.2%}" for each in errors) + " |", flush=True)


def speed(comfy: ComfyUI, formats: Sequence[str], rounds: int, steps: int = 12) -> None:
    """Medians of a step, and of the sampler's whole run after a change of strength, at 1024 × 1024.

    The two loaders take turns at going first. The ratio is loragraft's step over the built-in loader's, round by round.
    """
    comfy.poll_seconds = 0.25  # each answer holds up the sampler's Python
    norms = {name: (shape, 1.0) for name, shape in WEIGHTS["full_size_linears"]().items()}
    paths = [comfy.loras / f"random{seed}.safetensors" for seed in range(4)]
    files = [path.name if path.exists() else write_lora(path, norms, seed) for seed, path in enumerate(paths)]

    def measure(model: Node, steps: int) -> tuple[float, float]:
        """A step and the run, in milliseconds."""
        measured = probe("Disturb", model=model, action="measure")
        latent = sample(measured, Node("RandomConditioning"), steps=steps, size=1024)
        run = comfy.run(probe("Messages", after=latent))
        times = {event: data["timestamp"] for event, data in run.history["status"]["messages"]}
        seconds = [data["seconds"] for event, data in run.values[0] if event == "step"]
        return 1000 * statistics.median(seconds), times["execution_success"] - times["execution_start"]

    def chain(model: Node, loader: Callable[..., Node], count: int) -> Node:
        for name in files[:count]:
            model = loader(model, name, random.uniform(0.5, 1))
        return model

    print("| Format | LoRAs | Step, ms: bare | built-in | loragraft | Run, ms: built-in | loragraft | Ratio |")
    for format in formats:
        model = Node("RandomFlux", format=format)
        measure(model, 1)  # loads the model
        bare, _ = measure(model, steps)
        if format != "float" and format not in calibrated:
            measure(settings(model), 52)  # the checkpoint's calibration, which is made once
            calibrated.add(format)
        for count in (1, 4) if format == "Q4_K" else (1,):
            results: dict[Callable[..., Node], list[tuple[float, float]]] = {built_in: [], ours: []}
            for number in range(rounds):
                for loader in (ours, built_in) if number % 2 else (built_in, ours):
                    measure(chain(model, loader, count), 1)  # reads the files, and compiles the kernels
                    results[loader].append(measure(chain(model, loader, count), steps))
            medians = [statistics.median(each[kind] for each in found) for kind in (0, 1) for found in results.values()]
            ratios = [own[0] / peer[0] for own, peer in zip(results[ours], results[built_in], strict=True)]
            times = " | ".join(f"{each:.1f}" for each in (bare, *medians))
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {format} | {count} | {times} | {ratio} |", flush=True)
        if format in ("fp8", "Q4_K"):
            accelerated, _ = measure(settings(model, accelerate=True), steps)
            print(f"| {format} | none, `accelerate` | {bare:.1f} | | {accelerated:.1f} | | | |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("error", "speed"))
    parser.add_argument("formats", nargs="*", default=harness.FORMATS)
    parser.add_argument("--rounds", type=int, default=7, help="of `speed`")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ComfyUI(Path(folder), real=True) as server:
        if chosen.suite == "error":
            error(server, chosen.formats)
        else:
            speed(server, chosen.formats, rounds=chosen.rounds)
