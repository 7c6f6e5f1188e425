"""A change that a fold would blur runs exactly beside its layer, which is unfused for that."""

import pytest
import torch

from loragraft import Use
from loragraft.layers.nunchaku.unfused import unsigned_forward
from tests.nunchaku import build, flavours, real_classes, stand_ins
from tests.nunchaku.flavours import run
from tests.nunchaku.recordings import error
from tests.nunchaku.support import attach, holding, linear, lokr, lora, merged, noise, state, write
from tests.nunchaku.test_flavours import FLAVOURS, NOISE, T0, assert_matches, make, named


def noisy_mlp():
    """Its weights are of full rank, so that the 4-bit inputs' noise shows, which it doesn't in the flavours."""
    mlp = stand_ins.NunchakuFeedForward(stand_ins.FeedForward(256, activation_fn="gelu-approximate"))
    for layer, seed in ((mlp.net[0].proj, 0), (mlp.net[2], 1)):
        source = linear(layer.in_features, layer.out_features, seed=seed)
        build.fill_w4a4(layer, 3 * source.weight, source.bias)
    return mlp


@pytest.mark.parametrize("flavour", [name for name in FLAVOURS if "v1" not in name])
def test_a_lokr_that_a_fold_would_blur_matches_the_merged_model(tmp_path, flavour):
    architecture, source, model = make(flavour)
    if hasattr(model, "set_offload"):
        model.set_offload(True)
    before, graft = state(model), attach(model, rank=16)
    tensors, changes = lokr(source)
    report = graft.apply({write(tmp_path / "a.safetensors", tensors): 1.25})
    assert all(row.exact and row.route != "fold" for row in report.layers)
    assert_matches(architecture, model, source, changes, 1.25)
    graft.apply({})
    assert state(model) == before
    assert stand_ins.fused_gelu_mlp is build.fused_gelu_mlp


def test_nvfp4_is_unfused_without_a_shift(tmp_path, monkeypatch):
    monkeypatch.setitem(real_classes.OPTIONS, "precision", "nvfp4")
    architecture, source, model = make("real flux v2")
    tensors, changes = lokr(source)
    attach(model, rank=16).apply({write(tmp_path / "a.safetensors", tensors): 1})
    assert_matches(architecture, model, source, changes)


@pytest.mark.parametrize("flavour", named("flux v2"))
@pytest.mark.parametrize("leaf", ["attn.add_k_proj", "ff.net.0.proj", "ff.net.2"])
def test_only_the_qkv_or_mlp_that_needs_it_is_unfused(tmp_path, flavour, leaf):
    architecture, source, model = make(flavour)
    name = f"{T0}.{leaf}"
    tensors, changes = lokr(source, [name], size=2)
    more_tensors, more_changes = lora(source, set(flavours.block_linears(source)) - {name})
    request = {write(tmp_path / "a.safetensors", tensors): 1, write(tmp_path / "b.safetensors", more_tensors): 1}
    graft, called = attach(model, rank=16), set()
    graft.apply(request)
    for layer in graft.model.layers:
        if getattr(layer, "fused_input", None):
            layer.module.register_forward_pre_hook(lambda *_, name=layer.name: called.add(name))
    assert_matches(architecture, model, source, changes | more_changes)
    needed = {"attn.add_k_proj": ["attn.add_qkv_proj"], "ff.net.2": ["ff.net.0.proj", "ff.net.2"]}.get(leaf, [leaf])
    assert called == {f"{T0}.{each}" for each in needed}


@pytest.mark.parametrize(("keep", "route"), [(0.95, "branch"), (0.2, "fold")])
def test_keep_chooses_between_a_fold_and_a_branch(tmp_path, keep, route):
    _, source, model = make("flux v2")
    path = write(tmp_path / "a.safetensors", lokr(source, [f"{T0}.attn.to_q"])[0])
    (row,) = attach(model, rank=32, keep=keep).apply({path: 1}).layers
    assert (row.route, row.exact) == (route, route == "branch") and row.retained >= keep


@pytest.mark.parametrize("flavour", named("flux v1"))
def test_flux_v1_raises_the_rank_instead_and_warns_at_the_limit(tmp_path, flavour):
    architecture, source, model = make(flavour)
    tensors, changes = lokr(source)
    path, graft = write(tmp_path / "a.safetensors", tensors), attach(model, rank=16)
    report = graft.apply({path: 1})
    assert not report.warnings and all(row.rank > 16 and row.retained >= 0.95 for row in report.layers)
    assert error(run(architecture, model), run(architecture, merged(source, changes))) < 2 * NOISE
    (warning,) = graft.apply({path: Use(max_rank=32)}).warnings
    assert "can only fold" in warning


def test_an_unfused_mlp_is_about_as_accurate_as_the_fused_one():
    mlp, x = noisy_mlp(), noise(1, 64, 256).bfloat16()
    fc1, fc2 = mlp.net[0].proj, mlp.net[2]
    hidden = torch.nn.functional.gelu(fc1(x), approximate="tanh")
    exact = hidden.float() @ build.dense_weight(fc2).T + build.dense_bias(fc2)
    fused = error(mlp(x), exact)
    assert error(unsigned_forward(fc2, hidden), exact) < 1.12 * fused  # 15 levels for 16 would give 1.07
    assert error(fc2(hidden), exact) > 3 * fused


@pytest.mark.parametrize("mode", ["auto", "exact"])
def test_an_unsigned_layers_input_can_be_negated(tmp_path, mode):
    mlp, x = noisy_mlp(), noise(1, 64, 256).bfloat16()
    fc1, fc2 = mlp.net[0].proj, mlp.net[2]
    hidden = torch.nn.functional.gelu(fc1(x), approximate="tanh").float()
    gains = noise(1024).sign()
    exact = (hidden * gains) @ build.dense_weight(fc2).T + build.dense_bias(fc2)
    tensors = {"lycoris_ff_net_2.weight": gains - 1, "lycoris_ff_net_2.on_input": torch.tensor(1)}
    model = holding(ff=mlp)
    attach(model, mode=mode, rank=16).apply({write(tmp_path / "a.safetensors", tensors): 1})
    assert error(mlp(x), exact) < 0.15
