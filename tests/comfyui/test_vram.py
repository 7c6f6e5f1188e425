"""Factors follow their layers under each way that a real ComfyUI has of filling a GPU. Each starts a server."""

import os

import pytest
import torch
from safetensors.torch import save_file

from tests.comfyui.conftest import SHAPES
from tests.comfyui.harness import ComfyUI, flux, ours, probe, sample, settings
from tests.comfyui.test_layers import assert_arrives, outputs, write

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("COMFYUI_DIR" not in os.environ, reason="COMFYUI_DIR is not set")]
FLAGS = {
    "dynamic": [],
    "dynamic-full": ["--vram-headroom", "1000", "--reserve-vram", "1000"],
    "novram": ["--novram"],
}
RANK = 256
LAYERS = {name: shape for name, shape in SHAPES.items() if "_blocks." in name}
FACTOR_BYTES = 2 * RANK * sum(map(sum, LAYERS.values()))


@pytest.fixture(scope="module", params=FLAGS)
def comfy(request, tmp_path_factory):
    server = ComfyUI(tmp_path_factory.mktemp(request.param), real=True, arguments=FLAGS[request.param])
    server.mode, tensors = request.param, {}
    for name, (rows, columns) in LAYERS.items():
        tensors[f"diffusion_model.{name}.lora_up.weight"] = torch.randn(rows, RANK) / 300
        tensors[f"diffusion_model.{name}.lora_down.weight"] = torch.randn(RANK, columns) / 30
    save_file(tensors, server.loras / "wide.safetensors")
    with server:
        assert ("DynamicVRAM support detected" in server.log.read_text()) == request.param.startswith("dynamic")
        yield server


def allocated(comfy, model):
    """On the GPU, after the last step."""
    (messages,) = comfy.values(probe("Messages", after=sample(probe("Disturb", model=model, action="measure"))))
    return [data["memory"] for event, data in messages if event == "step"][-1]


@pytest.mark.parametrize("format", ["fp8", "int8", "Q8_0"])
def test_factors_stay_on_the_gpu_only_beside_their_weights(comfy, format):
    model = settings(flux(format), calibration="off")
    adapted = ours(model, "wide.safetensors")
    allocated(comfy, adapted)  # libraries allocate their workspaces
    before, during, after = (allocated(comfy, each) for each in (model, adapted, model))
    share = (during - before) / FACTOR_BYTES
    assert 0.9 < share < 1.5 if comfy.mode == "dynamic" else share < 0.1
    assert after - before < 0.1 * FACTOR_BYTES


@pytest.mark.parametrize("format", ["float", "fp8", "int8", "Q8_0"])
def test_an_adapter_arrives_wherever_the_weights_rest(comfy, format):
    model, (oracle, name) = flux(format), write(comfy, "lokr", format)
    assert_arrives(oracle, 1.0, *comfy.values(outputs(model), outputs(ours(model, name))))
