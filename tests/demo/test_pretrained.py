"""Every command on a model that others trained: an unconditional UNet in diffusers' earliest layout and names."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from loragraft.cli import models
from loragraft.cli.main import main
from tests.demo.test_models import load
from tests.support.files import linears, write_lora

MODEL = "google/ddpm-cifar10-32"
QUANTIZED = ["--model", MODEL, "--quantize", "uint4", "--device", "cpu"]


@pytest.fixture(autouse=True)
def adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unet = models.load_without_weights(MODEL).unet
    write_lora(tmp_path / "style.safetensors", unet, linears(unet, "attentions"), size=0.1)


def test_inspect_knows_its_adapters(capsys):
    assert main(["inspect", "style.safetensors", "--model", MODEL]) == 0
    said = capsys.readouterr().out
    assert "probably DDPM" in said and "hosted      24 layers" in said and "skipped     0 keys" in said


def test_it_generates_from_tags_alone(capsys):
    words = [*QUANTIZED, "--steps", "2", "--grid", "0,1", "--out", "grid.png"]
    assert main(["generate", "<lora:style.safetensors>", *words]) == 0
    cells = np.array(Image.open("grid.png"))[-32:]
    assert not np.array_equal(cells[:, :32], cells[:, 32:])
    assert main(["generate", "a cat <lora:style.safetensors>", *words]) == 1
    assert "is unconditional" in capsys.readouterr().err


def test_it_calibrates_and_restores_from_its_own_checkpoint(capsys):
    assert main(["calibrate", *QUANTIZED, "--count", "2", "--steps", "2", "--calibration", "rms"]) == 0
    assert "4 forwards" in capsys.readouterr().out
    assert main(["restore", *QUANTIZED, "--rank", "8", "--calibration", "rms", "-o", "fix.safetensors"]) == 0
    assert "46 compressed to rank 8" in (said := capsys.readouterr().out) and "rms SVD" in said
    assert main(["inspect", "fix.safetensors", "--model", MODEL, "--json"]) == 0
    assert '"mid_block.attentions.0.to_q"' in capsys.readouterr().out


def test_its_one_file_loads_and_its_convolutions_are_quantized_on_request():
    file = hf_hub_download(MODEL, "diffusion_pytorch_model.safetensors")
    unet = load("--model", file, "--quantize", "int8", "--quantize-conv")
    assert hasattr(unet.mid_block.resnets[0].conv1, "sdnq_dequantizer")
