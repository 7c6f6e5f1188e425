"""The grammar, by examples, and against the real SD.Next's parser if SDNEXT_DIR is set."""

import os
import random
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from loragraft import AdapterError
from loragraft.prompts.schedule import DECIMAL_COMMA
from loragraft.prompts.tags import parse_tag, split_prompt

DEFAULT_STRENGTH = 0.7
EXPERTS = {"transformer": "high", "transformer_2": "low"}


@pytest.mark.parametrize(
    ("prompt", "text", "strengths"),
    [
        ("a cat", "a cat", []),
        ("a cat <lora:glow:0.8>", "a cat", [("glow", 0.8)]),
        ("a cat <lora:glow:0,8><lora:gold:te=-1,25>", "a cat", [("glow", 0.8), ("gold", -1.25)]),
        ("a<lora:glow>cat <LORA: my style : -1e-1 >", "a cat", [("glow", 1.0), ("my style", -0.1)]),
        ("<lora:lr=1e-4:0.25><lora:a:> 1 < 2", "1 < 2", [("lr=1e-4", 0.25), ("a", 1.0)]),
    ],
)
def test_tags_leave_the_prompt(prompt, text, strengths):
    clean, tags = split_prompt(prompt)
    assert (clean, [(tag.name, tag.text_encoder.at(0, 4)) for tag in tags]) == (text, strengths)


@pytest.mark.parametrize("tag", ["<lora:>", "<lora:a", "<lora:a:te=much>", "<lora:a:1@x>", "<lora:a:dyn=1.5>"])
def test_a_malformed_tag_is_quoted(tag):
    with pytest.raises(AdapterError, match=tag):
        split_prompt(f"a cat {tag}")


@pytest.fixture(scope="module")
def sdnext():
    """The real SD.Next's two parsing modules, with the rest of the WebUI mocked."""
    if "SDNEXT_DIR" not in os.environ:
        pytest.skip("SDNEXT_DIR names no SD.Next checkout")
    modules = Path(os.environ["SDNEXT_DIR"]) / "modules"
    webui = mock.MagicMock()
    webui.shared.opts.extra_networks_default_multiplier = DEFAULT_STRENGTH
    webui.shared.sd_loaded = False
    with mock.patch.dict(sys.modules, dict.fromkeys(("modules", "modules.lora", "modules.logger"), webui)):
        return SimpleNamespace(
            parse=runpy.run_path(str(modules / "lora/extra_networks_lora.py"))["parse"],
            parse_prompt=runpy.run_path(str(modules / "extra_networks.py"))["parse_prompt"],
        )


def random_tag(rng):
    def number():
        return rng.choice(["0", "1", "0.5", "-2", "3", " .25 ", "1e-1", "8", "0.0", "1"] * 4 + ["", "x", "1_0"])

    def point():
        return rng.choice("@@@~").join(number() for _ in range(rng.choice([1, 2, 2, 2, 2, 2, 3])))

    def value():
        return number() if rng.random() < 0.6 else rng.choice(",;").join(point() for _ in range(rng.randint(1, 4)))

    def field():
        keys = ["te", "unet", "in", "mid", "out", "TE", "start"]
        others = [f"dyn={number()}", "module=Text_Encoder", "high", "LOW", "", "te=1=2"]
        return rng.choice([value(), f"{rng.choice(keys)}={value()}"] * 6 + others)

    name = rng.choice(["a", "styles/b v1.5", "a_High", "my_lowpoly", "slow dance", "low", "a_low_high", "te=1"])
    fields = [name, *[value()] * rng.randint(0, 1), *(field() for _ in range(rng.randint(0, 3)))]
    return f"<lora:{':'.join(fields)}>"


def their_reading(sdnext, params, step, steps):
    """The strengths, and the other lists that `parse` returns. None if it raises or leaves a strength as text."""
    try:
        names, text_encoder, sides, ranks, targets = sdnext.parse(SimpleNamespace(steps=steps), [params], step)[:5]
    except (ValueError, IndexError):
        return None
    strengths = [text_encoder[0], *sides[0]] if names else [0] * 4
    return None if any(isinstance(each, str) for each in strengths) else (strengths, names, ranks, targets)


def test_seeded_tags_read_as_in_the_real_sdnext(sdnext):
    rng = random.Random(0)
    counts = {"refused": 0, "constant": 0, "scheduled": 0}
    for text in (random_tag(rng) for _ in range(5000)):
        (params,) = sdnext.parse_prompt(f"a cat {text}")[1]["lora"]
        if any(DECIMAL_COMMA.fullmatch(item.rpartition("=")[2]) for item in params.items):
            continue  # the one difference: to SD.Next, that is no number
        steps = rng.randint(3, 12)
        if their_reading(sdnext, params, 0, steps) is None:
            with pytest.raises(AdapterError):
                parse_tag(params.items, DEFAULT_STRENGTH)
            counts["refused"] += 1
            continue
        tag = parse_tag(params.items, DEFAULT_STRENGTH)
        counts["scheduled" if tag.is_scheduled else "constant"] += 1
        for step in range(steps):
            strengths, names, ranks, targets = their_reading(sdnext, params, step, steps)
            assert [each.at(step, steps) for each in (tag.text_encoder, *tag.sides)] == strengths, text
            if names:
                assert ([tag.name], [tag.max_rank]) == (names, ranks), text
                assert tag.module == next((name for name in targets[0] if name not in EXPERTS), None), text
                # SD.Next lists every expert that the words or the name mention; a tag here has one.
                experts = [EXPERTS[name] for name in targets[0] if name in EXPERTS]
                assert (tag.expert or tag.expert_in_name) in (experts or [None]), text
    assert min(counts.values()) > 500, counts
