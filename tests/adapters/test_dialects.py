"""Every writer's spelling reaches the same layers, at the scale that the writer meant."""

import json

import pytest
import torch
from torch import nn

from loragraft import AdapterError, Use
from tests.adapters.helpers import KOHYA, assert_changes, attach, clip, named, pair, pipeline, save, seeded, t5
from tests.support import oracles
from tests.support.models import error, quantize, run_flux, tiny_flux

T0, S0 = "transformer_blocks.0", "single_transformer_blocks.0"
Q, OUT = f"{T0}.attn.to_q", f"{T0}.attn.to_out.0"
PEFT, DEFAULT = ("lora_A.weight", "lora_B.weight"), ("lora_A.default.weight", "lora_B.default.weight")
PLAIN = ("down.weight", "up.weight")
FLAT, BFL = OUT.replace(".", "_"), "double_blocks.0.img_attn.proj"


@pytest.mark.parametrize(
    ("module", "names"),
    [
        *((prefix + FLAT, KOHYA) for prefix in ("", "lora_unet_", "lora_unet__", "lora_transformer_", "transformer_")),
        *((prefix + FLAT, KOHYA) for prefix in ("lycoris_", "lycoris__", "lycoris_transformer_")),
        *((prefix + OUT, PEFT) for prefix in ("", "transformer.", "unet.", "diffusion_model.", "_orig_mod.")),
        *((prefix + BFL, PEFT) for prefix in ("", "base_model.model.", "diffusion_model.", "model.diffusion_model.")),
        ("lora_unet_" + BFL.replace(".", "_"), KOHYA),
        (f"diffusion_model.{BFL}", KOHYA),
        (f"base_model.model.transformer.{OUT}", DEFAULT),
        (f"transformer.base_model.model.{OUT}", ("lora_A.my style.weight", "lora_B.my style.weight")),
        (f"transformer._orig_mod.{OUT}", ("lora_A", "lora_B")),
        (OUT, ("lora_A.alpha.weight", "lora_B.alpha.weight")),
        (OUT, ("lora_A.a1.weight", "lora_B.a1.weight")),
        (OUT, ("lora_A.0.weight", "lora_B.0.weight")),
        (f"unet.{T0}.attn.processor.to_out_lora", PLAIN),
        (f"{OUT}.lora", PLAIN),
        (f"{OUT}.lora_linear_layer", PLAIN),
        ("double_blocks.0.processor.proj_lora1", PLAIN),
        ("pipe.dit.blocks.0.attn.a_to_out", DEFAULT),
    ],
)
def test_spellings_of_one_layer(module, names, flux, tmp_path):
    tensors, delta = pair(module, names=names)
    path = save(tmp_path, tensors | {f"{module}.alpha": 2})
    for root in (flux, pipeline(transformer=flux)):
        assert_changes(flux, {path: 1.0}, {OUT: delta / 2}, root=root)


QKV, ADDED = [f"attn.to_{part}" for part in "qkv"], [f"attn.add_{part}_proj" for part in "qkv"]


@pytest.mark.parametrize(
    ("module", "names", "block", "layers"),
    [
        ("double_blocks.0.processor.qkv_lora1", PLAIN, T0, QKV),
        ("double_blocks.0.processor.qkv_lora2", PLAIN, T0, ADDED),
        ("double_blocks.0.processor.proj_lora2", PLAIN, T0, ["attn.to_add_out"]),
        ("single_blocks.0.processor.qkv_lora", PLAIN, S0, QKV),
        ("single_blocks.0.processor.proj_lora", PLAIN, S0, ["proj_out"]),
        ("diffusion_model.single_blocks.0.linear1_qkv", KOHYA, S0, QKV),
        ("blocks.0.attn.a_to_qkv", DEFAULT, T0, QKV),
        ("blocks.0.attn.b_to_qkv", DEFAULT, T0, ADDED),
        ("blocks.0.ff_a.0", DEFAULT, T0, ["ff.net.0.proj"]),
        ("blocks.0.ff_b.2", DEFAULT, T0, ["ff_context.net.2"]),
        ("blocks.0.norm1_b.linear", DEFAULT, T0, ["norm1_context.linear"]),
        ("single_blocks.0.to_qkv_mlp", DEFAULT, S0, [*QKV, "proj_mlp"]),
        ("single_blocks.0.norm.linear", DEFAULT, S0, ["norm.linear"]),
        (f"{T0}.attn.to_qkv", PEFT, T0, QKV),
        (f"{T0}.attn.add_qkv_proj", PEFT, T0, ADDED),
    ],
)
def test_other_names_for_flux(module, names, block, layers, flux, tmp_path):
    modules = {f"{block}.{layer}": flux.get_submodule(f"{block}.{layer}") for layer in layers}
    heights = [each.out_features for each in modules.values()]
    tensors, delta = pair(module, sum(heights), next(iter(modules.values())).in_features, names=names)
    report = assert_changes(flux, {save(tmp_path, tensors): 1.0}, dict(zip(modules, delta.split(heights), strict=True)))
    assert len(report.layers) == len(layers)


def test_projections_fused_by_diffusers_take_the_adapter(tmp_path):
    split, fused = tiny_flux(None), tiny_flux(None)
    fused.fuse_qkv_projections()
    path, base = save(tmp_path, pair(f"{T0}.attn.to_v")[0] | pair(f"{T0}.attn.add_k_proj")[0]), run_flux(split)
    with attach(split) as first, attach(fused) as second:
        first.apply({path: 1.0}), second.apply({path: 1.0})
        assert error(run_flux(fused) - base, run_flux(split) - base) < 1e-3


def test_original_names_reach_a_model_inside_a_container(flux, tmp_path):
    tensors, delta = pair("lora_unet_double_blocks_0_img_attn_proj")
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, {OUT: delta}, root=nn.ModuleDict({"transformer": flux}))


def test_a_flat_name_that_fits_two_layers_is_reported(tmp_path):
    model = oracles.tree({"a.b_c": nn.Linear(8, 8), "a_b.c": nn.Linear(8, 8)})
    (flat, _), (dotted, delta) = pair("lora_unet_a_b_c", 8, 8), pair("a.b_c", 8, 8)
    expected = {"a.b_c": delta, "a_b.c": torch.zeros(8, 8)}
    report = assert_changes(model, {save(tmp_path, flat | dotted): 1.0}, expected, skipped=flat)
    assert "ambiguous" in report.skipped[0].reason


CLIP_Q, T5_Q = "text_model.encoder.layers.0.self_attn.q_proj", "encoder.block.0.layer.0.SelfAttention.q"
PIPELINES = {"flux": (clip, t5), "sd3": (clip, lambda: clip(projection=True), t5), "chroma": (t5,)}


@pytest.mark.parametrize(
    ("model", "module", "encoder"),
    [
        ("flux", "lora_te_" + CLIP_Q.replace(".", "_"), 0),
        ("flux", f"text_encoder.{CLIP_Q}", 0),
        ("flux", "text_encoder.encoder.layers.0.self_attn.q_proj", 0),
        ("flux", "text_encoder.text_model.encoder.layers.0.self_attn.to_q_lora", 0),
        ("flux", "lora_te2_" + T5_Q.replace(".", "_"), 1),
        ("flux", "lora_te3_" + T5_Q.replace(".", "_"), 1),
        ("flux", f"text_encoders.t5xxl.transformer.{T5_Q}", 1),
        ("flux", T5_Q, 1),
        ("sd3", f"text_encoders.clip_l.transformer.{CLIP_Q}", 0),
        ("sd3", f"text_encoders.clip_g.transformer.{CLIP_Q}", 1),
        ("sd3", "lora_te2_" + CLIP_Q.replace(".", "_"), 1),
        ("sd3", "text_encoder_2_encoder_layers_0_self_attn_q_proj", 1),
        ("sd3", f"clip_l.{CLIP_Q}", 0),
        ("sd3", f"clip_g.{CLIP_Q}", 1),
        ("sd3", f"t5.{T5_Q}", 2),
        ("sd3", f"text_encoder_3.{T5_Q}", 2),
        ("chroma", "lora_te3_" + T5_Q.replace(".", "_"), 0),
    ],
)
def test_text_encoders(model, module, encoder, flux, tmp_path):
    parts = dict(
        zip(("text_encoder", "text_encoder_2", "text_encoder_3"), (make() for make in PIPELINES[model]), strict=False)
    )
    component, target = list(parts.items())[encoder]
    tensors, delta = pair(module, 32, 32, names=PLAIN if module.endswith("_lora") else KOHYA)
    request = {save(tmp_path, tensors): Use(1.0, text_encoder=0.5)}
    report = assert_changes(
        target, request, {named(target, ("q_proj", ".q")): delta / 2}, root=pipeline(transformer=flux, **parts)
    )
    assert [layer.component for layer in report.layers] == [component]


@pytest.mark.parametrize("wrapper", ["", "model.", "model.language_model."])
@pytest.mark.parametrize(
    "module", ["text_encoders.qwen25_7b.transformer.model.layers.0.mlp.up_proj", "lora_te_layers_0_mlp_up_proj"]
)
def test_a_quantized_language_model_under_any_wrapper(module, wrapper, flux, tmp_path):
    name = f"{wrapper}layers.0.mlp.up_proj"
    encoder = quantize(oracles.tree({name: seeded(lambda: nn.Linear(128, 128))}))
    tensors, delta = pair(module)
    assert_changes(
        encoder, {save(tmp_path, tensors): 1.0}, {name: delta}, root=pipeline(transformer=flux, text_encoder=encoder)
    )


def test_keys_for_an_absent_encoder_are_reported(flux, tmp_path):
    (text, _), (block, delta) = pair(f"clip_g.{CLIP_Q}", 32, 32), pair(Q)
    for root in (flux, pipeline(transformer=flux, text_encoder=clip())):
        report = assert_changes(flux, {save(tmp_path, text | block): 1.0}, {Q: delta}, skipped=text, root=root)
        assert "no such component" in report.skipped[0].reason


def test_animas_llm_adapter_is_a_component_of_its_own(flux, tmp_path):
    name = "blocks.0.self_attn.q_proj"
    conditioner = oracles.tree({name: nn.Linear(8, 8)})
    tensors, delta = pair(f"diffusion_model.llm_adapter.{name}", 8, 8)
    root = pipeline(transformer=flux, text_conditioner=conditioner)
    assert_changes(conditioner, {save(tmp_path, tensors): 1.0}, {name: delta}, root=root)


@pytest.mark.parametrize(
    ("name", "alias"), [("blocks.0.attn1.to_q", "blocks.0.self_attn.q"), ("proj_out", "head.head")]
)
def test_wans_two_denoisers(name, alias, tmp_path):
    high, low = (oracles.tree({name: nn.Linear(8, 8), "blocks.0.attn2.to_q": nn.Linear(8, 8)}) for _ in range(2))
    model = pipeline(transformer=high, transformer_2=low)

    def reached(modules, component=None):
        tensors = {key: value for module in modules for key, value in pair(module, 8, 8)[0].items()}
        with attach(model) as graft:
            report = graft.apply({save(tmp_path, tensors): Use(component=component)})
        return sorted(layer.component for layer in report.layers), len(report.warnings)

    original, both = [f"diffusion_model.{alias}"], [f"transformer.{name}", f"transformer_2.{name}"]
    with pytest.raises(AdapterError, match="two denoisers"):
        reached(original)
    with pytest.raises(AdapterError, match="no component 'unet'"):
        reached(original, "unet")
    assert reached(original, "transformer") == (["transformer"], 0)
    assert reached(original, "transformer_2") == reached(both[:1], "transformer_2") == (["transformer_2"], 0)
    assert reached(both[:1]) == (["transformer"], 1)
    assert reached(both[1:]) == (["transformer_2"], 0)
    assert reached(both) == (["transformer", "transformer_2"], 0)
    assert reached(both, "transformer_2") == (["transformer_2"], 1)


def test_what_diffusers_saves_loads_as_in_diffusers(tmp_path):
    from peft import LoraConfig

    model, trained = tiny_flux(None), tiny_flux(None)
    patterns = {"rank_pattern": {"to_v": 2}, "alpha_pattern": {f"{T0}.attn.to_v": 7}}
    config = LoraConfig(
        r=4, lora_alpha=12, use_rslora=True, target_modules=["to_q", "to_v"], init_lora_weights=False, **patterns
    )
    seeded(lambda: trained.add_adapter(config))
    trained.save_lora_adapter(tmp_path)
    base = run_flux(model)
    with attach(model) as graft:
        assert graft.apply({tmp_path: 1.0}).skipped == []
        assert error(run_flux(model) - base, run_flux(trained) - base) < 1e-3


def test_each_component_has_its_own_header_config(flux, tmp_path):
    encoder = clip()
    (text, text_delta), (block, delta) = pair(f"text_encoder.{CLIP_Q}", 32, 32), pair(f"transformer.{Q}")
    config = json.dumps({"transformer.lora_alpha": 8, "text_encoder.lora_alpha": 1})
    request, root = (
        {save(tmp_path, text | block, lora_adapter_metadata=config): 1.0},
        pipeline(transformer=flux, text_encoder=encoder),
    )
    assert_changes(flux, request, {Q: 2 * delta}, root=root)
    assert_changes(encoder, request, {named(encoder, "q_proj"): text_delta / 4}, root=root)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_adapter_config_as_any_editor_saves_it(encoding, flux, tmp_path):
    text = json.dumps({"r": 4, "lora_alpha": 8, "note": "é"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "adapter_config.json").write_bytes(text.encode(encoding))
    tensors, delta = pair(f"base_model.model.{Q}")
    path = save(tmp_path, tensors, "adapter_model.safetensors")
    for given in (path, tmp_path):
        assert_changes(flux, {given: 1.0}, {Q: 2 * delta})
    own = save(tmp_path, tensors, lora_adapter_metadata=json.dumps({"lora_alpha": 1}))
    assert_changes(flux, {own: 1.0}, {Q: delta / 4})


def test_a_stray_config_does_not_rescale_other_writers_files(flux, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 64}')
    tensors, delta = pair(f"diffusion_model.{Q}")
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, {Q: delta})


@pytest.mark.parametrize(("alpha", "warnings"), [("4.0", 0), ("1", 1), ("Dynamic", 0)])
def test_a_loose_alpha_is_shown_and_not_applied(alpha, warnings, flux, tmp_path):
    tensors, delta = pair(Q)
    report = assert_changes(flux, {save(tmp_path, tensors, ss_network_alpha=alpha): 1.0}, {Q: delta})
    assert len(report.warnings) == warnings


def test_gptqmodels_eora_folder_has_scale_one_and_lowercase_names(tmp_path):
    encoder = t5()
    module = "base_model.model.encoder.block.0.layer.0.selfattention"
    (first, q), (second, k) = pair(f"{module}.q", 32, 32), pair(f"{module}.k", 32, 32, rank=8)
    save(tmp_path, first | second, "adapter_model.safetensors")
    config = {"r": 4, "lora_alpha": 4, "target_modules": ["q", "k"], "rank_pattern": {r".*\.k": 8}, "peft_type": "LORA"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_changes(encoder, {tmp_path: 1.0}, {T5_Q: q, T5_Q[:-1] + "k": k})
