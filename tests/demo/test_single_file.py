"""`--model` as one file."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from loragraft import demo
from loragraft.cli import models, single_file
from loragraft.cli.configs import empty_model
from loragraft.cli.main import main
from tests.demo.test_models import load, sdnq_types

SAMPLING = ["--device", "cpu", "--width", "64", "--height", "64", "--steps", "4"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def weights():
    return load_file(demo.MODEL / "transformer" / "diffusion_pytorch_model.safetensors")


def write_gguf(path, weights):
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in weights.items():
        is_large = tensor.dim() == 2 and "blocks" in name
        kind = gguf.GGMLQuantizationType.Q8_0 if is_large else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def picture(*words):
    assert main(["generate", f"a fox <lora:{demo.LOKR}>", *map(str, words), *SAMPLING, "--out", "fox.png"]) == 0
    with Image.open("fox.png") as image:
        return np.array(image, float)


def test_one_file_draws_what_its_folder_draws(weights):
    shutil.copytree(demo.MODEL, "folder")
    save_file(weights, "one.safetensors")
    write_gguf("one.gguf", weights)
    expected = picture("--model", "folder")
    assert np.array_equal(picture("--model", "one.safetensors", "--components", "folder"), expected)
    assert 0 < np.abs(picture("--model", "one.gguf", "--components", "folder") - expected).mean() < 2


@pytest.mark.parametrize("name", ["one.safetensors", "one.gguf"])
def test_what_generates_nothing_needs_only_the_file(weights, name, capsys):
    save_file(weights, name) if name == "one.safetensors" else write_gguf(name, weights)
    assert main(["inspect", str(demo.LOKR), "--model", name]) == 0
    assert "hosted      40 layers" in capsys.readouterr().out
    assert main(["export", str(demo.LORA), "-o", "out.safetensors", "--model", name, "--device", "cpu"]) == 0
    assert main(["generate", "a fox", "--model", name]) == 1
    assert "give --components" in capsys.readouterr().err


def test_fp8_stays_fp8_and_its_scales_are_applied(weights):
    name = "transformer_blocks.0.attn.to_q"
    narrow = {key: value.to(torch.float8_e4m3fn) for key, value in weights.items()}
    save_file(narrow, "plain.safetensors")
    assert load("--model", "plain.safetensors").get_submodule(name).weight.dtype == torch.float8_e4m3fn
    scaled = {f"{name}.weight": narrow[f"{name}.weight"], f"{name}.scale_weight": torch.tensor(0.25)}
    save_file(weights | scaled | {"scaled_fp8": torch.zeros(0)}, "scaled.safetensors")
    found = load("--model", "scaled.safetensors").get_submodule(name).weight
    assert torch.equal(found, narrow[f"{name}.weight"].float() / 4)


def test_the_original_names_of_flux_give_its_configuration():
    shapes = {"img_in": (3072, 384), "txt_in": (3072, 4096), "vector_in.in_layer": (3072, 768)}
    shapes |= {"final_layer.linear": (64, 3072), "single_blocks.0.linear1": (21504, 3072)}
    shapes |= {f"double_blocks.{n}.img_attn.norm.query_norm.scale": (128,) for n in range(2)}
    model = empty_model("fill", single_file._flux_config(shapes))
    assert (len(model.transformer_blocks), len(model.single_transformer_blocks)) == (2, 1)
    assert (model.x_embedder.weight.shape, model.proj_out.weight.shape) == ((3072, 384), (64, 3072))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: load_file(demo.LORA), "is an adapter"),
        (lambda weights: {"a.weight": torch.ones(2, 2)}, "no denoiser that loragraft knows"),
        (lambda weights: weights | {"proj_out.qweight": torch.ones(2)}, "is quantized in a way"),
        (lambda weights: {key: value for key, value in weights.items() if key != "proj_out.bias"}, "does not fit"),
    ],
)
def test_a_file_that_is_no_whole_denoiser_is_named(weights, change, message):
    save_file(change(weights), "odd.safetensors")
    with pytest.raises(ValueError, match=f"'odd.safetensors' .*{message}"):
        load("--model", "odd.safetensors")


def test_half_a_gguf_file_is_to_be_downloaded_again(weights, tmp_path):
    write_gguf("one.gguf", weights)
    (tmp_path / "one.gguf").write_bytes((tmp_path / "one.gguf").read_bytes()[:100_000])
    with pytest.raises(ValueError, match="download it again"):
        models.load_without_weights("one.gguf")


def test_only_the_denoiser_of_a_folder_is_loaded_where_that_is_enough():
    shutil.copytree(demo.MODEL / "transformer", "folder/transformer")
    shutil.copy(demo.MODEL / "model_index.json", "folder")
    loaded = load("--model", "folder", "--quantize", "int8", denoiser_only=True)
    assert set(vars(loaded)) == {"transformer"} and sdnq_types(loaded.transformer) == {"int8"}
