"""Terms that torch alone adds, to the decoded weight or into the output, against LyCORIS' and PEFT's forwards."""

from functools import cache

import pytest
import torch
from torch import nn

import loragraft
from loragraft.deltas import Delta, Kronecker, LowRank
from loragraft.layers.discovery import discover
from loragraft.routes import in_place
from loragraft.routes.branch import Branch
from loragraft.routes.stack import Stack
from loragraft.routes.strengths import Strengths
from tests.support import oracles
from tests.support.files import write_lokr, write_lora
from tests.support.layers import KINDS, Kind, float_linear, sdnq
from tests.support.models import error, snapshot

WITH_SVD = Kind("sdnq", lambda linear: sdnq(linear, weights_dtype="uint4", use_svd=True))
DECODED = ("sdnq-uint4", "sdnq-svd", "sdnq-svd-hadamard", "sdnq-codebook", "gguf-q4", "bnb-nf4", "fp8-row-scales")
STORED = ("float32", "fp8-cast", "fp8-self-cast")
FAMILIES = ("locon", "peft-lora-bias", "loha", "lokr", "lokr-whole", "dora", "dora-input", "dora-lokr", "ia3", "full")
MANY, FEW = 1024, 2


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    monkeypatch.setattr(in_place, "MIN_ELEMENTS", 1)


@cache
def built(name):
    linear = float_linear()
    layer, weight = KINDS.get(name, WITH_SVD)(linear)
    return nn.Sequential(layer), oracles.tree({"0": oracles.linear(weight, linear.bias)})


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def attach(model, **options):
    return loragraft.attach(model, loragraft.Settings(capture=False, **options))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", [*DECODED, *STORED])
@torch.no_grad()
def test_many_tokens_go_through_the_weight_and_few_beside_it(tmp_path, monkeypatch, name, family):
    model, twin = built(name)
    oracle, before, seen = oracles.write(family, tmp_path, twin), snapshot(model), []
    monkeypatch.setattr(in_place, "_adapted", lambda *args, real=in_place._adapted: seen.append(1) or real(*args))
    inputs = [noise(2, MANY // 2, 256), noise(FEW, 256)]
    bases, graft = [model(x) for x in inputs], attach(model)
    try:
        graft.apply({oracle.path: 1.0})
        (row,) = graft.apply({oracle.path: 0.6}).layers
        branches = name in STORED and family in ("locon", "peft-lora-bias")
        assert row.route == ("branch" if branches else "in-place")
        for x, base in zip(inputs, bases, strict=True):
            assert error(model(x) - base, 0.6 * oracle.change("0", x)) < 2e-3
        assert len(seen) == (not branches)
    finally:
        graft.detach()
    assert snapshot(model) == before and torch.equal(model(inputs[0]), bases[0])


@pytest.mark.parametrize(
    ("families", "route"),
    [
        (("locon", "dora", "lokr-whole", "ia3", "loha"), "in-place"),
        (("dora", "dora-input"), "branch"),
        (("oft",), "branch"),
    ],
)
@pytest.mark.parametrize("name", ["sdnq-svd", "gguf-q4", "bnb-nf4", "fp8-row-scales", "float32"])
@torch.no_grad()
def test_a_stack_adds_up_and_compiles_whole(tmp_path, name, families, route):
    (model, twin), x = built(name), noise(4 * MANY, 256)
    files, base, graft = [oracles.write(family, tmp_path, twin) for family in families], model(x), attach(model)
    try:
        assert {row.route for row in graft.apply({file.path: 0.5 for file in files}).layers} == {route}
        expected = 0.5 * sum(file.change("0", x) for file in files)
        assert error(model(x) - base, expected) < 2e-3
        torch.compiler.reset()
        assert error(torch.compile(model, backend="eager", fullgraph=True)(x) - base, expected) < 2e-3
    finally:
        graft.detach()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["locon", "loha", "lokr-whole", "dora"])
@torch.no_grad()
def test_16_bits_are_about_as_accurate_as_on_the_branch(tmp_path, dtype, family):
    linear, x = float_linear(), noise(MANY, 256).to(dtype)
    layer, weight = Kind("sdnq", lambda each: sdnq(each, weights_dtype="uint4"), dtype)(linear)
    twin, errors = oracles.tree({"0": oracles.linear(weight, linear.bias)}), {}
    oracle, model = oracles.write(family, tmp_path, twin), nn.Sequential(layer)
    for route in ("auto", "branch"):
        (row,) = attach(model, route=route).apply({oracle.path: 1.0}).layers
        errors[row.route] = error(model(x), oracle.adapted.get_submodule("0")(x.float()))
    assert errors["in-place"] < 1.5 * errors["branch"] < 2 * torch.finfo(dtype).eps


def test_gradients_reach_the_input_and_a_plain_call_needs_no_no_grad(tmp_path):
    model, x = nn.Sequential(float_linear()), noise(MANY, 256)
    weight = model[0].weight + write_lokr(tmp_path / "a.safetensors", model, ["0"], size=1)["0"]
    assert attach(model).apply({tmp_path / "a.safetensors": 1.0}).layers[0].route == "in-place"
    assert error(model(x), x @ weight.T + model[0].bias) < 1e-5
    model(x.requires_grad_()).sum().backward()
    assert error(x.grad, weight.sum(0).expand_as(x)) < 1e-5


@pytest.mark.parametrize("cause", ["quantized matmul", "another's forward", "one token", "asked to"])
def test_it_branches_where_the_decoded_weight_is_of_no_use(tmp_path, cause):
    kind = {"quantized matmul": "sdnq-int8-matmul", "one token": "gguf-q4"}.get(cause, "sdnq-uint4")
    layer, _ = KINDS[kind](float_linear())
    if cause == "another's forward":
        layer.forward = lambda x, inner=layer.forward: inner(x) + 1
    name = "norm1.linear" if cause == "one token" else "to_q"
    model = oracles.tree({name: layer})
    write_lora(path := tmp_path / "a.safetensors", model, [name])
    report = attach(model, route="branch" if cause == "asked to" else "auto").apply({path: 1.0})
    assert report.layers[0].route == "branch"


@pytest.mark.parametrize("kind", [KINDS["sdnq-uint4"], WITH_SVD])
@torch.no_grad()
def test_a_branch_for_one_token_spares_sdnqs_slower_decoding(tmp_path, monkeypatch, kind):
    (layer, _), x = kind(float_linear()), noise(1, 256)
    model, path = oracles.tree({"norm1.linear": layer}), tmp_path / "a.safetensors"
    write_lora(path, model, ["norm1.linear"])
    attach(model, route="branch").apply({path: 1.0})
    expected = layer(x)
    assert attach(model).apply({path: 1.0}).layers[0].route == "in-place"
    monkeypatch.setattr(layer, "forward_func", None)
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize(("write", "route"), [(write_lora, "fold"), (write_lokr, "branch")])
@torch.no_grad()
def test_under_quantized_matmul_a_lora_joins_the_layers_own_factors(tmp_path, write, route):
    kind = Kind("sdnq", lambda linear: sdnq(linear, weights_dtype="uint4", use_svd=True, use_quantized_matmul=True))
    model, x = nn.Sequential(kind(float_linear())[0]), noise(MANY, 256)
    change, base = write(tmp_path / "a.safetensors", model, ["0"])["0"], model(x)
    (row,) = attach(model, rank=1).apply({tmp_path / "a.safetensors": 1.0}).layers
    assert (row.route, row.exact) == (route, True)
    assert error(model(x) - base, x @ change.T) < 2e-3


@pytest.mark.parametrize("rows", [None, slice(32, 64)])
@pytest.mark.parametrize("outer", [(4, 4), (2, 8), (8, 2), (1, 32)])
@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize("tokens", [(1,), (2, 24), (19,)])
@torch.no_grad()
def test_a_kronecker_branch_reaches_its_rows_alone(tokens, factored, outer, rows):
    model, x = nn.Sequential(float_linear(64, 32 if rows is None else 96)), noise(*tokens, 64)
    (layer,), base, strengths = discover(model).layers, model(x), Strengths()
    w1, w2 = noise(*outer), LowRank(noise(32 // outer[0], 2), noise(2, 64 // outer[1]))
    term = Kronecker(w1, w2 if factored else w2.dense(), scale=0.5)
    stack = Stack([(Delta((term,)).place(layer.size, rows), 0)], strengths)
    strengths.set([-3.0])
    Branch().build(layer, stack).install()
    base[..., rows or slice(None)] -= 1.5 * x @ torch.kron(w1, w2.dense()).T
    assert error(model(x), base) < 1e-5
