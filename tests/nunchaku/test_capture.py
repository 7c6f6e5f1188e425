"""Calibration sees the inputs that fused kernels hide, and the report says what weighted each layer."""

import pytest
import torch

from loragraft import demo
from tests.nunchaku import build, flavours
from tests.nunchaku.flavours import run
from tests.nunchaku.layouts import read
from tests.nunchaku.recordings import error
from tests.nunchaku.support import attach, lora, state, write
from tests.nunchaku.test_flavours import REPEATS, T0, checkpoint_of, make, named


def input_rms(architecture, source):
    """What each block linear of the float model is fed."""
    seen, hooks = {}, []
    for name, layer in flavours.block_linears(source).items():
        hooks.append(layer.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0]})))
    run(architecture, source)
    for hook in hooks:
        hook.remove()
    return {name: x.flatten(0, -2).square().mean(0).sqrt() for name, x in seen.items() if x.ndim == 3}


@pytest.mark.parametrize("flavour", [*named("flux v", "qwen", "z-image 1.2"), "real lite flux2", "real lite z-image"])
def test_statistics_are_those_of_the_float_model(tmp_path, flavour):
    architecture, source, model = make(flavour)
    if hasattr(model, "set_offload"):
        model.set_offload(True)
    checkpoint = checkpoint_of(model, tmp_path)
    base, before, graft = run(architecture, model), state(model), attach(model, checkpoint, calibration="rms")
    with graft.calibrating():
        assert error(run(architecture, model), base) <= REPEATS
    assert state(model) == before
    calibration, sites = graft.calibrator.current(), graft.model.components[""].sites
    for name, expected in input_rms(architecture, source).items():
        holders = sorted(sites[name].holders, key=lambda holder: holder[1].cols.start if holder[1].cols else 0)
        columns = holders if holders[0][1].cols else holders[:1]
        assert error(torch.cat([calibration.of(layer).rms for layer, _ in columns]), expected) < 2e-2, name


def test_the_report_says_what_weighted_each_layer(tmp_path):
    architecture, source, model = make("flux v2")
    leaves = {"attn.to_out.0": "rms", "attn.to_q": "rms (its block's input)", "ff.net.2": "rms (recomputed input)"}
    path = write(tmp_path / "a.safetensors", lora(source, [f"{T0}.{leaf}" for leaf in leaves], rank=32)[0])
    graft = attach(model, calibration="rms", mode="svd", rank=16)
    with graft.calibrating():
        run(architecture, model)
    assert {row.name.removeprefix(f"{T0}."): row.weighting for row in graft.apply({path: 1}).layers} == leaves


@pytest.mark.parametrize("flavour", named("flux v1"))
def test_flux_v1_is_weighted_by_its_smoothing_until_it_is_calibrated(tmp_path, flavour):
    _, source, model = make(flavour)
    names = [f"{T0}.norm1.linear", f"{T0}.ff.net.0.proj"]
    tensors, changes = lora(source, names, rank=32)
    layer = model.transformer_blocks[0].m.v2.transformer_blocks[0].ff.net[0].proj
    base, smooth = build.dense_weight(layer), read("vector", layer.smooth_factor).float()
    report = attach(model, mode="svd", rank=16).apply({write(tmp_path / "a.safetensors", tensors): 1})
    mlp, modulation = sorted(report.layers, key=lambda row: row.name)
    assert (modulation.weighting, mlp.weighting) == (None, "smoothing")
    lost = error((build.dense_weight(layer) - base) * smooth, changes[f"{names[1]}.weight"] * smooth) ** 2
    assert lost == pytest.approx(1 - mlp.retained, rel=5e-3)


@pytest.mark.parametrize("has_file", [True, False])
def test_flux_v1_is_captured_by_ordinary_steps_and_then_left_alone(tmp_path, has_file):
    architecture, source, model = make("flux v1")
    checkpoint, before = checkpoint_of(model, tmp_path) if has_file else None, state(model)
    graft = attach(model, checkpoint, capture=True, mode="svd", rank=16)
    for _ in range(48):
        run(architecture, model)
    assert graft.calibrator.status().state == "stored" and state(model) == before
    replayed = "covariance (replayed tokens)"
    leaves = {"norm1.linear": "covariance", "attn.to_q": replayed, "ff.net.2": replayed if has_file else "smoothing"}
    path = write(tmp_path / "a.safetensors", lora(source, [f"{T0}.{leaf}" for leaf in leaves], rank=64)[0])
    assert {row.name.removeprefix(f"{T0}."): row.weighting for row in graft.apply({path: 1}).layers} == leaves


def test_a_calibration_of_flux_v2_serves_v1_of_the_same_file(tmp_path):
    architecture, _, v2 = make("flux v2")
    graft = attach(v2)
    with graft.calibrating():
        run(architecture, v2)
    v1 = make("flux v1")[2]
    served = attach(v1, checkpoint_of(v1, tmp_path), capture=True)
    calibration = served.calibrator.current()
    assert calibration.id == graft.calibrator.current().id and served.calibrator.status().state == "stored"
    assert all(calibration.of(layer) for layer in served.model.layers if layer.quantized)


def test_the_built_in_model_draws_with_both_adapters():
    pipeline, reference = demo.load(None), demo.load(None)
    transformer = pipeline.to(torch.bfloat16).transformer
    # bfloat16 convolutions are slow on most CPUs.
    pipeline.vae.float().decoder.register_forward_pre_hook(lambda _, args: (args[0].float(),))
    for name, layer in flavours.block_linears(transformer).items():
        quantize = build.awq if flavours.MODULATION.search(name) else build.w4a4
        transformer.set_submodule(name, quantize(layer))
    prompts = demo.names()[:1]
    graft, exact = attach(pipeline), attach(reference, mode="exact")
    base, plain = demo.draw(pipeline, prompts), demo.draw(reference, prompts)
    before = state(transformer)
    for request in ({demo.LORA: 1}, {demo.LOKR: 1}):
        report = graft.apply(request)
        exact.apply(request)
        assert not report.skipped and {row.route for row in report.layers} == {"fold", "branch"}
        target = demo.draw(reference, prompts)
        assert error(demo.draw(pipeline, prompts), target) < error(plain, target) / 3
    graft.apply({})
    assert state(transformer) == before
    assert torch.equal(demo.draw(pipeline, prompts), base)
