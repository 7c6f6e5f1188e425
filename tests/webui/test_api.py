"""The /sdapi/v1/loragraft/ routes. They are public: what is pinned here must keep working."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

ROUTES = {"status": "GET", "report": "GET", "inspect?name=gold": "GET", "calibrate": "POST"}
SMALL = {"size": 64, "steps": 4}


@pytest.mark.parametrize("route", ROUTES)
def test_routes_need_the_webuis_login(webui, route):
    for auth in (None, ("tester", "wrong")):
        assert webui.call(ROUTES[route], f"loragraft/{route}", auth=auth).status_code == 401


def test_status(webui):
    status = webui.get("loragraft/status")
    assert set(status) == {"version", "message", "layers", "calibration", "job", "report"}
    assert set(status["calibration"]) == {"state", "progress", "id", "message"}
    (quantized,) = [row for row in status["layers"] if row["kind"].startswith("sdnq")]
    assert quantized["component"] == "transformer" and quantized["count"] >= 34


def test_report(webui):
    webui.picture("<lora:gold:0.5><lora:glow:1>", settings={"loragraft_mode": "svd", "loragraft_rank": 16})
    report = webui.get("loragraft/report")
    assert set(report) == {"state", "headline", "warnings", "remarks", "calibration", "adapters"}
    gold, glow = report["adapters"]
    assert set(gold) == {"name", "state", "headline", "seconds", "bytes", "layers", "skipped"}
    assert set(gold["layers"][0]) >= {"component", "name", "route", "exact", "rank", "bytes", "retained", "strength"}
    assert (gold["name"], gold["state"], gold["layers"][0]["strength"]) == ("gold", "exact", 0.5)
    assert (report["state"], report["headline"]) == ("compressed", glow["headline"])


def test_inspect_changes_nothing(webui):
    webui.post("options", loragraft_mode="svd", loragraft_rank=16)
    webui.picture("<lora:gold:1>")
    before = webui.probe("weights"), webui.probe("traces"), webui.get("loragraft/report")
    (glow,) = webui.get("loragraft/inspect", name="glow")["adapters"]
    assert (glow["headline"], len(glow["layers"]), glow["layers"][0]["retained"]) == ("will be compressed", 40, None)
    assert (webui.probe("weights"), webui.probe("traces"), webui.get("loragraft/report")) == before


def test_inspect_takes_listed_names_only(webui):
    assert webui.get("loragraft/inspect", name="styles/my_lowpoly v1.5")["state"] == "exact"
    for name in (str(webui.loras / "gold.safetensors"), "../Lora/gold", "gold.safetensors", ""):
        assert webui.call("GET", "loragraft/inspect", params={"name": name}).status_code == 404
    torn = webui.call("GET", "loragraft/inspect?name=torn")
    assert torn.status_code == 422 and "torn.safetensors" in torn.json()["detail"]


def test_calibrate(spoiled):
    spoiled.picture("<lora:gold:1>")
    report = spoiled.get("loragraft/report")
    assert spoiled.call("POST", "loragraft/calibrate", json={"steps": 0}).status_code == 422
    status = spoiled.post("loragraft/calibrate", prompts=["sun", "frog"], **SMALL)
    assert (status["calibration"]["state"], status["job"]) == ("stored", None)
    assert spoiled.get("loragraft/report") == report
    assert spoiled.picture("<lora:gold:1>").fields["loragraft calibration id"] == status["calibration"]["id"]


def test_the_webuis_stop_ends_a_calibration(spoiled):
    spoiled.probe("interrupt_next_generation")
    stopped = spoiled.call("POST", "loragraft/calibrate", json=SMALL)
    assert stopped.status_code == 409 and "Stopped" in stopped.json()["detail"]
    assert spoiled.get("loragraft/status")["calibration"]["id"] is None
    assert spoiled.picture() == spoiled.base and spoiled.probe("traces") == 0


def test_work_on_the_model_waits_for_the_queue_but_status_does_not(spoiled):
    with ThreadPoolExecutor() as pool:
        spoiled.probe("hold_queue")
        try:
            inspecting = pool.submit(spoiled.get, "loragraft/inspect", name="gold")
            calibrating = pool.submit(spoiled.post, "loragraft/calibrate", prompts=["sun"], **SMALL)
            assert not wait([inspecting, calibrating], timeout=1).done
            assert spoiled.get("loragraft/status")["job"] is None
        finally:
            spoiled.probe("free_queue")
        assert inspecting.result()["state"] == "exact" and calibrating.result()["calibration"]["id"]
