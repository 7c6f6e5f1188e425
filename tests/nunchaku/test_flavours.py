"""One file in diffusers' names, on every flavour, against the float model with that file merged in."""

import copy
import gc
import weakref
from functools import cache

import pytest
import torch

from loragraft import AdapterError
from tests.nunchaku import build, flavours, flux_v1, real_classes, stand_ins
from tests.nunchaku.flavours import run
from tests.nunchaku.recordings import error
from tests.nunchaku.support import attach, dora, lora, merged, noise, pair, state, write

FLAVOURS = {
    "flux v1": ("flux", lambda source: flux_v1.around(stand_ins.flux_v2(source))),
    "flux v2": ("flux", stand_ins.flux_v2),
    "qwen": ("qwen", stand_ins.qwen),
    "z-image": ("z-image", stand_ins.z_image),
    "z-image 1.2": ("z-image", stand_ins.z_image_fused),
    "sdxl": ("sdxl", stand_ins.sdxl),
    "real flux v1": ("flux", real_classes.flux),
    "real flux v2": ("flux", real_classes.flux_v2),
    "real qwen": ("qwen", real_classes.qwen),
    "real z-image": ("z-image", real_classes.z_image),
    "real sdxl": ("sdxl", real_classes.sdxl),
    "real lite flux": ("flux", real_classes.lite("flux", "FluxAdapter")),
    "real lite flux2": ("flux2", real_classes.lite("flux2", "Flux2Adapter")),
    "real lite qwen": ("qwen", real_classes.lite("qwen_image", "QwenImageAdapter")),
    "real lite z-image": ("z-image", real_classes.lite("z_image", "ZImageAdapter")),
    "real lite sdxl": ("sdxl", real_classes.lite("sdxl", "SDXLAdapter")),
}
NOISE = 2e-2
"""Of a whole model in bfloat16. Without an adapter, these are 0.5e-2 to 1.3e-2 from their float models."""
REPEATS = 4e-3 if torch.cuda.is_available() else 0
"""The real kernels sum atomically: on them, two runs of the untouched Qwen-Image were 0 or 1.9e-3 apart."""
T0 = "transformer_blocks.0"
float_model = cache(flavours.float_model)


def named(*words):
    return [name for name in FLAVOURS if name.removeprefix("real ").removeprefix("lite ").startswith(words)]


def make(flavour, **config):
    architecture, builder = FLAVOURS[flavour]
    source = float_model(architecture, **config)
    return architecture, source, builder(source)


def checkpoint_of(model, folder):
    """Only FLUX v1 needs its file."""
    is_v1 = hasattr(model, "_quantized_part_sd")
    return flux_v1.save_checkpoint(model, folder / "checkpoint.safetensors") if is_v1 else None


def assert_matches(architecture, model, source, changes, strength=1.0):
    expected = run(architecture, merged(source, changes, strength))
    assert error(run(architecture, source), expected) > 4 * NOISE, "the adapter is too weak to show"
    assert error(run(architecture, model), expected) < NOISE


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_lora_on_every_block_linear_matches_the_merged_model(tmp_path, flavour):
    architecture, source, model = make(flavour)
    before, graft = state(model), attach(model)
    tensors, changes = lora(source)
    path = write(tmp_path / "a.safetensors", tensors)
    graft.apply({write(tmp_path / "other.safetensors", lora(source, seed=500)[0]): 1})
    graft.apply({path: 0.3})
    report = graft.apply({path: 1.25})
    assert {f"{row.name}.weight" for row in report.layers} == set(changes)
    assert not report.skipped and all(row.exact for row in report.layers)
    assert_matches(architecture, model, source, changes, 1.25)
    graft.apply({})
    assert state(model) == before


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_dora_on_every_block_linear_matches_the_merged_model(tmp_path, flavour):
    """Its gains come from the named weight's norms, which a flavour holds fused, cut or interleaved."""
    architecture, source, model = make(flavour)
    tensors, changes = lora(source)
    for index, (name, change) in enumerate(changes.items()):
        weight = source.get_parameter(name)
        magnitude = weight.norm(dim=1) * (1 + 0.2 * noise(len(weight), seed=index))
        tensors[name.replace(".weight", ".lora_magnitude_vector")] = magnitude
        changes[name] = torch.nn.functional.normalize(weight + change) * magnitude[:, None] - weight
    before, graft = state(model), attach(model, checkpoint_of(model, tmp_path))
    assert all(row.exact for row in graft.apply({write(tmp_path / "a.safetensors", tensors): 1}).layers)
    assert_matches(architecture, model, source, changes)
    graft.detach()
    assert state(model) == before


@pytest.mark.parametrize("flavour", named("flux v", "flux2", "qwen"))
def test_adapters_are_shown_the_float_models_weights_and_biases(tmp_path, flavour):
    _, source, model = make(flavour)
    sites = attach(model, checkpoint_of(model, tmp_path)).model.components[""].sites
    for name, layer in flavours.block_linears(source).items():
        assert error(sites[name].weight(), layer.weight) < 5e-3, name
        if layer.bias is not None:  # within bfloat16's step at 1, where a modulation's scales are stored
            torch.testing.assert_close(sites[name].bias().cpu(), layer.bias, rtol=0, atol=2**-7)


@pytest.mark.parametrize("flavour", named("flux", "z-image 1.2"))
def test_bias_and_norm_changes_match_the_merged_model(tmp_path, flavour):
    architecture, source, model = make(flavour)
    tensors, changes = {}, {}
    for index, (name, parameter) in enumerate(source.named_parameters()):
        if parameter.ndim == 1 and flavours.BLOCK.search(name):
            changes[name] = (1.0 if "norm_" in name else 0.4) * noise(len(parameter), seed=index)
            tensors[name.replace(".bias", ".diff_b").replace(".weight", ".diff")] = changes[name]
    before, graft = state(model), attach(model)
    assert not graft.apply({write(tmp_path / "a.safetensors", tensors): 1}).skipped
    assert_matches(architecture, model, source, changes)
    graft.apply({})
    assert state(model) == before


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("flavour", ["qwen", "real qwen"])
def test_qwen_folds_its_projections_and_branches_its_modulation(tmp_path, flavour, offload):
    architecture, source, model = make(flavour, num_layers=1)
    model.set_offload(offload)
    leaves = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.add_q_proj", "img_mlp.net.0.proj", "img_mod.1", "txt_mod.1")
    tensors, changes = lora(source, [f"{T0}.{leaf}" for leaf in leaves])
    report = attach(model).apply({write(tmp_path / "a.safetensors", tensors): 2.5})
    assert {row.name: row.route for row in report.layers} == {
        f"{T0}.{leaf}": "branch" if "_mod" in leaf else "fold" for leaf in leaves
    }
    assert_matches(architecture, model, source, changes, 2.5)


@pytest.mark.parametrize("first", ["offload", "adapter"])
@pytest.mark.parametrize("flavour", ["qwen", "real qwen"])
def test_qwen_offload_runs_each_blocks_own_adapters(tmp_path, flavour, first):
    """Ranks differ from block to block, one block has no adapter, and a float norm has one."""
    architecture, source, model = make(flavour)
    tensors, changes = {}, {}
    for block, rank in ((0, 4), (1, 40), (3, 20)):
        names = [name for name in flavours.block_linears(source) if f"blocks.{block}." in name]
        more_tensors, more_changes = lora(source, names, rank)
        tensors, changes = tensors | more_tensors, changes | more_changes
    norm = "transformer_blocks.3.attn.norm_q"
    tensors[f"{norm}.diff"] = changes[f"{norm}.weight"] = 2 * noise(128)
    base, before, graft = run(architecture, model), state(model), attach(model)
    model.set_offload(first == "offload")
    graft.apply({write(tmp_path / "a.safetensors", tensors): 1})
    model.set_offload(True)
    assert_matches(architecture, model, source, changes)
    graft.apply({})
    assert error(run(architecture, model), base) <= REPEATS
    assert state(model) == before


@pytest.mark.parametrize("flavour", ["z-image", "real z-image"])
def test_z_image_changes_land_in_their_rows_of_the_merged_layers(tmp_path, flavour):
    architecture, source, model = make(flavour)
    block = model.layers[0]
    homes = {
        block.attention.to_qkv: ("attention.to_q", "attention.to_k", "attention.to_v"),
        block.feed_forward.net[0].proj: ("feed_forward.w3", "feed_forward.w1"),
        block.feed_forward.net[2]: ("feed_forward.w2",),
    }
    tensors, changes = lora(source, [f"layers.0.{leaf}" for leaves in homes.values() for leaf in leaves])
    weights, base, graft = (
        {layer: build.dense_weight(layer) for layer in homes},
        run(architecture, model),
        attach(model),
    )
    graft.apply({write(tmp_path / "a.safetensors", tensors): 1})
    for layer, leaves in homes.items():
        expected = torch.cat([changes[f"layers.0.{leaf}.weight"] for leaf in leaves])
        assert error(build.dense_weight(layer) - weights[layer], expected) < 4e-3
    graft.apply({})
    assert torch.equal(run(architecture, model), base)


@pytest.mark.parametrize(("factored", "rank"), [(False, 256), (False, 32), (True, 256)])
def test_a_folded_lokr_keeps_the_share_that_the_report_states(tmp_path, factored, rank):
    _, _, model = make("flux v2")
    key, layer = "lycoris_single_transformer_blocks_0_attn_to_k", model.single_transformer_blocks[0].attn.to_qkv
    w1, w2, w2_a, w2_b = noise(4, 4) / 10, noise(32, 32, seed=1), noise(32, 2, seed=2), noise(2, 32, seed=3)
    tensors = {"lokr_w2_a": w2_a, "lokr_w2_b": w2_b, "alpha": torch.tensor(1.0)} if factored else {"lokr_w2": w2}
    path = write(tmp_path / "a.safetensors", {f"{key}.{k}": v for k, v in (tensors | {"lokr_w1": w1}).items()})
    expected = torch.nn.functional.pad(torch.kron(w1, 0.5 * w2_a @ w2_b if factored else w2), (0, 0, 128, 128))
    base = build.dense_weight(layer)
    (row,) = attach(model, rank=rank, keep=0).apply({path: 1}).layers
    assert (row.route, row.exact) == ("fold", rank == 256)
    lost = error(build.dense_weight(layer) - base, expected) ** 2
    assert lost == pytest.approx(1 - row.retained, rel=0.02, abs=2e-5)


@pytest.mark.parametrize("flavour", ["flux v1", "flux v2"])
def test_inspect_and_export_speak_diffusers_names(tmp_path, flavour):
    architecture, source, model = make(flavour)
    tensors, changes = lora(source)
    path, graft = write(tmp_path / "a.safetensors", tensors), attach(model)
    assert {f"{row.name}.weight" for row in graft.inspect(path).layers} == set(changes)
    graft.apply({path: 1})
    graft.export(tmp_path / "exported.safetensors")
    plain = merged(source, {})
    assert not attach(plain).apply({tmp_path / "exported.safetensors": 1}).skipped
    assert error(run(architecture, plain), run(architecture, merged(source, changes))) < 2e-3


@pytest.mark.parametrize("flavour", ["flux v2", "qwen"])
def test_input_gains_on_one_third_of_a_fused_layer(tmp_path, flavour):
    """q, k and v share one `smooth_factor`, so these gains can't go through it."""
    _, source, model = make(flavour)
    name, fused, x = f"{T0}.attn.to_v", model.transformer_blocks[0].attn.to_qkv, noise(1, 16, 128).bfloat16()
    weight, base = source.get_submodule(name).weight, fused(x).float()
    tensors, target = dora(name, weight, axis=1)
    (row,) = attach(model).apply({write(tmp_path / "a.safetensors", tensors): 1}).layers
    assert row.route == "branch"
    assert error(fused(x), base + torch.nn.functional.pad(x.float() @ (target - weight).T, (256, 0))) < 6e-3


def test_sana_is_refused_by_name(tmp_path):
    from diffusers import SanaTransformer2DModel

    config = {"num_attention_heads": 2, "num_layers": 2, "cross_attention_dim": 64, "caption_channels": 8}
    model = SanaTransformer2DModel(**config, num_cross_attention_heads=2, cross_attention_head_dim=32)
    blocks = type("NunchakuSanaTransformerBlocks", (torch.nn.Module,), {"dtype": torch.bfloat16, "device": "cpu"})
    model.transformer_blocks = torch.nn.ModuleList([blocks()])
    path = write(tmp_path / "a.safetensors", pair("transformer_blocks.1.attn1.to_q", noise(64, 4), noise(4, 64)))
    with pytest.raises(AdapterError, match=r"a\.safetensors.*attn1\.to_q.*NunchakuSanaTransformer2DModel"):
        attach(model).apply({path: 1})


@pytest.mark.parametrize("flavour", ["flux v1", "flux v2", "qwen"])
def test_a_model_with_adapters_on_can_be_freed(tmp_path, flavour):
    _, source, model = make(flavour)
    graft = attach(model, capture=True)
    graft.apply({write(tmp_path / "a.safetensors", lora(source)[0]): 1})
    modules = [weakref.ref(module) for module in model.modules()]
    del model
    gc.collect()
    assert not any(module() for module in modules)
    graft.detach()


@pytest.mark.parametrize("flavour", ["flux v2", "qwen"])
def test_attaching_to_a_copy_takes_the_originals_adapters_off_it(tmp_path, flavour):
    architecture, source, model = make(flavour)
    before, (tensors, changes) = state(model), lora(source)
    request = {write(tmp_path / "a.safetensors", tensors): 1}
    attach(model).apply(request)
    twin = copy.deepcopy(model)
    graft = attach(twin)
    assert state(twin) == before
    if hasattr(twin, "set_offload"):
        twin.set_offload(True)
    graft.apply(request)
    assert_matches(architecture, twin, source, changes)
