"""Each scenario runs on the stand-in, and on a real ComfyUI too if COMFYUI_DIR names one."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loragraft import demo
from tests.comfyui.harness import ComfyUI

HOSTS = ["standin", *(["real"] if os.environ.get("COMFYUI_DIR") else [])]
SHAPES = {
    "double_blocks.0.img_attn.qkv": (768, 256),
    "double_blocks.1.img_mlp.2": (256, 1024),
    "single_blocks.0.modulation.lin": (768, 256),
    "single_blocks.1.linear2": (256, 1280),
    "img_in": (256, 64),
}
"""Layers of the built-in model. Most formats leave the last one float."""


def write_adapters(folder):
    """Beside the built-in `gold` (a LoRA) and `glow` (a LoKr), which have diffusers' and LyCORIS' names."""
    generator = torch.Generator().manual_seed(0)

    def lora(stem, rows, columns, size=0.03):
        up, down = torch.randn(rows, 4, generator=generator), torch.randn(4, columns, generator=generator)
        return {f"{stem}.lora_up.weight": up * size, f"{stem}.lora_down.weight": down / columns**0.5}

    def on_layers():
        return {k: v for name, shape in SHAPES.items() for k, v in lora(f"diffusion_model.{name}", *shape).items()}

    first, words = on_layers(), lora("lora_te1_text_model_encoder_layers_0_mlp_fc1", 256, 128, 0.5)
    norm = {"diffusion_model.single_blocks.0.norm.query_norm.diff": torch.randn(64, generator=generator)}
    bias = {"diffusion_model.img_in.diff_b": torch.randn(256, generator=generator) / 10}
    wide = lora("diffusion_model.img_in", 256, 128, 0.15) | {
        "diffusion_model.img_in.reshape_weight": torch.tensor([256, 128])
    }
    files = {
        "first": first,
        "second": on_layers(),
        "norms": norm | bias,
        "biases": bias,
        "words": words,
        "t5": lora("lora_te3_encoder_block_0_layer_1_DenseReluDense_wo", 128, 256, 0.5),
        "worded": first | words,
        "control": wide,
        "stray": first | lora("diffusion_model.<img src=x onerror=window.injected=1>", 4, 4),
        "singles": {key: tensor for key, tensor in load_file(demo.LORA).items() if "single_" in key},
        "sdxl": lora("lora_unet_input_blocks_4_1_proj_in", 640, 640),
    }
    for name, tensors in files.items():
        save_file(tensors, folder / f"{name}.safetensors")
    (folder / "torn.safetensors").write_bytes(demo.LORA.read_bytes()[:-999])
    (folder / "styles").mkdir()
    shutil.copy(demo.LORA, folder / "styles" / "shiny v1.5.safetensors")


@pytest.fixture(scope="session", params=HOSTS)
def comfy(request, tmp_path_factory):
    server = ComfyUI(tmp_path_factory.mktemp(request.param), real=request.param == "real")
    write_adapters(server.loras)
    with server:
        yield server


@pytest.fixture(autouse=True)
def only_formats_that_load(request):
    format = request.node.callspec.params.get("format", "") if hasattr(request.node, "callspec") else ""
    if format.startswith("Q") and not request.getfixturevalue("comfy").has_gguf:
        pytest.skip("needs ComfyUI-GGUF")
