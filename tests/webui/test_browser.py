"""The tab, the settings and the badge, in headless Chromium with the real gradio."""

import re
import shutil

import pytest
from safetensors import safe_open

from tests.webui.harness import HOSTILE, LOGIN, wait_for

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.browser, pytest.mark.parametrize("server", ["standin"], indirect=True)]

PATIENCE = 60_000  # ms
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def page(server):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 1000}, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE)
        page.route(re.compile(f"^(?!{re.escape(server.url)}/)"), lambda route: route.abort())  # gradio's web fonts
        page.request.post(f"{server.url}/login", form=dict(zip(("username", "password"), LOGIN, strict=True)))
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        yield page
        assert page.evaluate("window.injected") is None and not errors
        browser.close()


def open_tab(page, name):
    page.locator("#tabs > .tab-nav > button", has_text=name).click()


def generate(page, prompt):
    """Returns the image's parameters."""
    open_tab(page, "Text")
    finished = page.locator("#html_log_txt2img .prose")
    before = finished.inner_text()
    if prompt is not None:
        page.fill("#txt2img_prompt textarea", prompt)
    page.click("#txt2img_generate")
    expect(finished).not_to_have_text(before)
    return page.locator("#html_info_formatted_txt2img .prose").text_content()


def unfold(page, accordion):
    if not page.locator(f"#{accordion} > .label-wrap.open").count():
        page.click(f"#{accordion} > .label-wrap")


def choose(page, dropdown, name):
    """gradio fills the list as it opens, so one that opened before a refresh had answered is opened again."""
    field, option = page.locator(f"#{dropdown} input"), page.locator(f"#{dropdown} li", has_text=name).first

    def is_listed():
        field.blur()
        field.click()
        return option.count()

    wait_for(is_listed)
    option.click()


def press(page, button, answer):
    page.click(f"#loragraft_{button}")
    expect(page.locator("#loragraft_message.prose")).to_contain_text(answer)


def test_the_badge_tells_the_result_and_leads_to_the_tab(webui, page):
    badge = page.locator("#txt2img_prompt .lg-badge")
    generate(page, "cat face <lora:gold:0.8:lbw=1,1,0.5,1,1>")
    expect(badge).to_have_text("✓ exact")
    badge.click()
    expect(page.locator("#lg-report .lg-table")).to_be_visible()
    expect(page.locator("#lg-report .lg-table")).to_contain_text(re.compile(r"gold✓ exact40 \w+.*MB"))
    expect(page.locator("#lg-model")).to_contain_text(re.compile("transformersdnq"))
    expect(page.locator("#lg-report .lg-cell")).to_have_text(["✓"] * 40)
    page.locator("#lg-report").get_by_label("Colour by").select_option(label="strength")
    assert set(page.locator("#lg-report .lg-cell").all_inner_texts()) == {"0.8", "0.4"}
    page.locator("#lg-report .lg-cell", has_text="0.4").first.hover()
    expect(page.locator("#lg-report .lg-detail")).to_contain_text(re.compile(r"transformer_blocks\.1\..*strength 0.4"))

    generate(page, "cat face <lora:nowhere:1>")
    expect(badge).to_contain_text("✕ failed: there is no adapter named 'nowhere'")
    expect(page.locator(".toast-text", has_text="no adapter named 'nowhere'")).to_be_visible()
    generate(page, "cat face")
    expect(badge).to_have_count(0)
    expect(page.locator("#lg-report")).to_contain_text("Add <lora:name:0.8> to a prompt")


def test_settings_reach_the_image_and_pasting_brings_them_back(webui, page):
    open_tab(page, "System")
    expect(page.locator("#setting_loragraft_mode")).to_contain_text("never compress")
    page.locator("#setting_loragraft_mode").get_by_label("svd").check()
    page.fill("#setting_loragraft_rank input[type=number]", "8")
    page.click("#settings_submit")
    wait_for(lambda: page.wait_for_timeout(50) or webui.get("options")["loragraft_rank"] == 8)
    parameters = generate(page, "cat face <lora:glow:1>")
    expect(page.locator(".lg-badge")).to_have_text(re.compile(r"≈ \d+% kept"))

    webui.post("options", loragraft_enabled=False, loragraft_mode="exact", loragraft_rank=256)
    page.fill("#txt2img_prompt textarea", parameters)
    page.click("#txt2img_paste")
    expect(page.locator("#txt2img_override_settings")).to_contain_text("loragraft rank: 8")
    assert generate(page, None) == parameters
    page.locator("#txt2img_override_settings .remove-all").click()


def test_a_strangers_names_stay_text(webui, page):
    hostile = webui.loras / f"{HOSTILE}.safetensors"
    shutil.copy(webui.loras / "stray.safetensors", hostile)
    webui.post("refresh-loras")
    generate(page, "cat face <lora:stray:0.5>")
    open_tab(page, "loragraft")
    page.click("#lg-report summary")
    expect(page.locator("#lg-report li").first).to_contain_text(HOSTILE)
    page.click("#loragraft_file_refresh")
    choose(page, "loragraft_file", "onerror")
    expect(page.locator("#lg-inspection .lg-table")).to_contain_text(f"{HOSTILE}✓ exact")
    choose(page, "loragraft_file", "torn")
    expect(page.locator("#lg-inspection")).to_contain_text(re.compile("✕.*torn.safetensors"))
    hostile.unlink()
    assert page.locator("img[src=x]").count() == 0


def test_calibrating_from_the_tab(spoiled, page):
    open_tab(page, "loragraft")
    state = page.locator("#lg-calibration")
    expect(state).to_contain_text("Press Calibrate now")
    unfold(page, "loragraft_images")
    page.fill("#loragraft_size input[type=number]", "64")
    page.fill("#loragraft_steps input[type=number]", "50")
    page.click("#loragraft_calibrate")
    expect(page.locator("#lg-job")).to_contain_text("Calibrating")
    press(page, "interrupt", "Stopped")
    page.fill("#loragraft_steps input[type=number]", "2")
    press(page, "calibrate", "Calibrated")
    expect(state).to_contain_text(re.compile(r"stored · id \w+"))
    press(page, "reset", "afresh")
    expect(state).to_contain_text(re.compile(r"capturing · id \w+ Captured: 0%"))
    press(page, "delete", "deleted")
    expect(state).not_to_contain_text("· id")


def test_export_and_restore_from_the_tab(webui, page):
    stacked = "<lora:gold:0.5><lora:singles:0.25>"
    generate(page, f"cat face {stacked}")
    open_tab(page, "loragraft")
    unfold(page, "loragraft_exporting")
    for name, answer in (("../outside", "letters, digits"), ("gold", "exists already"), ("both", "<lora:both:1>")):
        page.fill("#loragraft_export_name input", name)
        press(page, "export", answer)
    assert webui.picture("<lora:both:1>").distance(webui.picture(stacked)) < 0.5

    unfold(page, "loragraft_restoring")
    page.fill("#loragraft_restore_name input", "mended")
    press(page, "restore", "Choose the checkpoint")
    choose(page, "loragraft_reference", "tiny-flux")
    page.fill("#loragraft_restore_rank input[type=number]", "8")
    press(page, "restore", "<lora:mended:1>")
    with safe_open(webui.loras / "mended.safetensors", "pt") as file:
        assert {min(file.get_slice(key).get_shape()) for key in file.keys() if "lora_" in key} == {8}  # noqa: SIM118
    assert webui.picture("<lora:mended:1>") != webui.base
