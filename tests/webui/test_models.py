"""Models come and go: loading, offload, swaps, calibration and restarts."""

import pytest

from tests.webui.harness import WebUI, wait_for

FOLDED = {"loragraft_mode": "svd", "loragraft_route": "fold", "loragraft_rank": 64}
UNSEEN = ["rocket", "red apple", "dog face", "fire"]


def calibration(webui):
    return webui.get("loragraft/status")["calibration"]


def test_the_whole_story(spoiled):
    """Load, generate until calibration is stored, restart, and see the weighted SVD land nearer its target."""
    webui = spoiled
    webui.reload(loragraft_capture=True)
    assert calibration(webui)["state"] == "capturing" and webui.probe("traces") > 0
    assert webui.picture() == webui.base
    assert 0 < calibration(webui)["progress"] < 1
    subjects = iter(["sun", "ghost", "pizza", "frog", "red heart", "robot", "grapes", "bus"] * 5)
    while calibration(webui)["state"] == "capturing":
        webui.picture(subject=next(subjects), steps=8)
    wait_for(lambda: calibration(webui)["state"] == "stored")
    stored = calibration(webui)["id"]
    assert webui.probe("traces") == 0

    webui.stop()
    webui.start(loragraft_capture=True)
    assert (calibration(webui)["state"], calibration(webui)["id"], webui.probe("traces")) == ("stored", stored, 0)

    def draw(settings):
        return [webui.picture("<lora:glow:1>", subject, settings, seed=100) for subject in UNSEEN]

    targets = draw({"loragraft_mode": "exact"})
    weighted, plain = draw(FOLDED), draw(FOLDED | {"loragraft_calibration": "off"})
    assert "fold" in {layer["route"] for layer in webui.get("loragraft/report")["adapters"][0]["layers"]}
    assert weighted[0].fields["loragraft calibration id"] == stored
    assert "loragraft calibration id" not in plain[0].fields
    nearer, further = (
        sum(picture.distance(target) for picture, target in zip(pictures, targets, strict=True)) / len(targets)
        for pictures in (weighted, plain)
    )
    print(f"mean distance from the exact LoKr: weighted {nearer:.2f}, plain {further:.2f}")
    assert 0 < nearer < further


def test_a_calibration_never_takes_effect_within_an_image(spoiled):
    tags, squeezed = "<lora:singles:1@0,0.5@1>", {"loragraft_mode": "svd", "loragraft_rank": 4}
    settings = squeezed | {"loragraft_capture": True}
    uncalibrated = spoiled.picture(tags, settings=squeezed, steps=20)
    for _ in range(8):
        picture = spoiled.picture(tags, settings=settings, steps=20)
        if "loragraft calibration id" in picture.fields:
            break
        assert picture == uncalibrated and picture.fields["loragraft calibration"] == "off"
    assert picture != uncalibrated


@pytest.mark.parametrize("mode", ["balanced", "sequential", "model", "group"])
def test_offload(spoiled, mode):
    if not spoiled.real and mode in ("model", "group"):
        pytest.skip("the stand-in has two modes; the library's own tests cover the others")
    spoiled.reload(diffusers_offload_mode=mode, loragraft_capture=True)
    if mode == "sequential":
        spoiled.probe("run_offloaded_on_cpu")
    for route in ("auto", "fold"):
        assert spoiled.picture("<lora:gold:1>", settings={"loragraft_route": route}).distance(spoiled.gold) < 0.05
    assert spoiled.picture("<lora:gold:1@0,1@1>").distance(spoiled.gold) < 0.05
    assert spoiled.picture() == spoiled.base
    assert 0 < calibration(spoiled)["progress"] < 0.5  # 16 of 48 forwards


def test_an_unloaded_model_is_freed(spoiled):
    spoiled.picture("<lora:gold:1@0,0@1><lora:glow:1>", settings={"loragraft_capture": True})
    spoiled.probe("drop_the_webuis_references")
    assert spoiled.probe("living_denoisers") == spoiled.probe("living_grafts") == 1
    spoiled.post("unload-checkpoint")
    status = spoiled.get("loragraft/status")
    assert (status["layers"], status["calibration"]) == ([], None) and "No model" in status["message"]
    assert spoiled.call("GET", "loragraft/inspect?name=gold").status_code == 409
    assert spoiled.probe("living_grafts") == 0
    spoiled.probe("drop_the_webuis_references")
    assert spoiled.probe("living_denoisers") == 0


@pytest.mark.parametrize("change", ["swap_denoiser", "compile_denoiser"])
def test_a_denoiser_changed_without_notice(spoiled, change):
    falling = spoiled.picture("<lora:gold:1@0,0@1>")
    spoiled.probe(change)
    assert spoiled.picture("<lora:gold:1>") == spoiled.gold
    assert spoiled.picture("<lora:gold:1@0,0@1>") == falling
    assert spoiled.picture() == spoiled.base


def test_a_float_model_is_left_to_the_webui(spoiled):
    spoiled.reload(sdnq_quantize_weights=[], loragraft_capture=True)
    base, picture = spoiled.picture(), spoiled.picture("<lora:native:1>")
    assert picture != base and "not quantized" in picture.fields["loragraft"]
    assert spoiled.get("loragraft/inspect", name="gold")["state"] == "handed back"
    assert spoiled.probe("traces") == 0 and calibration(spoiled) is None
    assert spoiled.call("POST", "loragraft/calibrate").status_code == 409


def test_a_quantized_text_encoder_alone_is_no_reason_to_take_over(spoiled):
    spoiled.reload(sdnq_quantize_weights=["TE"], loragraft_capture=True)
    assert any(row["kind"].startswith("sdnq") for row in spoiled.get("loragraft/status")["layers"])
    reach = {"lora_apply_te": True}
    for tags, settings in (("<lora:native:1>", reach), ("<lora:t5:1>", {})):
        result = spoiled.picture(tags, settings=settings).fields["loragraft"]
        assert result == "left to SD.Next: the adapters change no quantized layer" and spoiled.probe("traces") == 0
    assert spoiled.picture("<lora:t5:1>", settings=reach).fields["loragraft"] == "exact"
    spoiled.picture()
    assert spoiled.probe("traces") == 0


def test_a_later_releases_own_capture_rests_while_loragraft_hosts(spoiled):
    if spoiled.real:
        pytest.skip("July's release has none")
    spoiled.reload(standin_release="current")
    spoiled.picture()
    resting = spoiled.probe("foreign_hooks")
    spoiled.picture("<lora:native:1>", settings={"loragraft_enabled": False})
    running = spoiled.probe("foreign_hooks")
    spoiled.post("options", standin_release="july")
    assert resting == 0 < running


def test_it_stands_down_on_a_seam_that_it_does_not_know(server, tmp_path):
    other = WebUI(tmp_path, server.real)
    other.install()
    try:
        other.start(probe_changes_the_seam=True, sd_checkpoint_autoload=False)
        assert other.probe("registered") == "ExtraNetworkLora"
        assert other.call("GET", "loragraft/status").status_code == 404
    finally:
        other.stop()
    (line,) = [line for line in other.log().splitlines() if "loragraft:" in line]
    assert "standing down" in line and "activate() takes (p, params_list, stage)" in line
