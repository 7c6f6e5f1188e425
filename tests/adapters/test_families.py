"""Files written by lycoris-lora and PEFT reproduce those libraries' forwards."""

import pytest
import torch
from torch import nn

from tests.adapters.helpers import attach, noise, seeded
from tests.support import oracles
from tests.support.models import error, quantize

T0 = "transformer_blocks.0"
NAMES = (f"{T0}.attn.to_q", f"{T0}.ff.net.0.proj", "single_transformer_blocks.1.proj_out")
CONVOLUTIONS = {"wide": (32, 64, 3), "square": (64, 64, 3), "point": (64, 32, 1)}


@torch.no_grad()
def assert_reproduces(model, inputs, written, tolerance=1e-3):
    """`written` pairs each oracle with its strength."""
    before = {name: model.get_submodule(name)(x) for name, x in inputs.items()}
    with attach(model) as graft:
        report = graft.apply({oracle.path: strength for oracle, strength in written})
        assert report.skipped == [] and report.warnings == []
        assert all(layer.exact for layer in report.layers)
        for name, x in inputs.items():
            expected = sum(strength * oracle.change(name, x) for oracle, strength in written)
            assert error(model.get_submodule(name)(x) - before[name], expected) < tolerance, name
        foreseen = graft.inspect(written[0][0].path)
        assert {layer.name for layer in foreseen.layers} == set(inputs)
    assert all(torch.equal(model.get_submodule(name)(x), before[name]) for name, x in inputs.items())


def linear_inputs(model):
    return {name: noise(5, model.get_submodule(name).in_features) for name in NAMES}


@pytest.mark.parametrize("family", oracles.FAMILIES)
def test_on_sdnq_linears(family, flux, tmp_path):
    oracle = oracles.write(family, tmp_path, oracles.float_twin(flux, NAMES))
    for strength in (1.0, 0.6):
        assert_reproduces(flux, linear_inputs(flux), [(oracle, strength)])


def test_all_families_stack(flux, tmp_path):
    twin = oracles.float_twin(flux, NAMES)
    written = [
        (oracles.write(family, tmp_path, twin, seed), 1 - seed / 9.5) for seed, family in enumerate(oracles.ONE_OF_EACH)
    ]
    assert_reproduces(flux, linear_inputs(flux), written)


def convolutions():
    """Quantized ones, and float ones with the weights that sdnq itself decodes from them."""

    def make():
        layers = seeded(lambda: {name: nn.Conv2d(*sizes, padding=1) for name, sizes in CONVOLUTIONS.items()})
        return oracles.tree(layers)

    model, twin = quantize(make(), quant_conv=True, minimum_allowed_numel=0), make()
    decoded = quantize(make(), quant_conv=True, minimum_allowed_numel=0)
    for name in CONVOLUTIONS:
        twin.get_submodule(name).weight.data = decoded.get_submodule(name).dequantize().weight.data.float()
    return model, twin


@pytest.mark.parametrize("family", oracles.FAMILIES)
def test_on_sdnq_convolutions(family, tmp_path):
    model, twin = convolutions()
    inputs = {name: noise(2, sizes[0], 5, 5) for name, sizes in CONVOLUTIONS.items()}
    assert_reproduces(model, inputs, [(oracles.write(family, tmp_path, twin), 0.6)])


@pytest.mark.parametrize("family", ["peft-lora", "peft-dora", "peft-oft"])
def test_on_an_embedding(family, tmp_path):
    model = oracles.tree({"table": seeded(lambda: nn.Embedding(50, 16))})
    oracle = oracles.write(family, tmp_path, model)
    oracle.base = oracles.tree({"table": seeded(lambda: nn.Embedding(50, 16))})
    assert_reproduces(model, {"table": torch.arange(50)[None]}, [(oracle, 0.6)])


def test_pefts_fully_trained_modules(tmp_path):
    import peft

    def make():
        return oracles.tree(seeded(lambda: {name: nn.Linear(8, 8) for name in ("a", "head", "tail")}))

    trained = peft.get_peft_model(make(), peft.LoraConfig(target_modules=["a"], modules_to_save=["head", "tail"]))
    for parameter in trained.parameters():
        parameter.data += noise(*parameter.shape) * parameter.requires_grad
    trained.save_pretrained(tmp_path)
    inputs = dict.fromkeys(("a", "head", "tail"), noise(3, 8))
    assert_reproduces(make(), inputs, [(oracles.Oracle(tmp_path, make(), trained.base_model.model), 0.6)])


@pytest.mark.parametrize("family", ["dora-lokr", "dora-input"])
def test_dora_takes_its_norms_in_bands(family, flux, tmp_path, monkeypatch):
    monkeypatch.setattr("loragraft.adapters.families.dora._BAND", 128 * 50)
    assert_reproduces(
        flux, linear_inputs(flux), [(oracles.write(family, tmp_path, oracles.float_twin(flux, NAMES)), 1)]
    )


def test_norm_diffs(tmp_path):
    def make():
        return oracles.tree({"layer": nn.LayerNorm(16), "group": nn.GroupNorm(4, 16)})

    inputs = {"layer": noise(3, 16), "group": noise(2, 16, 3, 3)}
    assert_reproduces(make(), inputs, [(oracles.write("norm", tmp_path, make()), 0.6)])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("peft-lora", {"rank_pattern": {"to_q": 2}, "alpha_pattern": {r"ff\.net\.\d+\.(proj|x)": 20, "proj": 3}}),
        ("peft-lora", {"lora_alpha": 4, "rank_pattern": {"proj_out": 8}}),
        ("peft-lora", {"alpha_pattern": {"^attn.to_q": 1, "o_q": 2, "^single.*out": 9}}),
        ("peft-lora", {"bias": "lora_only"}),
        ("peft-lokr-whole", {"rank_pattern": {"to_q": 1024}}),
        ("peft-oft", {"coft": True, "eps": 0.5}),
        ("peft-oft", {"num_cayley_neumann_terms": 2}),
        ("peft-oft", {"num_cayley_neumann_terms": 3}),
        ("peft-oft", {"num_cayley_neumann_terms": 7}),
    ],
)
def test_peft_options(family, options, flux, tmp_path):
    oracle = oracles.write(family, tmp_path, oracles.float_twin(flux, NAMES), **options)
    assert_reproduces(flux, linear_inputs(flux), [(oracle, 1.0)], tolerance=1e-4)
