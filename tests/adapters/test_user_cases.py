"""What goes wrong for users of other tools."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import loragraft
from tests.adapters.helpers import KOHYA, assert_changes, attach, clip, named, noise, pair, pipeline, save, seeded
from tests.support import layers, oracles
from tests.support.models import changes, error, quantize, run_flux, snapshot, tiny_flux

T0, S0 = "transformer_blocks.0", "single_transformer_blocks.0"
Q, K, V = (f"{T0}.attn.to_{part}" for part in "qkv")


def test_kohya_fused_rows_go_to_their_layers(flux, tmp_path):
    double, single = "lora_unet_double_blocks_0_img_attn_qkv", "lora_unet_single_blocks_0_linear1"
    (first, qkv), (second, linear1) = pair(double, 384, names=KOHYA), pair(single, 896, names=KOHYA)
    path = save(tmp_path, first | second | {f"{double}.alpha": 2.0, f"{single}.alpha": 2.0})
    names = [Q, K, V, *(f"{S0}.attn.to_{part}" for part in "qkv"), f"{S0}.proj_mlp"]
    parts = (*qkv.chunk(3), *linear1.split([128, 128, 128, 512]))
    report = assert_changes(flux, {path: 1.0}, {name: 0.5 * part for name, part in zip(names, parts, strict=True)})
    assert {(layer.name, layer.rank) for layer in report.layers} == {(name, 4) for name in names}


def test_three_spellings_give_one_output(flux, tmp_path):
    down, up = pair("")[0].values()
    outputs = []
    with attach(flux, mode="auto") as graft:
        for index, spelling in enumerate(
            [
                f"transformer.{Q}.lora_{{}}.weight".format,
                "lora_transformer_transformer_blocks_0_attn_to_q.lora_{}.weight".format,
                f"transformer.base_model.model.{Q}.lora.{{}}.weight".format,
            ]
        ):
            keys = map(spelling, ("down", "up") if index else "AB")
            report = graft.apply({save(tmp_path, dict(zip(keys, (down, up), strict=True)), f"{index}.safetensors"): 1})
            assert report.skipped == []
            outputs.append(run_flux(flux))
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])
    assert not torch.equal(outputs[0], run_flux(flux))


def test_split_attention_on_a_fused_z_image(tmp_path):
    sizes = {"attention.qkv": 384, "attention.out": 128, "feed_forward.w1": 256}
    model = quantize(oracles.tree(seeded(lambda: {f"layers.0.{k}": nn.Linear(128, n) for k, n in sizes.items()})))
    names = ["attention.to_q", "attention.to_k", "attention.to_v", "attention.to_out.0", "feed_forward.w1"]
    pairs = [pair(f"diffusion_model.layers.0.{name}", sizes.get(name, 128)) for name in names]
    q, k, v, out, w1 = (delta for _, delta in pairs)
    absent, _ = pair("diffusion_model.layers.1.feed_forward.w1", 256)
    path = save(tmp_path, {key: value for tensors, _ in pairs for key, value in tensors.items()} | absent)
    expected = dict(zip((f"layers.0.{name}" for name in sizes), (torch.cat([q, k, v]), out, w1), strict=True))
    report = assert_changes(model, {path: 1.0}, expected, skipped=absent)
    assert sorted(layer.name for layer in report.layers) == sorted(expected)


def test_guidance_keys_with_and_without_the_embedder(flux, tmp_path):
    (block, delta), (guidance, guided) = pair("double_blocks.0.img_attn.proj"), pair("guidance_in.in_layer", 128, 256)
    path, expected = save(tmp_path, block | guidance), {f"{T0}.attn.to_out.0": delta}
    report = assert_changes(flux, {path: 1.0}, expected, skipped=guidance)
    assert len(report.warnings) == 1 and all("no such layer" in each.reason for each in report.skipped)
    expected["time_text_embed.guidance_embedder.linear_1"] = guided
    assert assert_changes(tiny_flux(config={"guidance_embeds": True}), {path: 1.0}, expected).warnings == []


def test_lokr_is_scaled_as_lycoris_scales_it(flux, tmp_path):
    key, name = "lycoris_single_transformer_blocks_0_attn_to_k", f"{S0}.attn.to_k"
    w1, w2, a, b = noise(4, 4), noise(32, 32), noise(32, 2), noise(2, 32)
    whole = save(tmp_path, {f"{key}.lokr_w1": w1, f"{key}.lokr_w2": w2, f"{key}.alpha": 1.0}, "whole.safetensors")
    assert_changes(flux, {whole: 1.0}, {name: torch.kron(w1, w2)})
    factored = save(tmp_path, {f"{key}.lokr_w1": w1, f"{key}.lokr_w2_a": a, f"{key}.lokr_w2_b": b, f"{key}.alpha": 1})
    assert_changes(flux, {factored: 1.0}, {name: 0.5 * torch.kron(w1, a @ b)})


@pytest.mark.parametrize("kind", ["sdnq", "bnb-nf4"])
def test_input_dora_uses_the_dequantized_weight(kind, tmp_path):
    model = tiny_flux()
    if kind != "sdnq":
        pytest.importorskip("bitsandbytes")
        layers.quantize_as(model := tiny_flux(None), kind)
    oracle, base = oracles.write("dora-input", tmp_path, oracles.float_twin(model, [Q])), run_flux(model)
    for strength in (1.0, 0.5):
        assert_changes(model, {oracle.path: strength}, {Q: strength * oracle.change(Q, torch.eye(128)).T})
    with attach(model) as graft:
        graft.apply({oracle.path: 0.0})
        assert torch.equal(run_flux(model), base)


def test_kohya_oft_rotates_each_part_within_its_own_bound(flux, tmp_path):
    key = "oft_unet_double_blocks_0_img_attn_qkv"
    oracle = oracles.write("oft", tmp_path, oracles.float_twin(flux, [Q, K, V]), key=str, lora_dim=32, constraint=1e-3)
    # LyCORIS makes 32 blocks of 4; eight of them along a diagonal are the same rotation as a block of 32.
    small = [load_file(oracle.path)[f"{name}.oft_blocks"] for name in (Q, K, V)]
    blocks = [torch.stack([torch.block_diag(*eight) for eight in each.chunk(4)]) for each in small]
    tensors = {f"{key}.oft_blocks.{index}": each for index, each in enumerate(blocks)} | {f"{key}.alpha": 1e-3}
    expected = {name: oracle.change(name, torch.eye(128)).T for name in (Q, K, V)}
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, expected)
    tensors[f"{key}.oft_blocks.1"] = torch.zeros(4, 32, 32)
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, expected | {K: torch.zeros(128, 128)})


def test_alpha_from_the_header_unless_a_tensor_has_one(flux, tmp_path):
    tensors, delta = pair(f"transformer.{Q}")
    config = json.dumps({"transformer.r": 4, "transformer.lora_alpha": 16})
    assert_changes(flux, {save(tmp_path, tensors, lora_adapter_metadata=config): 1.0}, {Q: 4 * delta})
    tensors[f"transformer.{Q}.alpha"] = 2.0
    assert_changes(flux, {save(tmp_path, tensors, lora_adapter_metadata=config): 1.0}, {Q: delta / 2})


@pytest.mark.parametrize("kind", ["float32", "sdnq-uint4", "sdnq-svd-hadamard", "bnb-nf4", "fp8-cast"])
@torch.no_grad()
def test_control_lora_widens_the_input_until_it_is_removed(tmp_path, kind):
    """User case U24. The input layer is quantized too, which quantizers leave out by default."""
    model, reference = (tiny_flux(None, config={"in_channels": width, "out_channels": 16}) for width in (128, 256))
    merged = {key: value.clone() for key, value in model.state_dict().items()}
    for name, weight in layers.quantize_as(model, kind).items():
        merged[f"{name}.weight"] = weight.float()
        merged[f"{name}.bias"] = model.get_submodule(name).bias.float().clone()
    (wide, control), (block, out), (narrow, style) = (
        pair("img_in", 128, 256),
        pair("double_blocks.0.img_attn.proj"),
        pair("img_in", 128, 128),
    )
    first_bias, second_bias, norm = noise(128), noise(128), noise(32)
    tensors = (
        wide | block | {"img_in.lora_B.bias": first_bias, "double_blocks.0.img_attn.proj.lora_B.bias": second_bias}
    )
    tensors["double_blocks.0.img_attn.norm.query_norm.scale"] = norm
    merged["x_embedder.weight"] = nn.functional.pad(merged["x_embedder.weight"] + 0.5 * style, (0, 128)) + control
    merged["x_embedder.bias"] += first_bias
    merged[f"{T0}.attn.to_out.0.weight"] += out
    merged[f"{T0}.attn.to_out.0.bias"] += second_bias
    merged[f"{T0}.attn.norm_q.weight"] = norm
    reference.load_state_dict(merged)
    base, before = run_flux(model, channels=128), snapshot(model)
    with attach(model, mode="auto") as graft:
        assert graft.model.components[""].sites["x_embedder"].holders[0][0].quantized == (kind != "float32")
        report = graft.apply({save(tmp_path, tensors): 1.0, save(tmp_path, narrow, "style.safetensors"): 0.5})
        assert report.skipped == []
        assert error(run_flux(model, channels=256), run_flux(reference, channels=256)) < 1e-5
        graft.apply({})
        assert model.x_embedder.in_features == model.config.in_channels == 128
        assert torch.equal(run_flux(model, channels=128), base) and snapshot(model) == before


@pytest.mark.parametrize("wrapped", [False, True])
@torch.no_grad()
def test_text_encoder_has_its_own_strength(wrapped, flux, tmp_path):
    encoder, ids = clip(projection=wrapped), torch.arange(8)[None]
    (text, text_delta), (block, delta) = (
        pair("lora_te1_text_model_encoder_layers_0_mlp_fc1", 64, 32, names=KOHYA),
        pair(f"transformer.{Q}"),
    )
    path, model = save(tmp_path, text | block), pipeline(transformer=flux, text_encoder=encoder)
    assert_changes(encoder, {path: 0.8}, {named(encoder, "fc1"): 0.8 * text_delta}, root=model)
    base = encoder(ids).last_hidden_state
    with attach(model) as graft:
        found = changes(flux, [Q], lambda: graft.apply({path: 1.0}))
        assert not torch.equal(encoder(ids).last_hidden_state, base)
        difference = changes(flux, [Q], lambda: graft.apply({path: loragraft.Use(1.0, text_encoder=0.0)}))
        assert torch.equal(encoder(ids).last_hidden_state, base)
    assert error(found[Q] + difference[Q], delta) < 1e-3
