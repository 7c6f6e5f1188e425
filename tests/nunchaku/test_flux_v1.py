"""What is particular to FLUX v1: the C++ object's rules, the wrappers around it, and its checkpoint file."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file

from loragraft import AdapterError
from tests.nunchaku import build, flux_v1, real_classes
from tests.nunchaku.emulation import KernelFault
from tests.nunchaku.flavours import run
from tests.nunchaku.recordings import error
from tests.nunchaku.support import attach, dora, linear, lora, merged, noise, state, write
from tests.nunchaku.test_flavours import T0, assert_matches, checkpoint_of, make, named

S0 = "single_transformer_blocks.0"
both_classes = pytest.mark.parametrize("flavour", named("flux v1"))


def test_the_stand_in_aborts_on_an_mlp_of_two_ranks():
    architecture, _, model = make("flux v1")
    wider = {f"{S0}.mlp_fc2.lora_down": torch.zeros(512, 48), f"{S0}.mlp_fc2.lora_up": torch.zeros(128, 48)}
    model.transformer_blocks[0].m.loadDict({key: factor.bfloat16() for key, factor in wider.items()}, True)
    with pytest.raises(KernelFault, match="differ in rank"):
        run(architecture, model)


@both_classes
def test_an_mlps_layers_keep_one_rank_through_every_change(tmp_path, flavour):
    architecture, source, model = make(flavour)
    before, graft = state(model), attach(model)
    requests = [{"proj_out": 4}, {"proj_out": 4, "proj_mlp": 40}, {"proj_out": 20, "proj_mlp": 4}, {"proj_mlp": 20}]
    for index, ranks in enumerate(requests):
        tensors, changes = {}, {}
        for leaf, rank in ranks.items():
            more_tensors, more_changes = lora(source, [f"{S0}.{leaf}"], rank)
            tensors, changes = tensors | more_tensors, changes | more_changes
        graft.apply({write(tmp_path / f"{index}.safetensors", tensors): 4})
        assert_matches(architecture, model, source, changes, 4)
    graft.apply({})
    assert state(model) == before


@both_classes
def test_ranks_agree_again_after_the_models_own_reset(tmp_path, flavour):
    architecture, source, model = make(flavour)
    (first, changes), (second, more) = lora(source), lora(source, [f"{S0}.proj_out"], seed=500)
    first, second = write(tmp_path / "a.safetensors", first), write(tmp_path / "b.safetensors", second)
    graft = attach(model)
    graft.apply({first: 0.5, second: 2})
    model.reset_lora()
    graft.apply({first: 1, second: 2})
    assert_matches(architecture, model, merged(source, more, 2), changes)


def test_a_strength_leaves_a_checkpoints_own_higher_ranks_alone(tmp_path):
    """As in a checkpoint that a LoRA was merged into, whose modulation layers have factors too."""
    architecture, source, model = make("flux v1")
    tensors, changes = lora(source)
    attach(model).apply({write(tmp_path / "merged.safetensors", tensors): 1})
    checkpoint = make("flux v1")[2]
    engine = checkpoint.transformer_blocks[0].m
    engine.loadDict(model.transformer_blocks[0].m.tensors(), True)
    checkpoint._quantized_part_sd = flux_v1.python_part(engine)
    tensors, more = lora(source, [f"{T0}.norm1.linear"], seed=500)
    attach(checkpoint).apply({write(tmp_path / "a.safetensors", tensors): 3})
    assert_matches(architecture, checkpoint, merged(source, changes), more, 3)


def with_ip_adapter(model):
    model.transformer_blocks = torch.nn.ModuleList([flux_v1.IPA_TransformerBlocks(model)])


@pytest.mark.parametrize(
    ("flavour", "wrap"), [("flux v1", with_ip_adapter), ("real flux v1", real_classes.with_cached_blocks)]
)
def test_adapters_come_and_go_through_a_wrapper_of_the_blocks(tmp_path, flavour, wrap):
    architecture, source, model = make(flavour)
    base, graft = run(architecture, model), attach(model)
    fingerprint = graft.calibrator.fingerprint
    graft.apply({write(tmp_path / "a.safetensors", lora(source, seed=500)[0]): 1})
    wrap(model)
    tensors, changes = lora(source, rank=20)
    graft.apply({write(tmp_path / "b.safetensors", tensors): 0.9})
    assert_matches(architecture, model, source, changes, 0.9)
    assert graft.calibrator.fingerprint == fingerprint
    graft.detach()
    assert torch.equal(run(architecture, model), base)


@pytest.mark.parametrize("flavour", named("flux v1"))
def test_it_moves_between_one_strength_and_several(tmp_path, flavour):
    """One strength is left to the kernels; several go into the factors."""
    architecture, source, model = make(flavour)
    (first, changes), (second, more) = lora(source), lora(source, [f"{T0}.ff.net.2"], seed=500)
    first, second = write(tmp_path / "a.safetensors", first), write(tmp_path / "b.safetensors", second)
    graft = attach(model)
    for one, other in ((0.5, 0.5), (1.0, -2.0), (1.0, 2.0), (0.9, 0.9)):
        graft.apply({first: one, second: other})
        assert_matches(architecture, model, merged(source, more, other), changes, one)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_model_is_freed_quietly_with_its_adapters_on(tmp_path):
    _, source, model = make("flux v1")
    graft, blocks = attach(model), weakref.ref(model.transformer_blocks[0])
    graft.apply({write(tmp_path / "a.safetensors", lora(source, [f"{T0}.ff.net.2"])[0]): 1})
    del model
    gc.collect()
    assert blocks() is None and not graft.request


def test_it_recovers_from_a_failed_load(tmp_path, monkeypatch):
    _, source, model = make("flux v1")
    engine, graft = model.transformer_blocks[0].m, attach(model)
    graft.apply({write(tmp_path / "a.safetensors", lora(source, [f"{T0}.attn.to_q", f"{T0}.norm1.linear"])[0]): 1})
    standing, load = state(model), engine.loadDict

    def half_load(tensors, partial):
        monkeypatch.undo()
        load(dict(list(tensors.items())[:15]), partial)
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(engine, "loadDict", half_load)
    with pytest.raises(RuntimeError, match="out of memory"):
        graft.apply({write(tmp_path / "b.safetensors", lora(source, rank=20)[0]): 1})
    assert state(model) == standing


@both_classes
@pytest.mark.parametrize("leaf", ["ff.net.2", "attn.to_out.0", "attn.to_v", "norm1.linear"])
def test_dora_on_the_inputs_matches_the_merged_model(tmp_path, flavour, leaf):
    """Gains of columns go into the smoothing, except on a third of a layer and on AWQ, where they become factors."""
    _, source, model = make(flavour)
    weight = source.get_submodule(f"{T0}.{leaf}").weight
    tensors, target = dora(f"{T0}.{leaf}", weight, axis=1)
    before, graft = state(model), attach(model, checkpoint_of(model, tmp_path))
    graft.apply({write(tmp_path / "a.safetensors", tensors): 0.5})
    (row,) = graft.apply({tmp_path / "a.safetensors": 1}).layers
    assert row.exact
    held = flux_v1.dense_weight(model, f"{T0}.{leaf}")
    assert (held - target).norm() < 0.03 * (target - weight).norm()
    graft.apply({})
    assert state(model) == before


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("flavour", "precision"), [("flux v1", "int4"), ("real flux v1", "nvfp4")])
def test_gains_reach_the_codes_and_keep_the_shift_cancelled(tmp_path, monkeypatch, flavour, precision, axis):
    """The flavours' weights are all in the low-rank part, so this layer is given one of full rank."""
    monkeypatch.setitem(real_classes.OPTIONS, "precision", precision)
    _, _, model = make(flavour)
    engine, name, source = model.transformer_blocks[0].m, f"{T0}.ff.net.2", linear(512, 128)
    layer = build.fill_w4a4(engine.v2.get_submodule(name), source.weight, source.bias)
    model._quantized_part_sd = flux_v1.python_part(engine)
    weight, bias, before = build.dense_weight(layer), build.dense_bias(layer), state(model)
    tensors, target = dora(name, weight, axis)
    graft = attach(model, checkpoint_of(model, tmp_path))
    graft.apply({write(tmp_path / "a.safetensors", tensors): 1})
    assert error(build.dense_weight(layer), target) < 5e-3 and error(build.dense_bias(layer), bias) < 2e-2
    graft.detach()
    assert state(model) == before


def test_a_rotation_is_folded_as_factors(tmp_path):
    _, source, model = make("flux v1")
    name, blocks = f"{T0}.attn.to_out.0", noise(4, 32, 32) / 20
    path = write(tmp_path / "a.safetensors", {f"lycoris_{name.replace('.', '_')}.oft_blocks": blocks})
    attach(model, checkpoint_of(model, tmp_path)).apply({path: 1})
    plain = merged(source, {})
    attach(plain, mode="exact").apply({path: 1})
    layer, weight = plain.get_submodule(name), source.get_submodule(name).weight
    target = (layer(torch.eye(128)) - layer(torch.zeros(128))).T
    assert (flux_v1.dense_weight(model, name) - target).norm() < 0.02 * (target - weight).norm()


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (None, r"attach\(model, checkpoint=path\)"),
        ("missing", "no such file"),
        (f"{S0}.mlp_fc1.smooth", "mlp_fc1.smooth differs"),
        (f"{T0}.qkv_proj.lora_up", "qkv_proj.lora_up differs"),
    ],
)
def test_without_its_own_file_dora_is_refused_with_the_remedy(tmp_path, damaged, cause):
    _, source, model = make("flux v1")
    checkpoint = checkpoint_of(model, tmp_path)
    stored = load_file(checkpoint)
    if damaged in stored:
        write(tmp_path / "other.safetensors", stored | {damaged: stored[damaged] * 2})
    graft = attach(model, damaged and tmp_path / "other.safetensors")
    tensors, _ = lora(source, [f"{T0}.ff.net.2"])
    graft.apply({write(tmp_path / "lora.safetensors", tensors): 1})
    standing = state(model)
    tensors[f"{T0}.ff.net.2.lora_magnitude_vector"] = torch.ones(128)
    with pytest.raises(AdapterError, match=rf"dora\.safetensors.*NunchakuFluxTransformer2dModel.*{cause}"):
        graft.apply({write(tmp_path / "dora.safetensors", tensors): 1})
    assert state(model) == standing


def test_gains_are_removed_even_if_the_file_has_gone(tmp_path):
    _, source, model = make("flux v1")
    checkpoint = checkpoint_of(model, tmp_path)
    before, graft, tensors = state(model), attach(model, checkpoint), {}
    for name in (f"{T0}.norm1.linear", f"{T0}.ff.net.2"):
        tensors |= dora(name, source.get_submodule(name).weight, axis=0)[0]
    graft.apply({write(tmp_path / "a.safetensors", tensors): 1})
    assert state(model) != before
    checkpoint.unlink()
    graft.detach()
    assert state(model) == before
