"""Faults that people meet with fp8, bitsandbytes, GGUF and torchao models, on a tiny FLUX.1."""

import pytest
import torch

import loragraft
from tests.support.files import write_lora
from tests.support.layers import quantize_as
from tests.support.models import changes, error, run_flux, tiny_flux

NAMES = ["transformer_blocks.0.attn.to_q", "single_transformer_blocks.1.proj_mlp"]


@torch.no_grad()
def check(tmp_path, model, kind, size=0.02):
    """The pair matches on its layers, reaches the model's output the same way twice, and leaves."""
    path, base = tmp_path / "a.safetensors", run_flux(model)
    expected = write_lora(path, model, NAMES, size=size)
    graft = loragraft.attach(model, loragraft.Settings(capture=False))
    assert {layer.kind for layer in graft.model.layers if layer.name in NAMES} == {kind}
    outputs = []
    for _ in range(2):
        found = changes(model, NAMES, lambda: graft.apply({path: 1.0}))
        assert all(error(found[name], expected[name]) < 2e-3 for name in NAMES)
        outputs += [run_flux(model), run_flux(model)]
        graft.apply({})
        assert torch.equal(run_flux(model), base)
    assert all(torch.equal(output, outputs[0]) for output in outputs) and not torch.equal(outputs[0], base)
    assert {(row.name, row.exact) for row in graft.apply({path: 1.0}).layers} == {(name, True) for name in NAMES}


SMALL = 2e-3
"""Gives entries of 3.5e-4. These weights reach 0.088, so most of e4m3's steps are ten or twenty times that."""


def test_a_small_change_survives_layerwise_casting(tmp_path):
    model = tiny_flux(None)
    model.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn, compute_dtype=torch.float32)
    check(tmp_path, model, "fp8-cast", SMALL)


@pytest.mark.parametrize("name", ["fp8-one-scale", "fp8-row-scales", "fp8-block-scales"])
def test_a_small_change_survives_scaled_fp8(tmp_path, name):
    model = tiny_flux(None)
    quantize_as(model, name)
    check(tmp_path, model, "fp8-scaled", SMALL)


@pytest.mark.parametrize(("name", "kind"), [("bnb-nf4", "bnb-4bit"), ("gguf-q4", "gguf")])
def test_the_stored_shape_is_not_the_layers(tmp_path, name, kind):
    model = tiny_flux(None)
    quantize_as(model, name)
    assert model.get_submodule(NAMES[0]).weight.shape != (128, 128)
    check(tmp_path, model, kind)


def test_torchao_needs_no_config(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = tiny_flux(None)
    quantize_(model, Int8WeightOnlyConfig())
    assert "quantization_config" not in model.config
    check(tmp_path, model, "torchao")
