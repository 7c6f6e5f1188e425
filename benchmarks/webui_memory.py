"""Whole FLUX.1 at uint4 in a real SD.Next whose process may take 6 GB of the GPU: bare, with adapters, and bare again.

    SDNEXT_DIR=~/sdnext python -m benchmarks.webui_memory [--tiny]

The offload is balanced, as SD.Next sets it for a card of that size. The denoiser's weights are random, and the text
encoders and the VAE are the built-in model's. This file is also the extension that sets the cap and reads the memory.
"""

import argparse
import copy
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

CARD_GB = 6
OPTIONS = {"diffusers_offload_mode": "balanced", "diffusers_offload_min_gpu_memory": 0, "cuda_dtype": "BF16"}
OPTIONS |= {"diffusers_offload_max_gpu_memory": 0.6, "diffusers_offload_never": "", "sdnq_quantize_weights": []}
COLUMNS = ("Peak, MB", "Left on the GPU, MB", "Distance from the first image", "Seconds", "Warnings")


def denoiser_config(tiny: bool) -> dict[str, int]:
    heads, double, single = (1, 2, 3) if tiny else (24, 19, 38)
    sizes = {"joint_attention_dim": 128, "pooled_projection_dim": 128}
    return {"num_attention_heads": heads, "num_layers": double, "num_single_layers": single, **sizes}


def act_as_a_small_card(config: dict[str, int]) -> None:
    """In the WebUI's process."""
    import diffusers
    import torch
    from pipelines import generic

    from modules import devices, script_callbacks, sd_offload, shared

    def load_transformer(*_: Any, **__: Any) -> torch.nn.Module:
        """Each block has the codes of one block. SDNQ leaves one layer of the first in float."""
        sdnq = sys.modules.get("modules.sdnq") or sys.modules["sdnq"]
        torch.manual_seed(0)
        with torch.device(devices.device):
            model = diffusers.FluxTransformer2DModel(**config | {"num_layers": 2, "num_single_layers": 1})
        torch.nn.Module.to(model, devices.dtype).requires_grad_(False).eval()
        model = sdnq.sdnq_post_load_quant(model, weights_dtype="uint4").cpu()
        lists = {"num_layers": model.transformer_blocks, "num_single_layers": model.single_transformer_blocks}
        for count, blocks in lists.items():
            blocks.extend([copy.deepcopy(blocks[-1]) for _ in range(config[count] - len(blocks))])
        model.register_to_config(**config)
        model.register_forward_hook(lambda *_: note_peak())
        return model

    def note_peak() -> None:
        """After each step, since the WebUI resets the counter."""
        peaks.append(torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0)

    def memory() -> dict[str, int]:
        """The peak since the last call, and what stays once the denoiser has made way for another component."""
        note_peak()
        sd_offload.apply_balanced_offload_to_module(shared.sd_model.transformer, force=True)
        found = {"peak": max(peaks), "left": 0}
        peaks.clear()
        if torch.cuda.is_available():
            found["left"] = torch.cuda.memory_allocated()
            found["failed allocations"] = torch.cuda.memory_stats()["num_ooms"]
            torch.cuda.reset_peak_memory_stats()
        return found

    peaks: list[int] = []
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(CARD_GB * 1e9 / torch.cuda.get_device_properties(0).total_memory)
    shared.gpu_memory = CARD_GB
    generic.load_transformer = load_transformer
    script_callbacks.on_app_started(lambda *_: shared.api.add_api_route("/memory", memory, methods=["POST"]))


def write_adapters(folder: Path, tiny: bool) -> None:
    """On every linear of every block."""
    import diffusers
    import torch
    from safetensors.torch import save_file

    from benchmarks.speed_models import Bench

    bench = Bench("cuda" if torch.cuda.is_available() else "cpu")
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(**denoiser_config(tiny))
    for family, size in (("lora", 256), ("lokr", 4)):
        tensors = {
            f"transformer.{name}.{key}": tensor.cpu()
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear) and "transformer_blocks" in name
            for key, tensor in bench.factors(family, size, layer.out_features, layer.in_features).items()
        }
        save_file(tensors, folder / f"{family}{size}.safetensors")


def run_requests(webui: Any, size: int, steps: int) -> None:
    def row(name: str, work: Callable[[], Any]) -> None:
        started = time.perf_counter()
        picture = work()
        seconds, memory = time.perf_counter() - started, webui.post("/memory")
        pictures.extend([] if picture is None else [picture])
        distance = "" if picture is None else "identical" if picture == pictures[0] else picture.distance(pictures[0])
        report = webui.get("loragraft/report")
        cells = [name, f"{memory['peak'] / 1e6:,.0f}", f"{memory['left'] / 1e6:,.0f}", distance, f"{seconds:.1f}"]
        print("| " + " | ".join(map(str, [*cells, report["headline"], report["warnings"], memory])) + " |", flush=True)

    def calibrate() -> None:
        status = webui.post("loragraft/calibrate", prompts=["sun"], size=size, steps=3 * steps)
        assert status["calibration"]["state"] == "stored", status

    pictures: list[Any] = []
    generate = partial(webui.picture, width=size, height=size, steps=steps)
    print("| Request | " + " | ".join(COLUMNS) + " |\n|---" + "|---" * len(COLUMNS) + "|", flush=True)
    row("No adapter", generate)
    row("LoRA, rank 256", partial(generate, "<lora:lora256:1>"))
    row("LoKr, factor 4", partial(generate, "<lora:lokr4:1>"))
    row("Calibrate now", calibrate)
    row("No adapter again", generate)


def main() -> None:
    from tests.webui.harness import WebUI

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the benchmark itself on any machine")
    tiny = parser.parse_args().tiny
    os.environ["DENOISER_CONFIG"] = json.dumps(denoiser_config(tiny))
    with tempfile.TemporaryDirectory() as data, ThreadPoolExecutor() as pool:
        webui = WebUI(Path(data), real=True)
        webui.install()
        shutil.copy(__file__, webui.data / "extensions" / "probe" / "scripts")
        try:
            started = pool.submit(webui.start, **OPTIONS, loragraft_capture=True)
            write_adapters(webui.loras, tiny)
            started.result()
            webui.post("refresh-loras")
            webui.post("/memory")  # loading has a peak of its own
            run_requests(webui, size=64 if tiny else 1024, steps=2)
        except Exception:
            print(webui.log(), file=sys.stderr)
            raise
        finally:
            webui.stop()


if __name__ == "__main__":
    main()
else:
    act_as_a_small_card(json.loads(os.environ["DENOISER_CONFIG"]))
