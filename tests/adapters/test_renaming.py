"""Names that need more than a table: fused layers of unknown models, norms, and other versions' block numbers."""

import pytest
import torch
from torch import nn

from tests.adapters.helpers import assert_changes, attach, hollow_file, lora_shapes, noise, on_meta, pair, save
from tests.support import oracles


@pytest.mark.parametrize("spelling", ["proj.{}", "attn.{}_proj"])
def test_a_fused_name_is_split_on_a_model_without_a_table(spelling, tmp_path):
    fused, *parts = (f"layers.0.{spelling}".format(word) for word in ("qkv", "q", "k", "v"))
    tensors, delta = pair(fused, 384)
    split = oracles.tree({name: nn.Linear(128, 128) for name in parts})
    assert_changes(split, {save(tmp_path, tensors): 1.0}, dict(zip(parts, delta.chunk(3), strict=True)))
    tensors, delta = pair(parts[1])
    expected = {fused: nn.functional.pad(delta, (0, 0, 128, 128))}
    assert_changes(oracles.tree({fused: nn.Linear(128, 384)}), {save(tmp_path, tensors): 1.0}, expected)


@pytest.mark.parametrize(
    ("weight", "bias", "replaces"),
    [
        ("block.norm.w_norm", "block.norm.b_norm", False),
        ("block.norm.diff", "block.norm.diff_bias", False),
        ("block.norm.diff.weight", "block.norm.diff.bias", False),
        ("diffusion_model.block.norm.weight.diff", "diffusion_model.block.norm.bias.diff", False),
        ("block.norm.scale.diff", "block.norm.scale.diff_b", False),
        ("block.norm.gamma.diff", "block.norm.beta.diff", False),
        ("lora_unet_block_norm_weight.diff", "lora_unet_block_norm_bias.diff", False),
        ("lora_unet_block_norm_scale.diff", "lora_unet_block_norm.diff_b", False),
        ("block.norm.set_weight", "block.norm.bias.set_weight", True),
        ("block.norm.set_weight", "block.norm.set_bias", True),
        ("block.norm.gamma", "block.norm.beta", True),
        ("block.norm.modules_to_save.default.weight", "block.norm.modules_to_save.default.bias", True),
        (
            "base_model.model.block.norm.ln_tuning_layers.weight",
            "base_model.model.block.norm.ln_tuning_layers.bias",
            True,
        ),
    ],
)
@torch.no_grad()
def test_every_spelling_of_a_norms_change(weight, bias, replaces, tmp_path):
    model, x, (gain, shift) = oracles.tree({"block.norm": nn.LayerNorm(8)}), noise(3, 8), noise(2, 8)
    with attach(model) as graft:
        assert graft.apply({save(tmp_path, {weight: gain, bias: shift}): 1.0}).skipped == []
        expected = nn.functional.layer_norm(x, (8,), gain if replaces else 1 + gain, shift)
        torch.testing.assert_close(model.block.norm(x), expected)


@pytest.mark.parametrize(("beside", "norm"), [("attn1.out_proj", "norm2"), ("attn1.to_out.0", "norm3")])
def test_hunyuan_dits_exchanged_norms_follow_the_files_naming(beside, norm, tmp_path):
    model = on_meta("HunyuanDiT2DModel", num_layers=1, sample_size=8, patch_size=2, in_channels=4)
    shapes = lora_shapes({f"blocks.0.{beside}": (1408, 1408)}) | {"diffusion_model.blocks.0.norm3.diff": (1408,)}
    with attach(model) as graft:
        names = {layer.name for layer in graft.inspect(hollow_file(tmp_path, shapes)).layers}
    assert names == {"blocks.0.attn1.to_out.0", f"blocks.0.{norm}"}


def placed(blocks, depth, folder):
    """Where each of a file's blocks goes on an Anima of this depth. A block is told by its rank."""
    shapes = {}
    for index in blocks:
        module = f"lora_unet_blocks_{index}_self_attn_q_proj"
        shapes |= {f"{module}.lora_down.weight": (index + 1, 128), f"{module}.lora_up.weight": (128, index + 1)}
    with attach(on_meta("CosmosTransformer3DModel", num_layers=depth, num_attention_heads=1)) as graft:
        report = graft.inspect(hollow_file(folder, shapes))
    return {layer.rank - 1: int(layer.name.split(".")[1]) for layer in report.layers}, report


def test_a_file_for_the_first_anima_goes_to_the_blocks_that_the_deeper_ones_inherited(tmp_path):
    places, report = placed(range(28), 40, tmp_path)
    assert [places[index] for index in (0, 2, 14, 27)] == [0, 3, 20, 39]  # the published examples
    assert len(set(places.values())) == 28 and report.warnings == []
    deepest, _ = placed(range(28), 52, tmp_path)
    second_step, _ = placed(range(40), 52, tmp_path)
    assert deepest == {index: second_step[place] for index, place in places.items()}
    assert [second_step[index] for index in (2, 3, 39)] == [2, 4, 51]


def test_and_back_without_the_added_blocks(tmp_path):
    places, report = placed(range(40), 28, tmp_path)
    assert [places[index] for index in (0, 3, 20, 39)] == [0, 2, 14, 27]
    assert len(report.skipped) == 2 * 12 and "added in a deeper version" in report.skipped[0].reason


@pytest.mark.parametrize(
    ("blocks", "last", "said"),
    [((3, 39), 39, None), ((3, 36), 36, None), ((3, 27), 39, "moved to their places"), ((3, 9), 9, "may be for")],
)
def test_a_file_with_only_some_blocks_is_judged_by_its_last(blocks, last, said, tmp_path):
    places, report = placed(blocks, 40, tmp_path)
    assert places[blocks[-1]] == last
    assert [said in each for each in report.warnings] == [True] * bool(said)
