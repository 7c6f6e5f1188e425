"""GPTQModel's real torch classes, with and without an EoRA correction. Skipped where it is not installed."""

import copy

import pytest
import torch
from torch import nn

import loragraft
from tests.support import oracles
from tests.support.files import write_lora
from tests.support.layers import KINDS, float_linear
from tests.support.models import error

NAMES = [name for name in KINDS if name.startswith("gptqmodel")]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def host(tmp_path, name):
    kind = KINDS[name]
    model = nn.ModuleDict({"layer": kind(float_linear())[0]})
    change = write_lora(tmp_path / "a.safetensors", model, ["layer"], size=0.2)["layer"]
    x = torch.randn(2, 20, 256, generator=torch.Generator().manual_seed(0)).to(kind.dtype)
    return model, loragraft.attach(model, loragraft.Settings(capture=False)), x, x.float() @ change.T


@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_adds_to_the_correction_and_leaves_it_in_place(tmp_path, name):
    model, graft, x, change = host(tmp_path, name)
    correction, base = model.layer.adapter, model.layer(x)
    assert (correction is not None) == ("eora" in name)
    write_lora(tmp_path / "b.safetensors", model, ["layer"], seed=1)
    graft.apply({tmp_path / "b.safetensors": 1.0})
    graft.apply({tmp_path / "a.safetensors": 1.0})
    assert model.layer.adapter is correction
    assert error(model.layer(x) - base, change) < (1e-2 if x.dtype == torch.bfloat16 else 2e-3)
    assert torch.equal(copy.deepcopy(model).layer(x), model.layer(x))
    graft.apply({})
    assert model.layer.adapter is correction and torch.equal(model.layer(x), base)


def test_a_probe_recasts_neither_the_scales_nor_the_correction(tmp_path):
    model, graft, _, _ = host(tmp_path, "gptqmodel-awq-eora-bf16")
    model.norm = nn.LayerNorm(4, dtype=torch.bfloat16)
    scales, down = model.layer.scales, model.layer.adapter.lora_A
    assert scales.dtype == down.dtype == torch.float16
    graft.apply({oracles.write("dora", tmp_path, oracles.tree({"layer": float_linear()})).path: 1.0})
    assert model.layer.scales is scales and model.layer.adapter.lora_A is down


def test_the_adapter_sees_the_input_before_the_layer_rotates_it(tmp_path, monkeypatch):
    model, graft, x, change = host(tmp_path, "gptqmodel-gptq")
    model.layer.online_full_had = True
    monkeypatch.setattr(model.layer, "_apply_rotation_to_input", lambda rows: rows.flip(-1))  # its own needs CUDA
    base = model.layer(x)
    graft.apply({tmp_path / "a.safetensors": 1.0})
    assert error(model.layer(x) - base, change) < 2e-3
