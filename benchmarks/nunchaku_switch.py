"""Switching adapters on FLUX.1-size Nunchaku layers, on a GPU.

    python -m benchmarks.nunchaku_switch

Two rank-32 LoRAs on all 494 block linears. A switch reads its file anew (from the system's file cache), takes the
other adapter off and folds. No kernel runs in a switch, so the layers are left uninitialised and need no kernels.

With NUNCHAKU_DIR naming a checkout of nunchaku, its own FLUX classes are timed too, and its own LoRA loading, which
is SD.Next's way. v1's C++ object is stood in for, by one that copies each tensor to the GPU.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file

import loragraft
from tests.nunchaku import build, flavours, flux_v1, real_classes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCKS = {"num_layers": 19, "num_single_layers": 38}
RANK, ROUNDS = 32, 3


def outline() -> Any:
    with torch.device("meta"):
        return FluxTransformer2DModel(**BLOCKS).bfloat16()


def models() -> Iterator[tuple[str, Any]]:
    model, layers = outline(), build.diffusers_layers()
    for name, linear in flavours.block_linears(model).items():
        kind = layers.AWQW4A16Linear if flavours.MODULATION.search(name) else layers.SVDQW4A4Linear
        model.set_submodule(name, kind(linear.in_features, linear.out_features, device="meta"))
    yield "diffusers' layers", model.to_empty(device=DEVICE)
    if "NUNCHAKU_DIR" in os.environ:
        with torch.device("meta"):
            v2 = real_classes.blank("transformers", "NunchakuFluxTransformer2DModelV2", model)._patch_model()
            v1 = real_classes.blank("transformers", "NunchakuFluxTransformer2dModel", model)
        yield "FLUX V2", v2.to_empty(device=DEVICE)
        engine = flux_v1.QuantizedFluxModel(v2)
        v1.inject_quantized_module(engine, DEVICE)._quantized_part_sd = flux_v1.python_part(engine)
        yield "FLUX v1", v1.to_empty(device=DEVICE)


def write_lora(path: Path) -> Path:
    tensors = {}
    for name, linear in flavours.block_linears(outline()).items():
        for factor, shape in (("A", (RANK, linear.in_features)), ("B", (linear.out_features, RANK))):
            tensors[f"transformer.{name}.lora_{factor}.weight"] = (torch.randn(shape, device=DEVICE) / 50).bfloat16()
    save_file(tensors, path)
    return path


def seconds(work: Callable[..., object], *arguments: object) -> float:
    settle = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    settle()
    started = time.perf_counter()
    work(*arguments)
    settle()
    return time.perf_counter() - started


def measure(model: Any, files: list[Path]) -> dict[str, list[float]]:
    graft = loragraft.attach(model, loragraft.Settings(capture=False))
    times: dict[str, list[float]] = {"first": [seconds(graft.apply, {files[1]: 1.0})], "switch": []}
    for index in range(ROUNDS):
        path = files[index % 2]
        os.utime(path)  # so that it is not taken from loragraft's cache
        times["switch"].append(seconds(graft.apply, {path: 1.0}))
    times["strength"] = [seconds(graft.apply, {path: 0.5 + index / 20}) for index in range(ROUNDS)]
    times["removal"] = [seconds(graft.apply, {})]
    graft.detach()
    return times


def own_loading(model: Any, compose_lora: Callable[..., Any], path: Path) -> None:
    model.update_lora_params(compose_lora([(str(path), 1.0)]))


def main() -> None:
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        files = [write_lora(Path(folder, f"{name}.safetensors")) for name in "ab"]
        print(f"each file: {files[0].stat().st_size / 1e6:.0f} MB; seconds, median (worst)")
        for name, model in models():
            times = measure(model, files)
            print(f"{name}:", ", ".join(f"{k} {statistics.median(t):.3f} ({max(t):.3f})" for k, t in times.items()))
            if hasattr(model, "update_lora_params"):
                from nunchaku.lora.flux.compose import compose_lora

                peer = seconds(own_loading, model, compose_lora, files[0])
                print(f"nunchaku's own loading: {peer:.2f}, {peer / statistics.median(times['switch']):.1f}× a switch")


if __name__ == "__main__":
    main()
