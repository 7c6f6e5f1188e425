"""The /sdapi/v1/loragraft/ routes. They are public: what is pinned here must keep working."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

ROUTES = {
    "status": "GET",
    "summary": "GET",
    "report": "GET",
    "inspect?name=gold": "GET",
    "calibrate": "POST",
    "calibration?fingerprint=0": "DELETE",
}
SMALL = {"size": 64, "steps": 4}


@pytest.mark.parametrize("route", ROUTES)
def test_routes_need_the_webuis_login(webui, route):
    for auth in (None, ("tester", "wrong")):
        assert webui.call(ROUTES[route], f"loragraft/{route}", auth=auth).status_code == 401


def test_status(webui):
    status = webui.get("loragraft/status")
    assert set(status) >= {"version", "message", "layers", "calibration", "job", "report"}
    assert set(status["calibration"]) >= {"state", "progress", "id", "message"}
    (quantized,) = [row for row in status["layers"] if row["kind"].startswith("sdnq")]
    assert quantized["component"] == "transformer" and quantized["count"] >= 34


def test_the_status_asks_for_a_new_inspection_only_after_a_change(spoiled):
    def number():
        return spoiled.get("loragraft/status")["inspection"]

    first = number()
    spoiled.picture("<lora:gold:1>")
    assert number() == first
    spoiled.reload()
    assert number() != first


def test_report(webui):
    webui.picture("<lora:gold:0.5><lora:glow:1>", settings={"loragraft_mode": "svd", "loragraft_rank": 16})
    report = webui.get("loragraft/report")
    assert set(report) >= {"state", "headline", "warnings", "remarks", "calibration", "adapters"}
    gold, glow = report["adapters"]
    assert set(gold) >= {"name", "state", "headline", "seconds", "bytes", "layers", "skipped"}
    assert set(gold["layers"][0]) >= {"component", "name", "route", "exact", "rank", "bytes", "retained", "strength"}
    assert (gold["name"], gold["state"], gold["layers"][0]["strength"]) == ("gold", "exact", 0.5)
    assert (report["state"], report["headline"]) == ("compressed", glow["headline"])


def test_inspect_changes_nothing(webui):
    webui.post("options", loragraft_mode="svd", loragraft_rank=16)
    webui.picture("<lora:gold:1>")
    before = webui.probe("weights"), webui.probe("traces"), webui.get("loragraft/report")
    (glow,) = webui.get("loragraft/inspect", name="glow")["adapters"]
    assert (glow["state"], len(glow["layers"])) == ("compressed", 40)
    assert (webui.probe("weights"), webui.probe("traces"), webui.get("loragraft/report")) == before


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("gold", "exact"),
        ("glow", "% kept"),
        ("zeros", "no layer changed"),
        ("words_only", "no layer changed"),
        ("distilled", "handed back"),
        ("one_in_forty", "partial: 2% of the file applies"),
    ],
)
def test_inspect_gives_the_verdict_of_generating(webui, name, headline):
    webui.post("options", loragraft_mode="svd", loragraft_rank=16)
    foreseen = webui.get("loragraft/inspect", name=name)
    assert headline in foreseen["headline"]
    webui.picture(f"<lora:{name}:1>")
    report = webui.get("loragraft/report")
    for field in ("state", "headline", "warnings"):
        assert foreseen[field] == report[field]


def test_inspect_reads_the_values_and_the_trigger_words(webui):
    refused = webui.call("GET", "loragraft/inspect?name=nan")
    webui.picture("<lora:nan:1>")
    assert refused.status_code == 422
    assert webui.get("loragraft/report")["headline"].removeprefix("failed: ")[-30:] in refused.json()["detail"]
    assert webui.get("loragraft/inspect", name="triggered")["adapters"][0]["trigger_words"] == ["gilded"]


def test_inspect_takes_listed_names_only(webui):
    assert webui.get("loragraft/inspect", name="styles/my_lowpoly v1.5")["state"] == "exact"
    for name in (str(webui.loras / "gold.safetensors"), "../Lora/gold", "gold.safetensors", ""):
        assert webui.call("GET", "loragraft/inspect", params={"name": name}).status_code == 404
    logged = len(webui.log())
    torn = webui.call("GET", "loragraft/inspect?name=torn")
    assert "API error" not in webui.log()[logged:]
    assert torn.status_code == 422 and "torn.safetensors" in torn.json()["detail"]


def test_calibrate(spoiled):
    spoiled.picture("<lora:gold:1>")
    report = spoiled.get("loragraft/report")
    assert spoiled.call("POST", "loragraft/calibrate", json={"steps": 0}).status_code == 422
    status = spoiled.post("loragraft/calibrate", prompts=["sun", "frog"], **SMALL)
    assert (status["calibration"]["state"], status["job"]) == ("stored", None)
    assert spoiled.get("loragraft/report") == report
    assert spoiled.picture("<lora:gold:1>").fields["loragraft calibration id"] == status["calibration"]["id"]


def test_the_status_follows_the_setting_and_the_disk(spoiled):
    def now():
        status = spoiled.get("loragraft/status")
        return status["calibration"]["state"], status["jobs"].get("calibration", {}).get("message")

    spoiled.post("loragraft/calibrate", prompts=["sun"], **SMALL)
    assert now() == ("stored", "Calibrated.")
    spoiled.post("options", loragraft_calibration="off")
    assert now() == ("off", None)
    spoiled.post("options", loragraft_calibration="covariance")
    assert now()[0] == "stored"
    shutil.rmtree(spoiled.calibrations)
    assert now() == ("none", None)
    spoiled.calibrations.write_text("a file where the folder should be, which not even root can write into")
    refused = spoiled.call("POST", "loragraft/calibrate", json={"prompts": ["sun"], **SMALL})
    state, message = now()
    spoiled.calibrations.unlink()
    assert refused.status_code == 409 and state == "not stored" and "can't be written" in message


def test_stored_calibrations_are_listed_by_checkpoint_and_can_be_deleted(spoiled):
    (stored,) = spoiled.post("loragraft/calibrate", prompts=["sun"], **SMALL)["stored"]
    assert stored["name"] == "Diffusers/tiny-flux"
    assert stored["bytes"] == sum(path.stat().st_size for path in spoiled.calibrations.iterdir())
    spoiled.post("unload-checkpoint")
    assert spoiled.call("DELETE", "loragraft/calibration", params={"fingerprint": "*"}).status_code == 404
    deleted = spoiled.call("DELETE", "loragraft/calibration", params={"fingerprint": stored["fingerprint"]})
    assert deleted.json()["stored"] == [] and not list(spoiled.calibrations.iterdir())


def test_a_result_is_marked_once_its_model_has_gone(spoiled):
    spoiled.picture("<lora:gold:1>")
    before = spoiled.get("loragraft/status")["report"]
    assert spoiled.get("loragraft/report")["earlier_model"] is None
    spoiled.post("unload-checkpoint")
    assert spoiled.get("loragraft/report")["earlier_model"] == "Diffusers/tiny-flux"
    assert spoiled.get("loragraft/status")["report"] != before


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
            status = spoiled.get("loragraft/status")
            assert (status["job"], status["jobs"]["calibration"]["state"]) == (None, "waiting")
        finally:
            spoiled.probe("free_queue")
        assert inspecting.result()["state"] == "exact" and calibrating.result()["calibration"]["id"]
