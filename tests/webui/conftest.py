"""Each scenario runs on the stand-in, and on a real SD.Next too if SDNEXT_DIR names one."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loragraft import demo
from tests.webui.harness import CONFIG, HOSTILE, WebUI

HOSTS = ["standin", *(["sdnext"] if os.environ.get("SDNEXT_DIR") else [])]


def write_adapters(folder):
    """Beside the built-in `gold` (a LoRA) and `glow` (a LoKr)."""
    gold = load_file(demo.LORA)
    # July's SD.Next matches only this spelling on FLUX.
    native = {key.replace("lora_A", "lora_down").replace("lora_B", "lora_up"): value for key, value in gold.items()}
    save_file(native, folder / "native.safetensors")
    save_file(
        gold,
        folder / "triggered.safetensors",
        {"ss_tag_frequency": '{"gilded": 9}', "modelspec.trigger_phrase": "gilded"},
    )
    save_file(native, folder / "distilled.safetensors", {"pdd_num_steps": "4"})
    save_file({key: value for key, value in gold.items() if "single_" in key}, folder / "singles.safetensors")
    stray = {f"{HOSTILE}\nERROR forged.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    save_file(gold | stray, folder / "stray.safetensors")
    save_file(gold | {"bundle_emb.gilded.clip_l": torch.ones(1, 128)}, folder / "bundled.safetensors")
    (folder / "torn.safetensors").write_bytes(demo.LORA.read_bytes()[:-999])
    (folder / "styles").mkdir()
    shutil.copy(demo.LORA, folder / "styles" / "my_lowpoly v1.5.safetensors")
    encoder = load_file(demo.MODEL / "text_encoder" / "model.safetensors")
    rows, cols = next(weight.shape for key, weight in encoder.items() if key.endswith("layers.0.mlp.fc1.weight"))
    noise = torch.Generator().manual_seed(0)
    pair = {"down": torch.randn(4, cols, generator=noise), "up": torch.randn(rows, 4, generator=noise)}
    clip = {f"lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_{side}.weight": pair[side] for side in pair}
    save_file(gold | clip, folder / "worded.safetensors")
    save_file(clip, folder / "words_only.safetensors")
    first = min(gold).partition(".lora_")[0]
    save_file(
        {key: value * (torch.nan if first in key else 1) for key, value in gold.items()}, folder / "nan.safetensors"
    )
    save_file({key: torch.zeros_like(value) for key, value in gold.items()}, folder / "zeros.safetensors")
    elsewhere = {key if first in key else key.replace("blocks.", "blocks.9"): value for key, value in gold.items()}
    save_file(elsewhere, folder / "one_in_forty.safetensors")
    lengths = {key.replace("lora_B.weight", "dora_scale"): value[:, :1] * 0 + 1 for key, value in gold.items()}
    save_file(gold | {key: value for key, value in lengths.items() if "dora" in key}, folder / "dora.safetensors")
    t5 = {f"text_encoder_2.encoder.block.0.layer.1.DenseReluDense.wi_0.lora_{side}.weight": pair[side] for side in pair}
    save_file({key: value.clone() for key, value in t5.items()} | native, folder / "t5.safetensors")
    sdxl = "lora_unet_input_blocks_4_1_transformer_blocks_1_attn2_to_k"
    pair = {"down": torch.ones(4, 2048), "up": torch.ones(640, 4)}
    save_file({f"{sdxl}.lora_{side}.weight": pair[side] for side in pair}, folder / "sdxl_style.safetensors")


@pytest.fixture(scope="session", params=HOSTS)
def server(request, tmp_path_factory):
    if request.param == "standin":
        pytest.importorskip("gradio")
    webui = WebUI(tmp_path_factory.mktemp(request.param), real=request.param == "sdnext")
    write_adapters(webui.loras)
    webui.install()
    try:
        webui.start()
        webui.base, webui.gold = webui.picture(), webui.picture("<lora:gold:1>")
        yield webui
    finally:
        webui.stop()


@pytest.fixture
def webui(server):
    """The running WebUI, with `base` and `gold`: its first pictures without and with an adapter."""
    yield server
    server.post("options", **CONFIG)


@pytest.fixture
def spoiled(server):
    """The same, for a test that leaves the model or its calibration changed."""
    yield server
    server.post("unload-checkpoint")  # first, since that saves an unfinished capture
    shutil.rmtree(server.calibrations, ignore_errors=True)
    server.reload(**CONFIG)
