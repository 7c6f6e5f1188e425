"""The less common forms that a quantizer's layers take."""

import copy

import pytest
import torch
from torch import nn

import loragraft
from loragraft.layers.discovery import discover
from tests.support import layers, oracles, stand_ins
from tests.support.layers import F8, KINDS, float_linear
from tests.support.models import error


@pytest.fixture(autouse=True)
def seeded():
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def found(module):
    return discover(module).layers[0]


def check_hosting(tmp_path, module, plain, kind, x, family="dora"):
    """`plain` is the float layer that computes what `module` does."""
    model = nn.ModuleDict({"layer": module})
    oracle, base = oracles.write(family, tmp_path, oracles.tree({"layer": plain})), module(x)
    graft = loragraft.attach(model, loragraft.Settings(mode="exact", capture=False))
    assert graft.model.layers[0].kind == kind
    assert error(graft.model.layers[0].weight(), plain.weight.flatten(1)) < 1e-6
    graft.apply({oracle.path: 1.0})
    assert error(module(x) - base, oracle.change("layer", x)) < 2e-3
    graft.apply({})
    assert torch.equal(module(x), base)


@pytest.mark.parametrize("nested", [True, False])
def test_nf4_repacked_for_avx512(nested):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    module, weight = layers.bnb_4bit(float_linear(), nested=nested)
    codes = found(module).identity()[0].clone()
    module.weight.data, state = _convert_weight_packed_for_cpu(module.weight.data, module.weight.quant_state)
    assert error(found(module).weight(), weight) < 3e-3  # the repacking rounds the scales to bfloat16
    assert torch.equal(found(module).identity()[0], codes)
    assert state.packing_format_for_cpu and module.weight.shape != codes.shape


@pytest.mark.parametrize(("name", "kind"), [("EmbeddingNF4", "bnb-4bit"), ("Embedding8bit", "bnb-int8")])
def test_bitsandbytes_embeddings(tmp_path, name, kind):
    import bitsandbytes

    module = getattr(bitsandbytes.nn, name)(100, 128).to("cpu")
    plain = nn.Embedding.from_pretrained(module(torch.arange(100)))
    check_hosting(tmp_path, module, plain, kind, torch.randint(100, (2, 9)), "peft-lora")


def test_quanto_convolution(tmp_path):
    from optimum import quanto

    plain = nn.Conv2d(16, 32, 3)
    model = nn.Sequential(copy.deepcopy(plain))
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)
    plain.weight.copy_(model[0].weight._data * model[0].weight._scale)
    check_hosting(tmp_path, model[0], plain, "quanto", torch.randn(2, 16, 6, 6))


@pytest.mark.parametrize("family", ["locon", "lokr", "dora", "dora-input", "peft-oft"])
def test_quanto_with_quantized_activations(tmp_path, family):
    """The input is then quanto's own tensor class, and the output is rounded after the change is added."""
    from optimum import quanto

    linear, x = float_linear(), torch.randn(2, 20, 256)
    model = nn.ModuleDict({"layer": copy.deepcopy(linear)})
    quanto.quantize(model, weights="qint8", activations="qint8")
    model.layer.input_scale.fill_(5 / 127)
    model.layer.output_scale.fill_(4 / 127)
    quanto.freeze(model)
    twin = oracles.tree({"layer": oracles.linear(model.layer.weight._data * model.layer.weight._scale, linear.bias)})
    oracle, noise = oracles.write(family, tmp_path, twin), error(model.layer(x).dequantize(), twin.layer(x))
    graft = loragraft.attach(model, loragraft.Settings(mode="exact"))
    graft.apply({oracle.path: 2.0})
    assert error(model.layer(x).dequantize(), twin.layer(x) + 2 * oracle.change("layer", x)) < 1.5 * noise < 0.05


def test_a_torchao_input_scale_is_part_of_the_weight(tmp_path):
    linear = float_linear()
    module, weight = KINDS["torchao-int8"](linear)
    module.weight.act_pre_scale = scale = torch.rand(256) + 0.5  # as AWQ and SmoothQuant leave it
    check_hosting(tmp_path, module, oracles.linear(weight * scale, linear.bias), "torchao", torch.randn(9, 256))


def test_a_torchao_class_without_a_dequantizer_is_probed(tmp_path, monkeypatch):
    """The int4 classes have none, and need a GPU."""
    linear = float_linear()
    module, weight = KINDS["torchao-int8"](linear)
    monkeypatch.delattr(type(module.weight), "dequantize")
    check_hosting(tmp_path, module, oracles.linear(weight, linear.bias), "torchao", torch.randn(9, 256))


def test_a_cast_convolution(tmp_path):
    from diffusers.hooks import apply_layerwise_casting

    module = nn.Conv2d(16, 32, 3).requires_grad_(False)
    plain = copy.deepcopy(module).to(F8).float()
    apply_layerwise_casting(module, F8, torch.float32)
    check_hosting(tmp_path, module, plain, "fp8-cast", torch.randn(2, 16, 6, 6))


@pytest.mark.parametrize("block", [None, (128, 128), (48, 96)])
def test_transformers_fp8_scales(tmp_path, block):
    """One for the tensor, the usual blocks, and blocks that don't divide the weight."""
    fp8 = stand_ins.finegrained_fp8()
    module = fp8.FP8Linear(256, 128, block).requires_grad_(False)
    module.weight.copy_(torch.randn(128, 256) * 50)
    module.weight_scale_inv.uniform_(5e-4, 2e-3)
    plain = oracles.linear(fp8._dequantize_fp8_weight(module.weight, module.weight_scale_inv, block, torch.float32))
    check_hosting(tmp_path, module, plain, "fp8-scaled", torch.randn(9, 256))


def test_transformers_fp8_embedding(tmp_path):
    module = stand_ins.finegrained_fp8().FP8Embedding(100, 128)
    module.weight.copy_(torch.randn(100, 128) * 50)
    module.weight_scale.fill_(0.02)
    plain = nn.Embedding.from_pretrained(module(torch.arange(100)))
    check_hosting(tmp_path, module, plain, "fp8-scaled", torch.randint(100, (2, 9)), "peft-lora")


@pytest.mark.parametrize(("name", "kind"), [("scale_weight", "fp8-scaled"), ("gain", "unknown")])
def test_a_plain_linear_with_a_patched_fp8_forward(tmp_path, name, kind):
    """As musubi-tuner has it, with a scale for each block of a row. Under another name the scale is not guessed at."""
    module, scale = float_linear(), torch.rand(128, 4, 1) + 0.5
    module.weight.data = module.weight.to(F8)
    module.register_buffer(name, scale)
    weight = (module.weight.float().view(128, 4, 64) * scale).flatten(1)
    module.forward = lambda x: x @ weight.T + module.bias
    check_hosting(tmp_path, module, oracles.linear(weight, module.bias), kind, torch.randn(9, 256))


def test_a_float32_scale_is_not_taken_for_the_compute_dtype():
    layer, _ = KINDS["fp8-block-scales"](float_linear(bias=False))
    model = nn.Sequential(layer, nn.LayerNorm(128, dtype=torch.bfloat16))
    assert found(model).dtype == torch.bfloat16


def test_a_layer_that_quantizes_its_float_weight_on_each_call(tmp_path):
    from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

    module = FakeQuantizedLinear(256, 128, weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=32))
    plain = oracles.linear(module.weight_fake_quantizer(module.weight))
    check_hosting(tmp_path, module, plain, "unknown", torch.randn(9, 256))
