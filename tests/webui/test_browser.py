"""The tab and the messages by the prompt, in Chromium: on the stand-in, and in both themes of a real SD.Next."""

import re
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from loragraft import demo
from tests.webui.harness import CONFIG, HOSTILE

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.browser

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FIRST_RELEASE = (
    "cat face <lora:{tag}:1>\nSteps: 4, Size: 64x64, Seed: 1, CFG scale: 1, loragraft: {result}, "
    "loragraft mode: {mode}, loragraft route: auto, loragraft rank: 8, loragraft calibration: off"
)


@pytest.fixture(scope="module", params=["Modern", "Standard"])
def page(request, server):
    from tests.webui.page import Page

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    if server.theme != request.param:
        if not server.real:
            pytest.skip("the stand-in has one page")
        server.stop()
        server.start(request.param)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        page = Page(browser, server)
        yield page
        assert page.raw.evaluate("window.injected") is None
        assert not [error for error in page.errors if not server.real or "loragraft" in str(error.stack)]
        browser.close()


@pytest.fixture
def pasting(webui, page):
    """For a test that leaves overrides in the page. Parameters without our fields clear them."""
    yield page
    page.paste("cat face\nSteps: 4, Seed: 1")


@pytest.fixture
def new_files_removed(server):
    before = set(server.loras.iterdir())
    yield
    for file in set(server.loras.iterdir()) - before:
        file.unlink()


def ranks(webui, name):
    return {len(value) for key, value in load_file(webui.loras / f"{name}.safetensors").items() if "lora_down" in key}


def test_the_badge_tells_the_result_and_leads_to_the_tab(webui, page):
    page.generate("cat face <lora:gold:0.8:lbw=1,1,0.5,1,1>")
    page.shows(page.messages, "✓ exact")
    page.badge.click()
    page.shows("#lg-report .lg-table", "✓ exact")
    expect(page.find("#lg-report .lg-table")).to_contain_text(re.compile(r"gold✓ exact\d+ (branch|fused).*MB"))
    expect(page.find("#lg-model")).to_contain_text(re.compile("tiny-flux.*transformersdnq"))
    expect(page.find("#lg-report .lg-cell")).to_have_text(["✓"] * 40)
    page.find("#lg-report").get_by_label("Colour by").select_option(label="strength")
    assert set(page.find("#lg-report .lg-cell").all_inner_texts()) == {"0.8", "0.4"}
    page.find("#lg-report .lg-cell", has_text="0.4").first.hover()
    page.shows("#lg-report", re.compile(r"transformer_blocks\.1\..*strength 0.4"))
    page.generate("cat face")
    expect(page.badge).to_have_count(0)
    page.open_tab()
    page.shows("#lg-report", "Add <lora:name:0.8> to a prompt")


def test_failures_and_warnings_are_shown_whole_by_the_prompt(webui, page):
    page.generate("cat face <lora:sdxl_style:1>")
    page.shows(page.messages, re.compile("✕ failed: sdxl_style.safetensors.*load an SDXL model"))
    page.shows(page.messages, "No adapter was applied to the image.")
    if webui.real:
        counter, messages = (
            page.find(f"#{page.screen}_token_counter").first.bounding_box(),
            page.messages.bounding_box(),
        )
        assert counter is None or counter["y"] + counter["height"] <= messages["y"]
    page.generate("cat face <lora:one_in_forty:1><lora:words_only:1>")
    page.shows(page.messages, "◐ partial")
    page.shows(page.messages, "78 keys are not used")
    page.shows(page.messages, "tick 'LoRA native apply to text encoder'")
    expect(page.messages.locator(".lg-note")).to_have_count(2)
    if page.modern:  # it shows other settings in the prompt's place
        page.raw.get_by_role("button", name="Sampler").first.click()
        page.shows(page.messages, "tick 'LoRA native apply to text encoder'")
        page.raw.get_by_role("button", name="Prompts").first.click()


@pytest.mark.parametrize(
    ("tag", "then", "now"),
    [
        ("glow", {"loragraft_mode": "svd", "loragraft_rank": 8}, {"loragraft_enabled": False}),
        ("native", {"loragraft_enabled": False}, {}),
        ("worded", {"lora_apply_te": True}, {}),
        ("worded", {}, {"lora_apply_te": True}),
    ],
)
def test_pasting_brings_back_the_picture(webui, pasting, tag, then, now):
    webui.post("options", **then)
    parameters = pasting.generate(f"cat face <lora:{tag}:1>")
    picture = webui.probe("latest_latents")
    webui.post("options", **CONFIG | now)
    pasting.generate()
    assert webui.probe("latest_latents") != picture
    pasting.paste(parameters)
    pasting.generate()
    assert webui.probe("latest_latents") == picture


def test_the_first_releases_parameters_paste_and_say_what_may_differ(webui, pasting):
    webui.post("options", loragraft_mode="svd", loragraft_rank=8)
    pasting.generate("cat face <lora:glow:1>")
    picture = webui.probe("latest_latents")
    webui.post("options", **CONFIG | {"loragraft_enabled": False})
    pasting.paste(FIRST_RELEASE.format(tag="glow", result="40% kept", mode="svd"))
    assert webui.get("loragraft/summary")["notices"] == []
    pasting.generate()
    assert webui.probe("latest_latents") == picture

    pasting.paste(FIRST_RELEASE.format(tag="glow", result="40% kept", mode="auto"))
    pasting.shows(pasting.messages, "Expect another picture")
    pasting.paste(FIRST_RELEASE.format(tag="worded", result="exact", mode="auto"))
    pasting.shows(pasting.messages, "whether 'worded' reached the text encoder")
    pasting.paste(FIRST_RELEASE.format(tag="glow", result="40% kept", mode="svd") + ", loragraft calibration id: abc")
    pasting.shows(pasting.messages, "made with calibration abc, and this model has none")

    webui.post("options", loragraft_enabled=True)
    pasting.paste('cat face <lora:native:1>\nSteps: 4, Seed: 1, loragraft: "left to SD.Next: loragraft is off"')
    assert "loragraft is off" in pasting.generate()


def test_the_settings_panel_has_the_options(webui, page):
    if webui.real:
        pytest.skip("the WebUI's own panel is its own to test")
    page.find("#tabs > .tab-nav > button", has_text="System").click()
    expect(page.find("#setting_loragraft_mode")).to_contain_text("never compress")
    page.find("#setting_loragraft_keep input[type=number]").fill("0.8")
    page.find("#setting_loragraft_accelerate input").check()
    page.find("#settings_submit").click()
    page.until(lambda: webui.get("options")["loragraft_keep"] == 0.8)
    assert re.search("loragraft keep: 0.8", page.generate("cat face <lora:glow:1>"))


def test_inspecting_reads_afresh_and_follows_the_settings(webui, page):
    fresh = webui.loras / "fresh.safetensors"
    shutil.copy(webui.loras / "triggered.safetensors", fresh)
    page.open_tab()
    page.find("#loragraft_file_refresh").click()
    page.choose("file", "fresh")
    page.shows("#lg-inspection", "Trigger words of fresh: gilded")
    shutil.copy(webui.loras / "one_in_forty.safetensors", fresh)
    page.choose("file", "fresh")
    page.shows("#lg-inspection", "◐ partial: 2% of the file applies")
    webui.post("options", loragraft_enabled=False)
    page.shows("#lg-inspection", "↩ left to SD.Next: loragraft is off")
    webui.post("options", loragraft_enabled=True)
    page.choose("file", "torn")
    page.shows("#lg-inspection", re.compile("✕.*torn.safetensors"))
    fresh.unlink()


def test_calibrating_from_the_tab(spoiled, page):
    spoiled.picture("<lora:distilled:1>")
    page.open_tab()
    page.shows("#lg-model", "SD.Next applied the last request's adapters")
    spoiled.picture()
    state = page.find("#lg-calibration")
    page.shows(state, "Press Calibrate now")
    page.press("delete", "calibration", "no calibration to delete")
    page.unfold("images")
    page.fill("size", 64)
    page.fill("steps", 50)
    expect(page.find("#loragraft_calibration_stop")).to_be_hidden()
    page.press("calibrate", "calibration", "Calibrating: ")
    expect(page.find("#loragraft_page progress")).to_have_count(1)
    page.press("calibration_stop", "calibration", "Stopped")
    page.shows(state, "A stopped run")
    page.press("reset", "calibration", "afresh")
    expect(state).not_to_contain_text("A stopped run")

    page.fill("steps", 2)
    page.fill("prompts", "sun")
    page.press("calibrate", "calibration", "✓ Calibrated")
    page.shows(state, re.compile(r"stored · id \w+"))
    (file,) = spoiled.calibrations.iterdir()
    with safe_open(file, "pt") as stored:
        assert stored.metadata()["forwards"] == "2"
    page.press("reset", "calibration", "stays in use")
    spoiled.reload()
    page.shows(state, re.compile(r"capturing · id \w+"))
    expect(page.find('[data-job="calibration"]')).to_have_text("")

    page.unfold("storing")
    expect(page.find("#lg-stored")).to_contain_text(re.compile(r"Diffusers/tiny-flux \(loaded\)[\d.]+ [kM]B"))
    page.find("#lg-stored button").click()
    page.shows('[data-job="stored"]', "Deleted the calibration of Diffusers/tiny-flux")
    page.shows("#lg-stored", "None is stored")
    expect(state).not_to_contain_text("· id")


def test_stopping_a_job_that_waits_ends_only_that_job(webui, page):
    page.generate("cat face <lora:gold:1>")
    page.open_tab()
    page.unfold("exporting")
    page.fill("export_name", "never")
    webui.probe("hold_queue")
    try:
        page.press("export", "export", "waiting")
        page.press("export_stop", "export", "Stopped before it began")
        assert not webui.probe("interrupted")
    finally:
        webui.probe("free_queue")
    assert webui.picture() == webui.base and not (webui.loras / "never.safetensors").exists()


@pytest.mark.usefixtures("new_files_removed")
def test_export_and_restore_from_the_tab(spoiled, page):
    webui, stacked = spoiled, "<lora:gold:0.5><lora:singles:0.25>"
    page.generate(f"cat face {stacked}")
    page.open_tab()
    page.unfold("exporting")
    for name, rank, answer in (
        ("../outside", 256, "letters, digits"),
        ("gold", 256, "gold.safetensors exists already"),
        ("My_lowpoly v1_5", 256, "styles/my_lowpoly v1.5.safetensors exists already"),
        ("both", 256, "exact) from <lora:gold:0.5> <lora:singles:0.25>. Use it as <lora:both:1>"),
        ("small", 2, "% kept) from"),
    ):
        page.fill("export_name", name)
        page.fill("export_rank", rank)
        page.press("export", "export", answer)
    hosted = webui.picture(stacked)
    assert webui.picture("<lora:both:1>").distance(hosted) < 0.5

    page.unfold("restoring")
    page.fill("restore_name", "mended")
    page.press("restore", "restore", "Choose the checkpoint")
    page.choose("reference", "tiny-flux")
    page.fill("restore_rank", 8)
    page.press("restore", "restore", "<lora:mended:1>")
    assert (ranks(webui, "small"), ranks(webui, "mended")) == ({2}, {8})
    assert webui.picture("<lora:mended:1>") != webui.base

    webui.reload(sdnq_quantize_weights=[])
    page.shows("#lg-report", "This is of an earlier model (Diffusers/tiny-flux)")
    theirs = webui.picture("<lora:both:1>")
    assert theirs.fields["loragraft"] == "left to SD.Next: the model is not quantized"
    if webui.real:  # the stand-in's loader only matches keys
        assert theirs.distance(hosted) < 0.5 * theirs.distance(webui.picture())


@pytest.mark.usefixtures("new_files_removed")
def test_resizing_and_merging_need_a_model_only_for_dora(spoiled, page):
    webui = spoiled
    stacked = webui.picture("<lora:triggered:0.5><lora:singles:0.25>")
    webui.post("unload-checkpoint")
    page.open_tab()
    page.unfold("resizing")
    page.fill("resize_name", "lean")
    page.pick("resize_model", "Leave it out")
    page.choose("resize_file", "dora")
    page.press("resize", "resize", re.compile("✕ dora.safetensors.*choose 'Use it'"))
    page.choose("resize_file", "triggered")
    page.fill("resize_rank", 8)
    page.fill("resize_keep", 0.6)
    page.press("resize", "resize", re.compile(r"Saved lean.safetensors \(\d+ kB, \d+% kept\).*trigger words: gilded"))
    page.fill("resize_keep", 1)
    assert len(ranks(webui, "lean")) > 1 and max(ranks(webui, "lean")) <= 8

    page.unfold("merging")
    page.fill("merge_name", "summed")
    for tags, answer in (
        ("gold, glow", "as tags"),
        ("<lora:gold:1> <lora:glwo:1>", "did you mean 'glow'?"),
        ("<lora:gold:1:lbw=SINGLE>", "more than a strength"),
        ("a cat <lora:triggered:0,5> <lora:singles:0.25>", "exact) from"),
    ):
        page.fill("merge_tags", tags)
        page.press("merge", "merge", answer)
    assert webui.get("loragraft/status")["checkpoint"] is None
    webui.reload()
    assert webui.picture("<lora:summed:1>").distance(stacked) < 0.5

    webui.reload(sdnq_quantize_weights=[])
    page.choose("resize_file", "dora")
    page.fill("resize_name", "undora")
    page.pick("resize_model", "Use it")
    page.press("resize", "resize", "<lora:undora:1>")
    assert webui.probe("traces") == 0 and webui.get("loragraft/status")["calibration"] is None


@pytest.mark.usefixtures("new_files_removed")
def test_resizing_with_the_model_refines_and_stops(webui, page):
    page.open_tab()
    page.unfold("images")
    page.unfold("resizing")
    page.fill("size", 64)
    page.fill("resize_rank", 8)
    page.fill("prompts", "")
    page.choose("resize_file", "glow")
    for name, use, steps, answer in (
        ("plain", "Use it", 2, "<lora:plain:1>"),
        ("refined", "Use it, and refine", 2, "<lora:refined:1>"),
        ("stopped", "Use it, and refine", 50, "generating with a draft"),
    ):
        page.fill("resize_name", name)
        page.fill("steps", steps)
        page.pick("resize_model", use)
        page.press("resize", "resize", answer)
    page.press("resize_stop", "resize", "Stopped")
    assert not list(webui.loras.glob("*stopped*")) and webui.get("loragraft/status")["stored"] == []
    assert webui.picture() == webui.base and webui.probe("traces") == 0
    exact, plain, refined = (webui.picture(f"<lora:{name}:1>") for name in ("glow", "plain", "refined"))
    assert refined.distance(exact) < 0.9 * plain.distance(exact)


@pytest.mark.usefixtures("new_files_removed")
def test_extracting_a_fine_tune_gives_its_picture(spoiled, page):
    webui, gold = spoiled, load_file(demo.LORA)
    weights = load_file(demo.MODEL / "transformer" / "diffusion_pytorch_model.safetensors")
    for name in {key.removeprefix("transformer.").partition(".lora_")[0] for key in gold}:
        up, down = (gold[f"transformer.{name}.lora_{side}.weight"].float() for side in "BA")
        weights[f"{name}.weight"] = weights[f"{name}.weight"] + 0.5 * up @ down
    tuned = shutil.copytree(demo.MODEL, webui.data / "models" / "Diffusers" / "tiny-flux-tuned")
    save_file(weights, tuned / "transformer" / "diffusion_pytorch_model.safetensors")
    (webui.data / "models" / "UNET").mkdir(exist_ok=True)
    for unreadable in ("proj_out.bias", "transformer_blocks.0.attn.norm_q.weight"):  # by SD.Next's own loader
        weights[unreadable] = weights[unreadable] + 1
    save_file(weights, webui.data / "models" / "UNET" / "gilt.safetensors")

    page.open_tab()
    page.unfold("extracting")
    page.fill("extract_name", "found")
    page.find("#loragraft_tuned_refresh").click()
    page.choose("base", "tiny-flux")
    page.choose("tuned", "UNET/gilt")
    page.press("extract", "extract", re.compile(r"Saved found.safetensors \(.*B, .*\) from UNET/gilt less"))
    page.shows('[data-job="extract"]', re.compile("⚠ 2 changes are not in the file"))

    webui.reload(sd_model_checkpoint="Diffusers/tiny-flux-tuned", sdnq_quantize_weights=[])
    target = webui.picture()
    webui.reload(**CONFIG)
    assert webui.picture("<lora:found:1>").distance(target) < 0.5 * webui.base.distance(target)
    if webui.real:  # its own loader
        webui.reload(sdnq_quantize_weights=[])
        assert webui.picture("<lora:found:1>").distance(target) < 0.05


def test_a_strangers_long_names_stay_text_and_wrap(webui, page):
    """Last, since Modern keeps its narrow layout once it has had it."""
    long = "a_very_long_name_" * 8
    files = [webui.loras / f"{name}.safetensors" for name in (HOSTILE, long)]
    for file in files:
        shutil.copy(webui.loras / "stray.safetensors", file)
    page.generate(f"cat face <lora:{long}:0.5><lora:gold:1>")
    page.shows(page.messages, long)
    page.open_tab()
    page.find("#lg-report summary").click()
    expect(page.find("#lg-report li").first).to_contain_text(HOSTILE)
    page.find("#loragraft_file_refresh").click()
    page.choose("file", "onerror")
    expect(page.find("#lg-inspection .lg-table")).to_contain_text(f"{HOSTILE}◐ partial")
    try:
        for width in (820, 390):
            page.raw.set_viewport_size({"width": width, "height": 1000})
            page.shows("#lg-report > div > p", "◐ partial")
            page.shows("#lg-report", "keys are not used")
            page.shows("#lg-report .lg-table", "✓ exact")
            page.shows("#loragraft_page", "Delete calibration")
            page.shows("#loragraft_restoring", "a LoRA that undoes quantization error")
    finally:
        page.raw.set_viewport_size({"width": 1400, "height": 1000})
        for file in files:
            file.unlink()
    assert page.find("img[src=x]").count() == 0
