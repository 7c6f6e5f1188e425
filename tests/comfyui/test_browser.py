"""The example workflow in a real ComfyUI's page, with the built-in model in place of its three loaders.

With SCREENSHOT set, it saves the manual's picture there.
"""

import json
import os
import re
import shutil

import pytest
import requests

from tests.comfyui.harness import ROOT

pytestmark = pytest.mark.browser
EXAMPLE = ROOT / "example_workflows" / "flux.json"
REPLACED = {
    "UNETLoader": ("TinyFlux", ["nvfp4"]),
    "DualCLIPLoader": ("TinyFluxText", ["float"]),
    "VAELoader": ("TinyFluxVAE", []),
    "EmptyLatentImage": ("EmptyLatentImage", [64, 64, 1]),
    "LoragraftLoader": ("LoragraftLoader", ["gold.safetensors", 0.8, 1.0]),
    "LoragraftTags": ("LoragraftTags", ["cat face <lora:glow:0.6@0,0.3@1>"]),
}


def example():
    workflow = json.loads(EXAMPLE.read_text())
    for node in workflow["nodes"]:
        if node["type"] in REPLACED:
            node["type"], node["widgets_values"] = REPLACED[node["type"]]
            node["inputs"] = [each for each in node["inputs"] if "widget" not in each]
            node.pop("widgets_values_named", None)
    return workflow


@pytest.fixture
def page(comfy):
    playwright = pytest.importorskip("playwright.sync_api")
    if not comfy.real or shutil.which("chromium") is None:
        pytest.skip("needs a real ComfyUI, and Chromium on PATH")
    quiet = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Graph.CanvasInfo": False}
    requests.post(f"{comfy.url}/settings", json=quiet, timeout=60)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1860, "height": 800}, reduced_motion="reduce")
        page.set_default_timeout(120_000)
        page.route(re.compile(f"^(?!{re.escape(comfy.url)}/)"), lambda route: route.abort())
        page.goto(comfy.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        page.evaluate("workflow => app.loadGraphData(workflow).then(() => {})", example())
        yield page


def run_until_shown(page, text):
    page.get_by_test_id("queue-button").click()
    boxes = "[...document.querySelectorAll('.loragraft-report')]"
    page.wait_for_function(f"text => {boxes}.some(box => box.value.includes(text))", arg=text)
    return "\n".join(page.evaluate(f"{boxes}.map(box => box.value)"))


def choose(page, name):
    loader = "app.graph.nodes.find(node => node.type === 'LoragraftLoader')"
    page.evaluate(f"name => {{ {loader}.widgets[0].value = name }}", name)


def test_the_example_draws_and_its_nodes_show_reports_warnings_and_errors_as_text(page):
    shown = run_until_shown(page, "% captured")
    assert re.search(r"'gold.safetensors': \d+ layers \(\d+ branch.*exact", shown)
    assert re.search(r"'glow.safetensors': \d+ layers \(\d+ branch.*exact", shown)
    page.wait_for_function("app.graph.nodes.find(node => node.type === 'SaveImage').imgs?.[0]?.width === 64")
    if "SCREENSHOT" in os.environ:
        page.wait_for_timeout(3000)
        page.screenshot(path=os.environ["SCREENSHOT"])
    choose(page, "stray.safetensors")
    run_until_shown(page, "<img src=x")
    assert page.evaluate("window.injected") is None
    choose(page, "torn.safetensors")
    assert "download it again" in run_until_shown(page, "Failed:")
