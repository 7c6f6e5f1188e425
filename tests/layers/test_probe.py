"""Layers that loragraft has no line for."""

from types import MethodType

import pytest
import torch
from torch import nn

import loragraft
from loragraft.layers.discovery import discover
from tests.support import oracles
from tests.support.layers import float_linear
from tests.support.models import error, snapshot
from tests.support.stand_ins import HomeMadeLinear


class Wrapper(nn.Module):
    def __init__(self, after=lambda y: y):
        super().__init__()
        self.in_features, self.out_features = 256, 128
        self.inner, self.after, self.calls = float_linear(), after, []

    def forward(self, x):
        self.calls.append(x.shape)
        return self.after(self.inner(x))


def host(layer):
    model = nn.ModuleDict({"layer": layer})
    return model, loragraft.attach(model, loragraft.Settings(capture=False))


def write(family, folder, name="layer"):
    return oracles.write(family, folder, oracles.tree({name: float_linear()})).path


def test_it_is_probed_only_if_the_family_needs_the_weight(tmp_path):
    model, graft = host(Wrapper())
    graft.apply({write(family, tmp_path): 1.0 for family in ("locon", "lokr", "loha", "full")})
    assert not model.layer.calls
    graft.apply({write("dora", tmp_path): 1.0})
    assert model.layer.calls


def test_a_wide_layer_is_probed_in_chunks_and_its_bias_rounds_nothing():
    linear = float_linear(2500, 8).bfloat16()
    linear.bias += 100
    layer = Wrapper()
    layer.in_features, layer.out_features = 2500, 8
    layer.weight, layer.bias = linear.weight, linear.bias
    layer.forward = MethodType(lambda self, x: self.calls.append(x.shape) or x @ self.weight.T + self.bias, layer)
    found = discover(layer).layers[0]
    assert torch.equal(found.weight(), linear.weight.float()) and torch.equal(found.bias(), linear.bias.float())
    assert max(shape[-2] for shape in layer.calls) <= 1024


def test_adapters_on_its_children_stay_out_of_its_weight(tmp_path):
    model, graft = host(Wrapper())
    graft.apply({write("locon", tmp_path, "layer.inner"): 4.0})
    assert error(graft.model.layers[0].weight(), model.layer.inner.weight) < 1e-5


def test_a_wrapper_around_floats_is_not_called_quantized():
    model = nn.Sequential(HomeMadeLinear(float_linear()), Wrapper())
    layers = discover(model).layers
    assert [(layer.kind, layer.quantized) for layer in layers] == [
        ("unknown", True),
        ("unknown", False),
        ("float", False),
    ]


def broken(y):
    raise RuntimeError("no kernel for this device")


@pytest.mark.parametrize(("after", "cause"), [(torch.relu, "not linear"), (broken, "no kernel for this device")])
def test_a_layer_that_cannot_be_probed_is_refused_by_name(tmp_path, after, cause):
    model, graft = host(Wrapper(after))
    before, state = snapshot(model), torch.get_rng_state()
    with pytest.raises(loragraft.AdapterError, match=rf"dora-0\.safetensors.*layer \(Wrapper\).*{cause}"):
        graft.apply({write("dora", tmp_path): 1.0})
    assert snapshot(model) == before and torch.equal(torch.get_rng_state(), state)


def test_a_meta_model_is_inspected_without_a_forward(tmp_path):
    model, graft = host(Wrapper().to("meta"))
    assert [row.name for row in graft.inspect(write("peft-ia3", tmp_path)).layers] == ["layer"]
    assert not model.layer.calls
