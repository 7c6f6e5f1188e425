"""Prompts, through the WebUI's own txt2img."""

import pytest

from tests.webui.harness import HOSTILE

SQUEEZED = {"loragraft_mode": "svd", "loragraft_rank": 4}
HIRES = {"enable_hr": True, "hr_force": True, "hr_second_pass_steps": 4, "hr_denoising_strength": 0.9}


def test_removing_the_tag_gives_the_base_image(webui):
    """User case U16."""
    webui.picture()
    weights = webui.probe("weights")
    assert webui.picture("<lora:gold:0.8>").distance(webui.base) > 5
    assert webui.probe("traces") or webui.probe("weights") != weights
    after = webui.picture()
    assert after == webui.base
    assert (webui.probe("weights"), webui.probe("traces")) == (weights, 0)
    assert webui.get("loaded-loras") == []
    assert not [name for name in after.fields if "lora" in name.lower()]


def test_every_image_has_the_adapter_exactly_once(webui):
    """User case U09."""
    assert [webui.picture("<lora:gold:1>") for _ in range(2)] == [webui.gold] * 2
    alone = [webui.picture("<lora:gold:1>", seed=seed) for seed in (1, 2, 3)]
    assert webui.pictures("<lora:gold:1>", n_iter=3) == alone
    batch = webui.pictures("<lora:gold:1>", batch_size=3)
    assert max(one.distance(other) for one, other in zip(batch, alone, strict=True)) < 0.05
    assert webui.picture("<lora:gold:2>").distance(webui.gold) > 1


def test_the_webuis_books_are_kept(webui):
    logged = len(webui.log())
    settings = {"lora_add_hashes_to_infotext": True, "lora_apply_tags": 1}
    fields = webui.picture("<lora:triggered:0.5><lora:glow:0.5>", settings=settings).fields
    assert webui.get("loaded-loras") == ["triggered", "glow"]
    assert fields["LoRA networks"] == "triggered, glow"
    assert [len(each) for each in fields["LoRA hashes"].split(", ")] == [8, 8]
    assert fields["LoRA tags"] == "gilded"
    (line,) = [line for line in webui.log()[logged:].splitlines() if "loragraft:" in line]
    assert "'triggered.safetensors': 40 layers" in line and "exact" in line and "'glow.safetensors'" in line


@pytest.mark.parametrize(
    "tags",
    [
        "<lora:gold>",
        "<lora:gold:0.3:te=1>",
        "<lora:gold:te=0:unet=1>",
        "<lora:gold:0:in=1:mid=1:out=1>",
        "<lora:gold:1:module=transformer>",
        "<lora:gold:1:dyn=16>",
        "<lora:gold:2:lbw=0.5>",
        "<lora:gold:1:lbw=ALL_B>",
        "<lora:gold:1@0,1@1>",
        "<lora:styles/my_lowpoly v1.5:1>",
        "<lora:gold:1><lora:missing:0>",
    ],
)
def test_spellings_of_one_request(webui, tags):
    picture = webui.picture(tags)
    assert picture == webui.gold
    assert picture.fields["loragraft"] == "exact" and "loragraft warning" not in picture.fields


def test_a_file_named_twice_adds_up(webui):
    assert webui.picture("<lora:gold:0.25><lora:gold:0.75>").distance(webui.gold) < 0.05


def test_block_weights_and_ranks(webui):
    singles = webui.picture("<lora:singles:1>")
    assert min(singles.distance(webui.gold), singles.distance(webui.base)) > 1
    for tags in ("<lora:gold:1:lbw=SINGLE>", "<lora:gold:1:lbw=1,0,0,1,1>", "<lora:gold:1:in=0>"):
        assert webui.picture(tags) == singles, tags
    assert webui.picture("<lora:gold:1:dyn=2>") != webui.gold
    assert {layer["rank"] for layer in webui.get("loragraft/report")["adapters"][0]["layers"]} == {2}


def test_the_current_releases_sixth_item_changes_nothing(webui):
    if webui.real:
        pytest.skip("a real SD.Next is one release")
    assert webui.picture("<lora:gold:2:lbw=0.5>", settings={"standin_release": "current"}) == webui.gold


def test_a_schedule_changes_at_every_step(webui):
    webui.picture()
    webui.probe("watch_strengths")
    rising = webui.picture("<lora:gold:0@0,1@1>", steps=6)
    assert webui.probe("watch_strengths") == [0, 0.25, 0.5, 0.75, 1, 1]
    assert rising not in (webui.picture(steps=6), webui.picture("<lora:gold:1>", steps=6))
    assert webui.picture("<lora:gold:0@0,0@9,1@10>") == webui.base
    assert webui.picture("<lora:gold:1@0,0@1>", steps=2).fields["loragraft"] == "exact"


def test_an_interrupted_schedule_leaves_nothing(webui):
    webui.probe("interrupt_next_generation")
    assert webui.pictures("<lora:gold:1@0,0@1>") == []
    assert webui.picture() == webui.base
    assert webui.probe("traces") == 0


def test_hires_keeps_the_adapters_or_takes_its_own(webui):
    webui.picture()
    webui.probe("watch_strengths")
    webui.picture("<lora:gold:1@0,0@1>", **HIRES)
    seen = webui.probe("watch_strengths")
    assert seen[:5] == [1, 0.5, 0, 0, 1] and seen[-1] == 0
    kept = webui.picture("<lora:gold:1>", **HIRES)
    assert webui.picture("<lora:gold:1>", refiner_prompt="cat face<lora:gold:1>", **HIRES) == kept
    dropped = webui.picture("<lora:gold:1>", refiner_prompt="cat face", **HIRES)
    assert dropped != kept and dropped.fields["loragraft"] == "exact"
    broken = webui.picture("<lora:gold:1>", refiner_prompt="cat face<lora:torn:1>", **HIRES)
    assert broken == dropped and broken.fields["loragraft hires"].startswith("failed")


def test_text_encoder_changes_are_never_served_from_a_cache(webui):
    """User case U26."""
    assert webui.picture("<lora:worded:1>") == webui.gold
    assert "text-encoder layers are off" in webui.get("loragraft/report")["remarks"][0]
    webui.post("options", lora_apply_te=True)
    worded = webui.picture("<lora:worded:1>")
    assert worded != webui.gold
    assert webui.picture("<lora:worded:te=0:unet=1>") == webui.gold
    assert webui.picture("<lora:worded:1>") == worded
    assert webui.picture() == webui.base


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ("<lora:missing:1>", "no adapter named 'missing'"),
        ("<lora:gold:1><lora:torn:1>", "torn.safetensors"),
        ("<lora:gold:nan>", "finite number"),
        ("<lora:gold:te=abc>", "'abc'"),
        ("<lora:gold:1:dyn=two>", "cannot be read"),
        ("<lora:gold:1:module=nowhere>", "no 'nowhere'"),
    ],
)
def test_a_failed_request_has_no_adapter_and_says_why(webui, tags, cause):
    webui.picture("<lora:gold:1>")
    logged = len(webui.log())
    picture = webui.picture(tags)
    assert picture == webui.base
    assert picture.fields["loragraft"].startswith("failed") and cause in picture.fields["loragraft"]
    assert str(webui.loras) not in picture.parameters and "LoRA networks" not in picture.fields
    assert cause in webui.log()[logged:] and cause in webui.get("loragraft/report")["headline"]
    assert webui.get("loaded-loras") == []


def test_a_strangers_keys_stay_text(webui):
    picture = webui.picture("<lora:stray:1>")
    assert picture == webui.gold
    assert "<img" not in picture.parameters
    assert HOSTILE.strip("<>") in picture.fields["loragraft warning"] and picture.fields["loragraft mode"] == "auto"
    assert "loragraft: 'stray.safetensors': 2 keys are not used" in webui.log()
    assert "\nERROR forged" not in webui.log() + picture.parameters
    assert len(webui.get("loragraft/report")["adapters"][0]["skipped"]) == 2


@pytest.mark.parametrize(
    ("tags", "settings", "reason"),
    [
        ("<lora:native:1><lora:native:0.5>", {"lora_stack_mode": "ties"}, "stack mode 'ties'"),
        ("<lora:distilled:1>", {}, "distillation heads"),
        ("<lora:native:1>", {"loragraft_enabled": False}, "loragraft is off"),
    ],
)
def test_a_request_is_handed_back_whole_and_reversibly(webui, tags, settings, reason):
    webui.picture()
    weights = webui.probe("weights")
    theirs = webui.picture(tags, settings=settings)
    assert reason in theirs.fields["loragraft"]
    assert webui.probe("weights") != weights and webui.probe("traces") == 0
    assert webui.picture("<lora:gold:1>") == webui.gold
    assert webui.picture(tags, settings=settings) == theirs
    assert webui.picture("<lora:gold:nan>", settings={"lora_apply_te": True}) == webui.base
    assert webui.probe("weights") == weights
    assert webui.get("options").get("lora_fuse_native", True) is True


def test_bundled_embeddings_go_to_the_webui(spoiled):
    assert spoiled.picture("<lora:bundled:1>") == spoiled.gold
    assert "gilded" in spoiled.probe("embeddings")


def test_a_stack_mode_needs_a_stack(webui):
    assert webui.picture("<lora:gold:1>", settings={"lora_stack_mode": "ties"}) == webui.gold


def test_settings_are_read_and_validated_on_every_request(webui):
    squeezed = webui.picture("<lora:gold:1>", settings=SQUEEZED)
    assert squeezed != webui.gold and squeezed.fields["loragraft"].endswith("% kept")
    assert (squeezed.fields["loragraft mode"], squeezed.fields["loragraft rank"]) == ("svd", "4")
    for route in ("fold", "branch"):
        assert webui.picture("<lora:gold:1>", settings={"loragraft_route": route}).distance(webui.gold) < 0.05
        assert route in {layer["route"] for layer in webui.get("loragraft/report")["adapters"][0]["layers"]}
    absurd = webui.picture("<lora:gold:1>", settings={"loragraft_mode": "fast", "loragraft_rank": 10**9})
    assert absurd == webui.gold and absurd.fields["loragraft rank"] == "2048"
    assert "loragraft_mode cannot be 'fast'" in absurd.fields["loragraft warning"]


@pytest.mark.parametrize(("axis", "values"), [("Rank", "4,256"), ("Mode", "svd,exact")])
def test_a_setting_is_a_grid_axis(webui, axis, values):
    webui.post("options", **SQUEEZED)
    cells = grid(webui, "<lora:gold:1>", f"[loragraft] {axis}", values)
    assert cells == [webui.picture("<lora:gold:1>"), webui.gold]
    assert [cell.fields["loragraft"] == "exact" for cell in cells] == [False, True]
    assert SQUEEZED.items() <= webui.get("options").items()


def test_a_grid_compares_with_the_webuis_own_support(webui):
    theirs, ours = grid(webui, "<lora:native:1>", "[loragraft] Enabled", "False,True")
    assert ours == webui.gold and theirs != ours


def grid(webui, tags, axis, values):
    axes = [axis, values, [], "Nothing", "", [], "Nothing", "", []]
    as_text, only_the_cells = [True, False, False], [False, False, True, False, False, 0]
    no_video = [False, "None", 0, False, 0, 0]
    return webui.pictures(tags, script_name="XYZ Grid Script", script_args=axes + as_text + only_the_cells + no_video)
