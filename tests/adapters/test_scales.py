"""A scale that a file states is applied, or the user is told."""

import json

import pytest
import torch
from diffusers.loaders.lora_pipeline import MiniMaxH3LoraLoaderMixin
from torch import nn

from loragraft import adapters
from tests.adapters.helpers import assert_changes, pair, save
from tests.support import oracles

Q = "transformer_blocks.0.attn.to_q"
OUT = "transformer_blocks.0.attn.to_out.0"


def minimax():
    model = type("MiniMaxH3Transformer3DModel", (nn.Module,), {})()
    model.transformer_blocks = oracles.tree({OUT: nn.Linear(128, 128)}).transformer_blocks
    return model


def test_minimaxs_header_alpha_is_applied_as_diffusers_applies_it(tmp_path):
    tensors, delta = pair("diffusion_model.blocks.0.attn.out_proj", rank=128)
    path = save(tmp_path, tensors, alpha="8")
    _, config = MiniMaxH3LoraLoaderMixin.lora_state_dict(str(path), return_lora_metadata=True)
    scale = config["transformer.lora_alpha"] / config["transformer.r"]
    assert scale == 8 / 128
    assert assert_changes(minimax(), {path: 1.0}, {OUT: scale * delta}).warnings == []


def test_its_alpha_tensors_still_win(tmp_path):
    tensors, delta = pair("blocks.0.attn.out_proj")
    path = save(tmp_path, tensors | {"blocks.0.attn.out_proj.alpha": 2.0}, alpha="8")
    (warning,) = assert_changes(minimax(), {path: 1.0}, {OUT: delta / 2}).warnings
    assert "alpha is 8, but its alpha tensors, which count, say 2" in warning


def config(**fields):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{name}": value for name, value in fields.items()})}


@pytest.mark.parametrize(
    ("metadata", "alpha", "scale", "said"),
    [
        ({"alpha": "8"}, None, 1, "alpha is 8 and its rank is 4; that alpha is not applied: if it is meant, multiply"),
        ({"lora_scale": "0.5"}, None, 1, "lora_scale is 0.5, which is not applied"),
        ({"ss_network_args": '{"rs_lora": "True"}'}, None, 1, "says that it is an rsLoRA"),
        ({"ss_network_alpha": "1"}, 2.0, 0.5, "ss_network_alpha is 1, but its alpha tensors"),
        ({"ss_network_alpha": "2"}, 2.0, 0.5, None),
        ({"ss_network_alpha": "1", "ss_network_args": '{"rs_lora": "True"}'}, 2.0, 0.5, None),
        (config(r=4, lora_alpha=16), 2.0, 0.5, "the alpha 16, but its tensor, which counts, says 2"),
        (config(r=4, lora_alpha="?"), 2.0, 0.5, "can't be checked"),
        (config(r=8, lora_alpha=16), None, 4, "the rank 8, but it has 4"),
        (config(r=4, lora_alpha=16), None, 4, None),
        (config(r=4, lora_alpha=16, use_rslora="false", use_qalora="False"), None, 4, None),
        (config(r=4, lora_alpha=16, use_rslora="True"), None, 8, None),
        ({"lora_adapter_metadata": '{"dit.lora_alpha": 16}'}, None, 1, "none for some of its layers"),
        (config(r=4, lora_alpha=16) | {"lora_alpha": "2"}, None, 4, "lora_alpha is 2, but its config"),
    ],
)
def test_a_scale_that_is_not_applied_is_said(metadata, alpha, scale, said, flux, tmp_path):
    tensors, delta = pair(f"transformer.{Q}")
    tensors |= {} if alpha is None else {f"transformer.{Q}.alpha": torch.tensor(alpha)}
    warnings = assert_changes(flux, {save(tmp_path, tensors, **metadata): 1.0}, {Q: scale * delta}).warnings
    assert [said in each for each in warnings] == [True] * bool(said), warnings


@pytest.mark.parametrize(("rank", "warnings"), [(4, 1), (16, 0)])
def test_a_config_beside_another_writers_file_is_mentioned_if_its_rank_fits(rank, warnings, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 64}))
    assert len(adapters.describe(save(tmp_path, pair(f"diffusion_model.{Q}")[0])).warnings) == warnings
