"""Extraction, judged by the fine-tuned model's own output."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import loragraft
from loragraft import AdapterError, Settings
from loragraft.convert.conversion import Output
from loragraft.convert.extract import extract
from tests.convert.support import FUSED
from tests.convert.test_loaders import TOKENS, clip, unet
from tests.demo.test_single_file import write_gguf
from tests.support.models import error, run_flux, tiny_flux

Q = "transformer_blocks.0.attn.to_q"


@pytest.fixture
def model():
    return tiny_flux(None)


@torch.no_grad()
def fine_tuned(model):
    """Every matrix moves in three directions, and every norm and bias a little."""
    tuned, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in tuned.parameters():
        up, down = (torch.randn(n, 3, generator=generator) for n in (len(weight), weight[0].numel()))
        weight += (up @ down.T).view_as(weight) / (500 if weight.dim() > 1 else 50)
    return tuned


def saved(weights, path):
    save_file({key: value.contiguous() for key, value in weights.items()}, path)
    return path


def with_fused_layers(weights):
    """Some layers as the original code has them, under a single file's prefix."""
    weights = dict(weights)
    for name, parts in FUSED.items():
        for role in ("weight", "bias"):
            weights[f"{name}.{role}"] = torch.cat([weights.pop(f"{part}.{role}") for part in parts])
    weights["final_layer.adaLN_modulation.1.weight"] = weights.pop("norm_out.linear.weight").roll(128, 0)
    weights["final_layer.adaLN_modulation.1.bias"] = weights.pop("norm_out.linear.bias").roll(128, 0)
    weights["double_blocks.0.img_attn.norm.key_norm.scale"] = weights.pop("transformer_blocks.0.attn.norm_k.weight")
    return {f"model.diffusion_model.{key}": value for key, value in weights.items()}


@pytest.mark.parametrize("forms", ["folders", "fused base", "fused fine-tune"])
def test_the_lora_turns_the_base_into_the_fine_tune(forms, model, tmp_path, out):
    tuned, paths = fine_tuned(model), [tmp_path / "base", tmp_path / "tuned"]
    model.save_pretrained(paths[0], max_shard_size="2MB")
    tuned.save_pretrained(paths[1])
    if forms != "folders":
        index = forms == "fused fine-tune"
        paths[index] = saved(with_fused_layers((model, tuned)[index].state_dict()), tmp_path / "one.safetensors")
    report = extract(*paths, Output(out, keep=0.99999))
    assert not report.skipped and not report.warnings
    assert {layer.rank for layer in report.layers} == {1, 3, 9, 12}  # norms, and layers of one, three and four parts
    base, hosted = run_flux(model), loragraft.attach(model, Settings(capture=False)).apply({out: 1})
    assert not hosted.skipped and error(run_flux(model) - base, run_flux(tuned) - base) < 1e-3


@torch.no_grad()
def test_a_text_encoder_is_extracted_and_what_did_not_change_is_not(model, tmp_path, out):
    encoder = clip()
    tuned = fine_tuned(encoder)
    tuned.get_input_embeddings().weight.data.copy_(encoder.get_input_embeddings().weight)
    for folder, text_encoder, dtype in (("base", encoder, torch.float32), ("tuned", tuned, torch.bfloat16)):
        text_encoder.save_pretrained(tmp_path / folder / "text_encoder")
        tiny_flux(None, dtype=dtype).save_pretrained(tmp_path / folder / "transformer")
    report = extract(tmp_path / "base", tmp_path / "tuned", Output(out, rank=3, dtype=torch.float32))
    assert {layer.component for layer in report.layers} == {"text_encoder"}
    (skipped,) = report.skipped
    assert "position_embedding" in skipped.key and "embedding" in skipped.reason
    encoder.load_state_dict({k: v for k, v in tuned.state_dict().items() if "position_emb" in k}, strict=False)
    pipeline = type("Pipeline", (), {})()
    vars(pipeline).update(transformer=model, text_encoder=encoder)
    assert not loragraft.attach(pipeline, Settings(capture=False)).apply({out: 1}).skipped
    assert error(encoder(TOKENS).last_hidden_state, tuned(TOKENS).last_hidden_state) < 1e-4


@pytest.mark.parametrize(
    ("reader", "left_out"),
    [("diffusers", {"norm"}), ("kohya", {"norm", "bias", "outside"}), ("sdnext", {"norm", "bias"})],
)
def test_what_a_reader_cannot_take_is_named(reader, left_out, model, tmp_path, out):
    base = saved(model.state_dict(), tmp_path / "base.safetensors")
    tuned = saved(fine_tuned(model).state_dict(), tmp_path / "tuned.safetensors")
    report = extract(base, tuned, Output(out, rank=3, reader=reader))
    assert {word for word in ("norm", "bias", "outside") for each in report.skipped if word in each.reason} == left_out
    assert "not in the file" in report.warnings[0] and not any(".diff" in key for key in load_file(out))


def test_sdnext_gets_a_unets_norms_without_their_biases(tmp_path, out):
    model = unet()
    model.save_pretrained(tmp_path / "base")
    fine_tuned(model).save_pretrained(tmp_path / "tuned")
    extract(tmp_path / "base", tmp_path / "tuned", Output(out, rank=3, reader="sdnext"))
    assert {key.rpartition(".")[2] for key in load_file(out) if ".diff" in key} == {"diff"}


@pytest.mark.parametrize("storage", ["Q8_0", "float8_e4m3fn"])
def test_a_rounded_checkpoint_is_read_with_a_warning(storage, model, tmp_path, out):
    weights, change = model.state_dict(), torch.ones(128, 128) / 100
    tuned = saved(weights | {f"{Q}.weight": weights[f"{Q}.weight"] + change}, tmp_path / "tuned.safetensors")
    if storage == "Q8_0":
        write_gguf(base := tmp_path / "base.gguf", weights)
    else:
        scaled = {f"{Q}.weight": (weights[f"{Q}.weight"] * 64).to(torch.float8_e4m3fn)}
        base = saved(weights | scaled | {f"{Q}.scale_weight": torch.tensor(1 / 64)}, tmp_path / "base.safetensors")
    report, file = extract(base, tuned, Output(out, rank=1, reader="diffusers")), load_file(out)
    assert any(f"stored as {storage}" in warning for warning in report.warnings)
    assert error(file[f"transformer.{Q}.lora_B.weight"] @ file[f"transformer.{Q}.lora_A.weight"], change) < 0.03


def test_refusals_and_doubts(model, tmp_path, out):
    weights, other = model.state_dict(), tmp_path / "other.safetensors"
    base = saved(weights, tmp_path / "base.safetensors")
    cases = {
        "nothing changes": weights,
        "no fine-tune of 'base.safetensors'": tiny_flux(None, config={"num_attention_heads": 2}).state_dict(),
        "NaN": weights | {f"{Q}.weight": torch.full((128, 128), torch.nan)},
        "is quantized": tiny_flux("uint4").state_dict(),
        "an adapter": {f"{Q}.lora_A.weight": torch.ones(2, 128)},
    }
    for message, tensors in cases.items():
        with pytest.raises(AdapterError, match=message):
            extract(base, saved(tensors, other), Output(out, rank=2))
    assert not out.exists()
    report = extract(base, saved(tiny_flux(None, seed=1).state_dict(), other), Output(out, rank=2))
    assert "too much to be its fine-tune" in report.warnings[0]
