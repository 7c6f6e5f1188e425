"""Folding into diffusers' own layers, against the real kernels' recordings and against dense arithmetic."""

import copy

import pytest
import torch

from loragraft import AdapterError
from loragraft.deltas import Delta, Diagonal, Relative
from loragraft.layers.nunchaku.base_tensors import forget_fold
from loragraft.layers.nunchaku.offloaded_parameters import OffloadedParameters
from loragraft.routes.stack import Stack
from loragraft.routes.strengths import Strengths
from tests.nunchaku import build
from tests.nunchaku.recordings import LIMIT, MLP, SIGNED, error, recorded_layer, recording, under
from tests.nunchaku.stand_ins import NunchakuFeedForward
from tests.nunchaku.support import attach, dora, holding, linear, noise, pair, state, write

ROUNDING = 4e-3
"""Of a weight whose scales and factors were each rounded to bfloat16 once more."""


def mlp(unsigned=True):
    """Two layers that only a fused kernel runs, so that they can do nothing but fold."""
    from diffusers.models.attention import FeedForward

    fused = NunchakuFeedForward(FeedForward(128, mult=2, activation_fn="gelu-approximate"))
    fused.net[0].proj = build.w4a4(linear(128, 256))
    fused.net[2] = build.w4a4(linear(256, 128, seed=1), unsigned=unsigned)
    return holding(ff=fused)


def test_fold_is_the_recorded_one(tmp_path):
    data = recording(SIGNED)
    model = holding(layer=recorded_layer(data))
    before, graft = state(model), attach(model)
    report = graft.apply({write(tmp_path / "a.safetensors", pair("layer", data["lora.up"], data["lora.down"])): 1})
    assert [(row.route, row.exact) for row in report.layers] == [("fold", True)]
    assert torch.equal(model.layer.proj_down, data["folded.proj_down"])
    assert torch.equal(model.layer.proj_up, data["folded.proj_up"])
    assert error(model.layer(data["x"]), data["y_lora"]) < LIMIT[SIGNED]
    assert "forward" not in vars(model.layer)
    graft.apply({})
    assert state(model) == before


def folded_mlp(tmp_path, data):
    model = holding(fc1=recorded_layer(under("fc1.", data)), fc2=recorded_layer(under("fc2.", data), unsigned=True))
    tensors = {}
    for name in model:
        tensors |= pair(name, data[f"{name}.lora.up"], data[f"{name}.lora.down"])
    attach(model).apply({write(tmp_path / "a.safetensors", tensors): 1})
    return model


def test_fused_mlp_fold_is_the_recorded_one(tmp_path):
    data = recording(MLP)
    model = folded_mlp(tmp_path, data)
    for name, parameter in model.named_parameters():
        if "proj" in name:
            assert torch.equal(parameter, data[name.replace(".", ".folded.")])
    assert error(build.fused_gelu_mlp(data["x"], model.fc1, model.fc2), data["y_lora"]) < LIMIT[MLP]


def gained(module, **gains):
    """A copy of a layer, as it is now, with gains folded in for good."""
    for side, values in gains.items():
        module = copy.deepcopy(module)
        forget_fold(module)
        model = holding(layer=module)
        (layer,), strengths = attach(model).model.layers, Strengths()
        stack = Stack([(Delta((Relative(layer.size, **{side: Diagonal(values.float() - 1)}),)), 0)], strengths)
        strengths.set([1.0])
        layer.routes[0].build(layer, stack).install()
    return module


def test_gains_agree_with_the_recorded_ones(tmp_path):
    """The recordings put row gains into `wcscales`. Ours go into `wscales`, and so the 16-bit sum rounds elsewhere."""
    data = recording(MLP)
    model = folded_mlp(tmp_path, data)
    fc2 = gained(model.fc2, left=data["fc2.gain.row"], right=data["fc2.gain.col"])
    assert error(build.fused_gelu_mlp(data["x"], model.fc1, fc2), data["y_gain"]) < LIMIT[MLP]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("precision", ["int4", "nvfp4"])
@pytest.mark.parametrize("axis", [0, 1])
def test_dora_goes_through_the_scales(tmp_path, axis, precision, dtype):
    model = holding(layer=build.w4a4(linear(256, 384), precision, dtype=dtype))
    base, before, graft = build.dense_weight(model.layer), state(model), attach(model)
    tensors, target = dora("layer", base, axis)
    path = write(tmp_path / "dora.safetensors", tensors)
    for strength in (1.0, 0.5):
        (row,) = graft.apply({path: strength}).layers
        assert (row.route, row.exact, model.layer.rank) == ("fold", True, 48)
        assert error(build.dense_weight(model.layer), base.lerp(target, strength)) < ROUNDING
        assert model.layer(noise(3, 256).to(dtype)).isfinite().all()
    assert state(model)[0]["layer.qweight"] == before[0]["layer.qweight"]
    graft.apply({})
    assert state(model) == before


@pytest.mark.parametrize("axis", [0, 1])
def test_gains_keep_an_unsigned_layers_shift_cancelled(tmp_path, axis):
    model = mlp()
    fc2 = model.ff.net[2]
    bias = build.dense_bias(fc2)
    tensors, target = dora("ff.net.2", build.dense_weight(fc2), axis)
    attach(model).apply({write(tmp_path / "dora.safetensors", tensors): 1})
    assert error(build.dense_weight(fc2), target) < ROUNDING
    assert error(build.dense_bias(fc2), bias) < 1e-2  # the stored bias is 3 times the true one; uncorrected: 0.3


def test_negated_unsigned_inputs_are_refused_and_nothing_changes(tmp_path):
    model = mlp()
    tensors, _ = dora("ff.net.2", build.dense_weight(model.ff.net[2]), axis=1)
    path, graft = write(tmp_path / "dora.safetensors", tensors), attach(model)
    graft.apply({path: 1})
    before = state(model)
    with pytest.raises(AdapterError, match=r"ff\.net\.2"):
        graft.apply({path: 50})
    assert state(model) == before


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_bias_change_is_folded_with_or_without_a_stored_bias(tmp_path, has_bias):
    model = holding(layer=build.w4a4(linear(128, 256, bias=has_bias)))
    before, bias, change, graft = state(model), build.dense_bias(model.layer), noise(256), attach(model)
    graft.apply({write(tmp_path / "a.safetensors", {"layer.diff_b": change}): 0.5})
    assert error(model.layer(torch.zeros(1, 128).bfloat16())[0], bias + 0.5 * change) < ROUNDING
    assert ("layer.bias" in model.state_dict()) == has_bias
    graft.apply({})
    assert state(model) == before


@pytest.mark.parametrize("with_gains", [True, False])
def test_state_depends_only_on_the_request(tmp_path, with_gains):
    model, fresh = mlp(), mlp()
    first = write(tmp_path / "a.safetensors", dora("ff.net.2", build.dense_weight(model.ff.net[2]), 0)[0])
    second = write(tmp_path / "b.safetensors", pair("ff.net.2", noise(128, 7), noise(7, 256)))
    graft = attach(model)
    last = {first: 0.7 * with_gains, second: -0.2}
    for request in ({second: 3}, {first: 0.3}, {first: 1.0 * with_gains, second: 1}, last):
        graft.apply(request)
    attach(fresh).apply(last)
    assert state(model) == state(fresh)


def test_past_the_rank_limit_a_called_layer_branches(tmp_path):
    model, x = holding(layer=build.w4a4(linear(128, 128))), noise(5, 128).bfloat16()
    base, up, down = model.layer(x), noise(128, 1000) / 32, noise(1000, 128, seed=1) / 11
    (row,) = attach(model).apply({write(tmp_path / "a.safetensors", pair("layer", up, down)): 1}).layers
    assert (row.route, row.exact, model.layer.rank) == ("branch", True, 32)
    assert error(model.layer(x), base + x.float() @ (up @ down).T) < 6e-3


def test_past_the_rank_limit_a_fused_layer_compresses_or_refuses(tmp_path):
    model, request = mlp(), {}
    expected = build.dense_weight(model.ff.net[2])
    for seed in range(9):
        up, down = noise(128, 120, seed=seed) / 200, noise(120, 256, seed=seed + 50) / 16
        request[write(tmp_path / f"{seed}.safetensors", pair("ff.net.2", up, down))] = 1
        expected += up @ down
    before = state(model)
    with pytest.raises(AdapterError, match=r"ff\.net\.2 can only fold"):
        attach(model, mode="exact").apply(request)
    assert state(model) == before
    report = attach(model).apply(request)
    assert model.ff.net[2].rank == 1024
    assert all(not row.exact and 0.99 < row.retained < 1 for row in report.layers)
    assert error(build.dense_weight(model.ff.net[2]), expected) < 0.05
    assert model.ff(noise(1, 3, 128).bfloat16()).isfinite().all()


def test_a_fused_layer_answers_to_its_own_path(tmp_path):
    model = holding(attn=holding(to_qkv=build.w4a4(linear(128, 384))))
    base, up, down = build.dense_weight(model.attn.to_qkv), noise(384, 16) / 20, noise(16, 128) / 11
    attach(model).apply({write(tmp_path / "a.safetensors", pair("attn.to_qkv", up, down)): 1})
    assert error(build.dense_weight(model.attn.to_qkv), base + up @ down) < ROUNDING


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failure_at_any_write_leaves_the_previous_request(tmp_path, monkeypatch, failure):
    model = mlp()
    old = write(tmp_path / "a.safetensors", dora("ff.net.2", build.dense_weight(model.ff.net[2]), 0)[0])
    tensors = dora("ff.net.2", build.dense_weight(model.ff.net[2]), 1)[0]
    new = write(tmp_path / "b.safetensors", tensors | pair("ff.net.0.proj", noise(256, 20), noise(20, 128)))
    graft, real_write = attach(model), OffloadedParameters.write
    graft.apply({old: 1})
    before = state(model)
    for failing in range(10):  # four writes take the old one off, six put the new one on
        calls = iter(range(1000))

        def flaky(*arguments, calls=calls, failing=failing):
            real_write(*arguments)
            if next(calls) == failing:
                raise failure

        monkeypatch.setattr(OffloadedParameters, "write", flaky)
        with pytest.raises(failure):
            graft.apply({new: 1})
        assert state(model) == before
