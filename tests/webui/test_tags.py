"""Tags and block weights, without a server. The parser is the stand-in's; test_requests.py has SD.Next's own."""

import math
import re
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loragraft import AdapterError, Use
from loragraft.prompts.blocks import Blocks
from loragraft.prompts.tags import Context, Tag
from tests.webui.harness import HERE

FLUX = Blocks.of(
    ["x_embedder", *(f"transformer_blocks.{n}.attn.to_q" for n in range(19))]
    + [f"single_transformer_blocks.{n}.proj_out" for n in range(38)]
)
EXPERTS = ("transformer", "transformer_2", "text_encoder")


@pytest.fixture(scope="module")
def read():
    host = mock.MagicMock()
    host.shared.opts = SimpleNamespace(extra_networks_default_multiplier=1.0, standin_release="july")
    with mock.patch.dict(sys.modules, dict.fromkeys(("modules", "modules.lora", "modules.logger"), host)):
        parse = runpy.run_path(str(HERE / "standin/modules/lora/extra_networks_lora.py"))["parse"]
        params = runpy.run_path(str(HERE / "standin/modules/extra_networks.py"))["ExtraNetworkParams"]

    def read(text, **context):
        usual = {"steps": 12, "components": ("transformer", "text_encoder"), "blocks": FLUX}
        parser = lambda tag, step, steps: parse(SimpleNamespace(steps=steps), [tag], step)  # noqa: E731
        return Tag(params(text.split(":")), Context(parser, **usual | context))

    return read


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


def test_strengths(read):
    assert read("a:0.8").use() == Use(0.8, 0.8)
    assert read("a:-2:te=0.5:unet=0.25:dyn=8").use() == Use(0.25, 0.5, max_rank=8)
    assert read("a:0.8", text_encoders=False).use() == Use(0.8, 0.0)
    assert read("a:0.8:module=text_encoder").use() == Use(0.0, 0.8)
    assert read("a:0").idle and not read("a:0").warnings


def test_schedules(read):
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
def test_two_experts(read, text, component):
    assert read(text, components=EXPERTS, has_experts=True).use().component == component


def test_an_expert_that_is_not_loaded(read):
    tag = read("a:1:low", has_experts=True)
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
def test_nothing_is_ignored_silently(read, text, said):
    (warning,) = read(text).warnings
    assert said in warning


def test_a_transformers_sides_are_its_thirds(read):
    assert muted(read("a:1:mid=0").use().blocks) == {f"single_transformer_blocks.{n}" for n in range(19)}
    assert muted(read("a:1:lbw=double").use().blocks) == {f"single_transformer_blocks.{n}" for n in range(38)}
    assert read("a:1:lbw=NONE").use().text_encoder == 1


def test_a_preset_is_stretched_and_keeps_base(read):
    blocks = read("a:2:lbw=ramp", presets={"RAMP": [0, *range(25)]}).use().blocks
    assert [blocks[path] for path in ("*", "transformer_blocks.0", "single_transformer_blocks.9")] == [2, 0, 24]


@pytest.mark.parametrize(("levels", "slots", "short", "first"), [(4, 26, 17, "0"), (3, 20, 12, "1")])
def test_unet_slots_follow_the_original_numbering(read, levels, slots, short, first):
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
def test_any_tag_is_refused_by_name_or_finite_at_every_step(read, name, items, steps):
    text = ":".join([name, *items])
    try:
        tag = read(text, steps=steps)
    except AdapterError as error:
        assert text in str(error)
        return
    for use in map(tag.use, range(steps)):
        assert all(map(math.isfinite, (use.strength, use.text_encoder)))
        assert not any(map(math.isnan, (use.blocks or {}).values()))
