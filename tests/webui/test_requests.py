"""Prompts, through the WebUI's own txt2img."""

import pytest

from tests.webui.harness import HIRES, HOSTILE

SQUEEZED = {"loragraft_mode": "svd", "loragraft_rank": 4}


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
        "<lora:gold:0,5:lbw=2>",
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
    assert dropped != kept
    assert (dropped.fields["loragraft"], dropped.fields["loragraft hires"]) == ("exact", "no adapter")
    broken = webui.picture("<lora:gold:1>", refiner_prompt="cat face<lora:torn:1>", **HIRES)
    assert broken == dropped and broken.fields["loragraft hires"].startswith("failed")
    summary = webui.get("loragraft/summary")
    assert summary["headline"].startswith("the hires pass: failed")
    assert summary["consequence"] == "No adapter was applied to the hires pass."


def test_the_parameters_list_both_passes(webui):
    fields = webui.picture("<lora:gold:1>", refiner_prompt="cat face<lora:glow:1>", **HIRES).fields
    assert (fields["LoRA networks"], fields["loragraft"], fields["loragraft hires"]) == ("gold, glow", "exact", "exact")
    passes = webui.get("loragraft/report")["passes"]
    assert [(each["name"], each["tags"]) for each in passes] == [
        ("the first pass", "<lora:gold:1>"),
        ("the hires pass", "<lora:glow:1>"),
    ]


def test_a_grid_is_as_bad_as_its_worst_cell(webui):
    cells = webui.grid("<lora:glwo:1>", "[Prompt] Search & replace", "glwo,stray,gold")
    assert cells == [webui.base, webui.gold, webui.gold]
    assert [cell.fields["loragraft"].split(":")[0] for cell in cells] == ["failed", "partial", "exact"]
    report = webui.get("loragraft/report")
    assert report["state"] == "failed" and report["headline"].startswith("cell 1: failed: there is no adapter")
    (warning,) = report["warnings"]
    assert warning.startswith("cell 2: 'stray.safetensors'")
    webui.picture("<lora:gold:1>", n_iter=1)
    assert webui.get("loragraft/report")["headline"] == "exact"


def test_a_text_encoders_file_says_that_it_did_nothing(webui):
    picture = webui.picture("<lora:gold:1><lora:words_only:1>")
    assert picture == webui.gold and picture.fields["loragraft"] == "partial: words_only did nothing"
    assert "tick 'LoRA native apply to text encoder'" in picture.fields["loragraft warning"]
    fields = webui.picture("<lora:gold:1><lora:words_only:1>", settings={"lora_apply_te": True}).fields
    assert (fields["loragraft"], fields["loragraft text encoder"]) == ("exact", "True")


def test_a_layer_that_never_ran_is_not_called_exact(spoiled):
    spoiled.probe("bypass_a_layer")
    fields = spoiled.picture("<lora:gold:1>").fields
    assert fields["loragraft"] == "partial: some layers never ran" and "ff.net" in fields["loragraft warning"]
    assert spoiled.get("loragraft/summary")["state"] == "partial"


def test_a_warning_that_only_running_brings_reaches_the_image(webui):
    webui.probe("run_out_of_room")
    fields = webui.picture("<lora:gold:1>").fields
    assert fields["loragraft"] == "exact" and "stay in RAM" in fields["loragraft warning"]
    summary = webui.get("loragraft/summary")
    assert (len(summary["warnings"]), summary["notices"]) == (1, [])
    webui.picture()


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
        ("<lora:glwo:0.8>", "no adapter named 'glwo' in the Lora folder; did you mean 'glow'?"),
        ("<lora:gold:1><lora:torn:1>", "torn.safetensors"),
        ("<lora:torn:1>", "again"),
        ("<lora:sdxl_style:1>", "load an SDXL model"),
        ("<lora:gold:1:dyn=0>", "dyn= keeps that many ranks"),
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


def test_what_the_webui_rejects_is_not_called_applied(webui):
    off = {"loragraft_enabled": False}
    webui.picture("<lora:gold:1>")
    nothing = webui.picture("<lora:gold:1>", settings=off)  # its loader matches no lora_A key
    assert nothing == webui.base and nothing.fields["loragraft"].startswith("failed: SD.Next applied nothing")
    half = webui.picture("<lora:native:1><lora:glwo:1>", settings=off).fields
    assert half["loragraft"].startswith("partial: SD.Next applied 1 of 2") and "'glow'?" in half["loragraft warning"]
    assert "loragraft" not in webui.picture("<lora:native:0>", settings=off).fields


def test_an_option_is_handed_back_only_if_the_webui_knows_it(webui):
    ignored = webui.picture("<lora:native:1:mask=r>")
    assert ignored == webui.gold and "ignored mask=" in ignored.fields["loragraft warning"]
    if not webui.real:  # July's release has no such option
        theirs = webui.picture("<lora:native:1:mask=r>", settings={"standin_release": "masks"})
        assert theirs.fields["loragraft"] == "handed back: only SD.Next has the option mask="


def test_keep_and_accelerate_are_settings_and_parameters(webui):
    fields = webui.picture("<lora:glow:1>", settings={"loragraft_keep": 0.5, "loragraft_accelerate": True}).fields
    assert (fields["loragraft keep"], fields["loragraft accelerate"]) == ("0.5", "True")
    assert webui.picture(settings={"loragraft_accelerate": True}).fields["loragraft accelerate"] == "True"
    assert webui.picture() == webui.base and webui.probe("traces") == 0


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
    cells = webui.grid("<lora:gold:1>", f"[loragraft] {axis}", values)
    assert cells == [webui.picture("<lora:gold:1>"), webui.gold]
    assert [cell.fields["loragraft"] == "exact" for cell in cells] == [False, True]
    assert SQUEEZED.items() <= webui.get("options").items()


def test_a_grid_compares_with_the_webuis_own_support(webui):
    theirs, ours = webui.grid("<lora:native:1>", "[loragraft] Enabled", "False,True")
    assert ours == webui.gold and theirs != ours
