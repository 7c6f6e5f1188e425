"""What tags mean for a model: strengths, schedules, experts and block weights."""

import math
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loragraft import AdapterError, Use
from loragraft.errors import printable
from loragraft.prompts.blocks import Blocks
from loragraft.prompts.request import ResolvedTag, TagContext, TagRequest
from loragraft.prompts.tags import parse_tag, split_prompt

FLUX = Blocks.of(
    ["x_embedder", *(f"transformer_blocks.{n}.attn.to_q" for n in range(19))]
    + [f"single_transformer_blocks.{n}.proj_out" for n in range(38)]
)
EXPERTS = {"high": "transformer", "low": "transformer_2"}


def read(text, **context):
    usual = {"steps": 12, "components": ("transformer", "text_encoder"), "blocks": FLUX}
    return ResolvedTag(parse_tag(text.split(":")), TagContext(**usual | context))


def unet(levels):
    from diffusers import UNet2DConditionModel

    with torch.device("meta"):
        model = UNet2DConditionModel(
            block_out_channels=[32] * levels,
            down_block_types=["CrossAttnDownBlock2D"] * levels,
            up_block_types=["CrossAttnUpBlock2D"] * levels,
        )
    return Blocks.of(name for name, module in model.named_modules() if hasattr(module, "weight"))


def muted(strengths):
    return {path for path, strength in strengths.items() if strength == 0}


def test_strengths_reach_the_denoiser_and_the_text_encoders():
    assert read("a:0.8").use() == Use(0.8, 0.8)
    assert read("a:-2:te=0.5:unet=0.25:dyn=8").use() == Use(0.25, 0.5, max_rank=8)
    assert read("a:0.8", text_encoders=False).use() == Use(0.8, 0.0)
    assert read("a:0.8:module=text_encoder").use() == Use(0.0, 0.8)
    assert read("a:0").idle and not read("a:0").warnings


def test_a_schedule_moves_the_denoiser_and_gives_the_text_encoders_its_start():
    rising = read("a:0@0,1@1")
    assert not rising.idle and rising.use().strength == 1
    assert [rising.use(step).strength for step in (0, 5, 10, 11)] == [0, 0.5, 1, 1]
    assert rising.use(1, steps=4).strength == 0.5
    assert read("a:te=1:unet=1@2;3@4").use(3) == Use(2.0, 1.0)
    assert {read("a:1@0,0@1").use(step).text_encoder for step in range(12)} == {1}


@pytest.mark.parametrize(
    ("text", "component"),
    [
        ("a:1", "transformer"),
        ("a:1:low", "transformer_2"),
        ("a_low:1", "transformer_2"),
        ("a_high:1:LOW", "transformer_2"),
        ("a_low:1:module=Transformer", "transformer"),
    ],
)
def test_module_outranks_a_word_and_a_word_the_name(text, component):
    assert read(text, components=tuple(EXPERTS.values()), experts=EXPERTS).use().component == component


def test_a_tag_without_an_expert_goes_to_the_one_that_is_loaded():
    assert read("a:1", components=("transformer_2",), experts=EXPERTS).use().component == "transformer_2"


def test_a_file_named_twice_is_requested_twice_and_an_idle_one_is_not_looked_up():
    _, tags = split_prompt("<lora:a:0.25><lora:missing:0><lora:a:0.5>")
    request = TagRequest(tags, TagContext(4, ("transformer",), FLUX), lambda names: [f"{name}.pt" for name in names])
    uses = [(Path(path), use.strength) for path, use in request.uses().items()]
    assert uses == [(Path("a.pt"), 0.25), (Path("a.pt"), 0.5)]


def test_a_tag_for_an_expert_that_is_not_loaded_is_left_out():
    tag = read("a:1:low", experts=EXPERTS)
    assert tag.idle and "not loaded" in tag.warnings[0]
    assert read("my_lowpoly:1").use() == Use(1.0, 1.0)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a:strong", "ignored strong"),
        ("a:1:0.5", "ignored 0.5"),
        ("a:1:start=3", "ignored start="),
        ("a:1:high", "one denoiser"),
        ("a:1:lbw=1,2,3", "1 or 58 numbers"),
        ("a:1:lbw=nan", "lbw is ignored"),
        ("a:1:te=0", "unless unet= is given"),
    ],
)
def test_nothing_is_ignored_silently(text, said):
    (warning,) = read(text).warnings
    assert said in warning


def test_a_transformers_sides_are_its_thirds():
    assert muted(read("a:1:mid=0").use().blocks) == {f"single_transformer_blocks.{n}" for n in range(19)}
    assert muted(read("a:1:lbw=double").use().blocks) == {f"single_transformer_blocks.{n}" for n in range(38)}
    assert read("a:1:lbw=NONE").use().text_encoder == 1


def test_blocks_under_their_original_names_take_the_same_slots():
    flux = Blocks.of(["img_in", "single_blocks.0.linear1", "double_blocks.1.img_mlp.0", "double_blocks.0.img_mlp.0"])
    assert flux.slots == {"double_blocks.0": 1, "double_blocks.1": 2, "single_blocks.0": 3}
    assert flux.vector("SINGLE", {}) == [1, 0, 0, 1]
    sdxl = Blocks.of([f"{side}_blocks.{index}.0.conv" for side in ("input", "output") for index in range(9)])
    assert [sdxl.slots[path] for path in ("input_blocks.0", "middle_block", "output_blocks.0", "out")] == [
        1,
        10,
        11,
        19,
    ]
    assert sdxl.vector(",".join("0" * 12), {}).count(0) == 12


def test_a_preset_is_stretched_and_keeps_base():
    blocks = read("a:2:lbw=ramp", presets={"RAMP": [0, *range(25)]}).use().blocks
    assert [blocks[path] for path in ("*", "transformer_blocks.0", "single_transformer_blocks.9")] == [2, 0, 24]


@pytest.mark.parametrize(("levels", "slots", "short", "first"), [(4, 26, 17, "0"), (3, 20, 12, "1")])
def test_unet_slots_follow_the_original_numbering(levels, slots, short, first):
    blocks = unet(levels)
    assert 1 + len(blocks.sides) == slots
    # input_blocks.0, .3 and .4; middle_block; output_blocks.2 and the last
    paths = ["conv_in", "down_blocks.0.downsamplers", "down_blocks.1.attentions.0", "mid_block"]
    paths += ["up_blocks.0.upsamplers", f"up_blocks.{levels - 1}.resnets.2"]
    assert [blocks.slots[path] for path in paths] == [1, 4, 5, slots // 2, slots // 2 + 3, slots - 1]
    use = read("a:1:lbw=0.5,0" + ",1" * (short - 2), blocks=blocks).use()
    assert muted(use.blocks) == {f"down_blocks.{first}.{kind}.0" for kind in ("resnets", "attentions")}
    assert use.text_encoder == use.blocks["*"] == 0.5
    assert all(re.match("up_|conv_(norm_)?out", path) for path in muted(read("a:1:out=0", blocks=blocks).use().blocks))


NUMBERS = st.one_of(st.floats().map(repr), st.integers(-3, 3).map(str), st.sampled_from(["", "1e999", "1_0", "٣"]))
POINTS = st.tuples(NUMBERS, st.sampled_from("@~"), NUMBERS).map("".join)
VALUES = st.one_of(NUMBERS, st.lists(POINTS | NUMBERS, max_size=4).map(",".join), st.text(max_size=6))
KEYS = st.sampled_from(["", "", "te=", "unet=", "in=", "mid=", "out=", "dyn=", "lbw=", "module=", "high", "="])


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.text(max_size=8), st.lists(st.tuples(KEYS, VALUES).map("".join), max_size=4), st.integers(1, 6))
def test_any_tag_is_refused_by_name_or_finite_at_every_step(name, items, steps):
    text = ":".join([name, *items])
    try:
        tag = read(text, steps=steps)
    except AdapterError as error:
        assert printable(text) in str(error)
        return
    for use in map(tag.use, range(steps)):
        assert all(map(math.isfinite, (use.strength, use.text_encoder)))
        assert not any(map(math.isnan, (use.blocks or {}).values()))


@pytest.mark.parametrize("rank", [0, -2])
def test_an_impossible_rank_is_refused_in_the_tags_own_words(rank):
    with pytest.raises(AdapterError, match=f"<lora:a:dyn={rank}>: dyn= .* 1 or more"):
        read(f"a:dyn={rank}")
