"""Exports in other programs' own loaders.

diffusers always runs. Set COMFYUI_DIR or NUNCHAKU_DIR to a checkout to run theirs too; ComfyUI's needs
its packages.
"""

import copy
import importlib
import os
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file, save_file

import loragraft
from loragraft.convert.conversion import Output
from loragraft.convert.extract import extract
from loragraft.convert.merge import resize
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import error, run_flux, tiny_flux

TOKENS = torch.arange(1, 9)[None]


def clip():
    from transformers import CLIPTextConfig, CLIPTextModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return CLIPTextModel(CLIPTextConfig(vocab_size=50, bos_token_id=0, eos_token_id=8, **sizes)).eval()


def flux_pipeline():
    from diffusers import FluxPipeline

    torch.manual_seed(0)
    return FluxPipeline(None, None, clip(), None, None, None, tiny_flux(None))


def unet():
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    return UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    ).eval()


def write_diffs(path, module, names, prefix, bias=False):
    """Low-rank changes of mixed ranks, stored dense. Returns them by parameter name."""
    generator, deltas = torch.Generator().manual_seed(3), {}
    for index, name in enumerate(names):
        weight, rank = module.get_submodule(name).weight, 2 + index % 3
        up, down = (torch.randn(n, rank, generator=generator) for n in (len(weight), weight[0].numel()))
        deltas[f"{name}.weight"] = (up @ down.T / 200).view_as(weight)
        if bias:
            deltas[f"{name}.bias"] = torch.randn(len(weight), generator=generator) / 10
    spelled = {key.replace(".weight", ".diff").replace(".bias", ".diff_b"): value for key, value in deltas.items()}
    save_file({prefix + key: value for key, value in spelled.items()}, path)
    return deltas


def exported(model, request, out):
    graft = loragraft.attach(model, loragraft.Settings(mode="exact", capture=False))
    graft.apply(request)
    assert all(layer.exact for layer in graft.export(out).layers)
    return graft


def unet_layers(module):
    return [name for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]


@pytest.mark.parametrize("case", ["stack", "top proj_out alone", "biases"])
@torch.no_grad()
def test_diffusers_flux_pipeline(case, tmp_path, out):
    ours, theirs = flux_pipeline(), flux_pipeline()
    a, b, c = (tmp_path / f"{name}.safetensors" for name in "abc")
    write_diffs(c, ours.text_encoder, linears(ours.text_encoder), "text_encoder.")
    if case == "stack":
        write_lokr(a, ours.transformer, linears(ours.transformer, "attn"), size=0.1)
        write_lora(b, ours.transformer, linears(ours.transformer), size=0.1)
    else:
        write_lora(a, ours.transformer, ["proj_out"], size=0.1)
        write_diffs(b, ours.transformer, ["transformer_blocks.0.attn.to_k"], "", bias=case == "biases")

    def outputs(pipeline):
        return run_flux(pipeline.transformer), pipeline.text_encoder(TOKENS).last_hidden_state

    base = outputs(ours)
    graft = exported(ours, {a: 0.8, b: -0.5, c: 0.6}, out)
    hosted = outputs(ours)
    theirs.load_lora_weights(out.parent, weight_name=out.name)
    graft.apply({out: 1})
    for pipeline in (theirs, ours):
        for found, expected, before in zip(outputs(pipeline), hosted, base, strict=True):
            assert error(found - before, expected - before) < 1e-3


@torch.no_grad()
def test_a_bare_transformers_export_loads_in_a_pipeline_even_without_its_metadata(tmp_path, out):
    model, theirs = tiny_flux(None), flux_pipeline()
    write_diffs(tmp_path / "a.safetensors", model, linears(model, "blocks"), "")
    base = run_flux(model)
    exported(model, {tmp_path / "a.safetensors": 1}, out)
    theirs.load_lora_weights(load_file(out))
    assert error(run_flux(theirs.transformer) - base, run_flux(model) - base) < 1e-3


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_diffusers_unet_pipeline(bias, tmp_path, out):
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    model, scheduler = unet(), DDIMScheduler(steps_offset=1, clip_sample=False)
    theirs = StableDiffusionPipeline(None, clip(), None, unet(), scheduler, None, None, requires_safety_checker=False)
    write_diffs(tmp_path / "a.safetensors", model, unet_layers(model), "", bias)
    inputs = torch.randn(1, 4, 8, 8), 500, torch.randn(1, 5, 32)
    base = model(*inputs).sample
    graft = exported(model, {tmp_path / "a.safetensors": 0.5}, out)
    hosted = model(*inputs).sample
    theirs.load_lora_weights(out.parent, weight_name=out.name)
    graft.apply({out: 1})
    for found in (theirs.unet, model):
        assert error(found(*inputs).sample - base, hosted - base) < 1e-3


@torch.no_grad()
def test_a_lora_in_kohyas_keys_reaches_diffusers_without_a_model(tmp_path, out):
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    model, encoder, scheduler = unet(), clip(), DDIMScheduler(steps_offset=1, clip_sample=False)
    theirs = StableDiffusionPipeline(None, encoder, None, model, scheduler, None, None, requires_safety_checker=False)
    tensors, expected = {}, copy.deepcopy([model, encoder])
    for prefix, module in zip(("lora_unet_", "lora_te_text_model_"), expected, strict=True):
        for name in unet_layers(module):
            weight, stem = module.get_submodule(name).weight, prefix + name.removeprefix("text_model.")
            up, down = torch.randn(len(weight), 2) / 10, torch.randn(2, *weight.shape[1:]) / 10
            weight += (up @ down.flatten(1)).view_as(weight) / 2
            roles = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(1.0)}
            tensors |= {f"{stem.replace('.', '_')}.{role}": value for role, value in roles.items()}
    save_file(tensors, tmp_path / "a.safetensors")
    resize(tmp_path / "a.safetensors", Output(out, rank=2, reader="diffusers"))
    theirs.load_lora_weights(out.parent, weight_name=out.name)
    inputs = torch.randn(1, 4, 8, 8), 500, torch.randn(1, 5, 32)
    assert error(model(*inputs).sample, expected[0](*inputs).sample) < 1e-4
    assert error(encoder(TOKENS).last_hidden_state, expected[1](TOKENS).last_hidden_state) < 1e-4


def checkout(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no checkout")
    return Path(os.environ[variable])


@pytest.fixture
def comfy(monkeypatch):
    monkeypatch.syspath_prepend(checkout("COMFYUI_DIR"))
    clip()  # transformers looks for torchvision, and must not find a mock
    with monkeypatch.context() as mocks:  # imported on the way, and not used for a LoRA
        for name in ("torchsde", "torchvision", "torchvision.ops", "torchaudio"):
            mocks.setitem(sys.modules, name, MagicMock())
        importlib.import_module("comfy.cli_args").args.cpu = True
        importlib.import_module("comfy.lora")
    return sys.modules["comfy"]


def patched_by_comfy(comfy, path, key_map, shapes):
    """The change of each of ComfyUI's weights. Every tensor of the file must find a place."""
    tensors = load_file(path)
    patches = comfy.lora.load_lora(tensors, key_map)
    assert len(patches) == sum(1 if ".diff" in key else 0.5 for key in tensors)
    changes = {key: torch.zeros(shape) for key, shape in shapes.items()}
    for target, patch in patches.items():
        key, offset, function = (*target, None)[:3] if isinstance(target, tuple) else (target, None, None)
        changes[key] = comfy.lora.calculate_weight([(1.0, patch, 1.0, offset, function)], changes[key], key)
    return changes


def comfy_model(kind, config, shapes):
    model = object.__new__(kind)
    vars(model).update(state_dict=lambda: shapes, model_config=types.SimpleNamespace(unet_config=config))
    return model


def test_comfyui_flux_and_clip(comfy, tmp_path, out):
    pipeline = flux_pipeline()
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    deltas = write_diffs(a, pipeline.transformer, linears(pipeline.transformer), "transformer.")
    text = write_diffs(b, pipeline.text_encoder, linears(pipeline.text_encoder), "text_encoder.")
    exported(pipeline, {a: 1, b: 1}, out)

    config = {"depth": 2, "depth_single_blocks": 2, "hidden_size": 128}
    expected = {}
    for key, target in comfy.utils.flux_to_diffusers(config, "diffusion_model.").items():
        name, offset, function = (*target, None)[:3] if isinstance(target, tuple) else (target, None, None)
        if key in deltas:
            expected.setdefault(name, []).append((offset or (0, 0), (function or torch.clone)(deltas[key])))
    expected = {
        name: torch.cat([rows for _, rows in sorted(parts, key=lambda p: p[0])]) for name, parts in expected.items()
    }
    key_map = comfy.lora.model_lora_keys_unet(comfy_model(comfy.model_base.Flux, config, expected), {})
    text = {"clip_l.transformer.text_model." + key.removeprefix("text_model."): value for key, value in text.items()}
    comfy.lora.model_lora_keys_clip(types.SimpleNamespace(state_dict=lambda: text), key_map)
    expected |= text
    for key, found in patched_by_comfy(comfy, out, key_map, {k: v.shape for k, v in expected.items()}).items():
        assert error(found, expected[key]) < 1e-4


def test_comfyui_takes_all_of_an_extraction(comfy, tmp_path, out):
    base, tuned, changes = flux_pipeline(), flux_pipeline(), {}
    for part in ("transformer", "text_encoder"):
        for key, weight in getattr(tuned, part).state_dict().items():
            if "embeddings" not in key:
                changes[part, key] = (torch.randn(len(weight), 1) * torch.randn(weight[0].numel())).view_as(weight) / 50
                weight += changes[part, key]
        getattr(base, part).save_pretrained(tmp_path / "base" / part)
        getattr(tuned, part).save_pretrained(tmp_path / "tuned" / part)
    assert not extract(tmp_path / "base", tmp_path / "tuned", Output(out, rank=4)).skipped

    config, parts = {"depth": 2, "depth_single_blocks": 2, "hidden_size": 128}, {}
    names = comfy.utils.flux_to_diffusers(config, "diffusion_model.")
    for (part, key), change in changes.items():
        clip_name = "clip_l.transformer.text_model." + key.removeprefix("text_model.")
        target = names[key] if part == "transformer" else clip_name
        name, offset, function = (*target, None)[:3] if isinstance(target, tuple) else (target, None, None)
        parts.setdefault(name, {})[offset or ()] = (function or torch.clone)(change)
    expected = {name: torch.cat([rows[offset] for offset in sorted(rows)]) for name, rows in parts.items()}
    key_map = comfy.lora.model_lora_keys_unet(comfy_model(comfy.model_base.Flux, config, expected), {})
    comfy.lora.model_lora_keys_clip(types.SimpleNamespace(state_dict=lambda: expected), key_map)
    for key, found in patched_by_comfy(comfy, out, key_map, {k: v.shape for k, v in expected.items()}).items():
        assert error(found, expected[key]) < 1e-3, key


def test_comfyui_unet(comfy, tmp_path, out):
    model = unet()
    deltas = write_diffs(tmp_path / "a.safetensors", model, unet_layers(model), "")
    exported(model, {tmp_path / "a.safetensors": 1}, out)
    config = {"num_res_blocks": [1, 1], "channel_mult": [1, 2], "transformer_depth_middle": 1}
    config |= {"transformer_depth": [1, 0], "transformer_depth_output": [1, 1, 0, 0]}
    names = comfy.utils.unet_to_diffusers(config)
    expected = {f"diffusion_model.{names[key]}": value for key, value in deltas.items()}
    key_map = comfy.lora.model_lora_keys_unet(comfy_model(comfy.model_base.BaseModel, config, expected), {})
    for key, found in patched_by_comfy(comfy, out, key_map, {k: v.shape for k, v in expected.items()}).items():
        assert error(found, expected[key]) < 1e-4


@pytest.fixture
def nunchaku(monkeypatch):
    """Its converter, without the package's `__init__`, which needs its CUDA extension."""
    package = types.ModuleType("nunchaku")
    package.__path__ = [str(checkout("NUNCHAKU_DIR") / "nunchaku")]
    before = set(sys.modules)
    monkeypatch.setitem(sys.modules, "nunchaku", package)
    yield importlib.import_module("nunchaku.lora.flux.nunchaku_converter")
    for name in set(sys.modules) - before:
        if name.startswith("nunchaku."):
            del sys.modules[name]


@pytest.mark.parametrize("bias", [False, True])
def test_nunchaku_converts_layers_whose_neighbours_are_unchanged(bias, nunchaku, tmp_path, out):
    model, double, single = tiny_flux(None), "transformer_blocks.0.", "single_transformer_blocks.1."
    names = [double + "attn.to_q", double + "ff.net.0.proj", single + "proj_out"]
    deltas = write_diffs(tmp_path / "a.safetensors", model, names, "", bias)
    exported(model, {tmp_path / "a.safetensors": 1}, out)
    widths = {double + "qkv_proj": 128, single + "out_proj": 128, single + "mlp_fc2": 512}
    base = {f"{name}.qweight": torch.zeros(128, width // 2) for name, width in widths.items()}
    converted = nunchaku.to_nunchaku(str(out), base, torch.bfloat16)

    def change(name):
        up, down = (nunchaku.unpack_lowrank_weight(converted[f"{name}.lora_{s}"], s == "down") for s in ("up", "down"))
        return up.float() @ down.float()

    query, mlp, projection = (deltas[f"{name}.weight"] for name in names)
    assert error(change(double + "qkv_proj"), torch.cat([query, torch.zeros(256, 128)])) < 1e-2
    assert error(change(double + "mlp_fc1"), mlp) < 1e-2
    assert error(torch.cat([change(single + "out_proj"), change(single + "mlp_fc2")], 1), projection) < 1e-2
