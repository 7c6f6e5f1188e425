"""The seven invariants of docs/architecture.md, on real SDNQ layers. tests/trust puts them under strain."""

import gc
import logging
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import loragraft
from loragraft import AdapterError, Settings
from loragraft.routes.layer import Layer
from loragraft.solver import driver
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import changes, error, run_flux, snapshot

EVERY_WAY = pytest.mark.parametrize(
    "options", [{"route": "branch"}, {"route": "fold", "rank": 8}, {"mode": "svd", "rank": 8}], ids=str
)


def attach(model, **options):
    return loragraft.attach(model, Settings(capture=False, **options))


@EVERY_WAY
def test_stored_tensors_are_never_written(model, lora, lokr, options):
    stored, base = snapshot(model)[0], run_flux(model)
    attach(model, **options).apply({lora: 1.0, lokr: 0.5})
    assert not torch.equal(run_flux(model), base)
    assert snapshot(model)[0] == stored


@EVERY_WAY
def test_removal_is_bit_exact_and_state_follows_the_request_alone(model, lora, lokr, options):
    base, graft = run_flux(model), attach(model, **options)
    graft.apply({lokr: 0.7})
    first = run_flux(model)
    for request in ({lora: 1.0, lokr: 0.7}, {lokr: -2.0}, {lokr: 0.7}):
        graft.apply(request)
        last = run_flux(model)
    assert torch.equal(last, first)
    graft.apply({})
    assert torch.equal(run_flux(model), base)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no such|not exist|not found"), ("cut", "cut short"), ({"foreign.weight": torch.ones(4, 4)}, "")],
)
def test_a_bad_file_is_named_and_changes_nothing(model, lora, lokr, tmp_path, content, cause):
    bad = tmp_path / "bad one.safetensors"
    if content == "cut":
        bad.write_bytes(lora.read_bytes()[:-100])
    elif content:
        save_file(content, bad)
    graft = attach(model)
    graft.apply({lora: 1.0})
    before = run_flux(model)
    with pytest.raises(AdapterError, match=rf"(?is)bad one\.safetensors.*({cause})"):
        graft.apply({lokr: 1.0, bad: 1.0})
    assert torch.equal(run_flux(model), before)


def test_unused_keys_are_reported_with_one_warning(model, lora, caplog):
    stray = {"nowhere.lora_A.weight": torch.ones(2, 8), "nowhere.lora_B.weight": torch.ones(8, 2)}
    save_file(load_file(lora) | stray, lora)
    graft = attach(model)
    with caplog.at_level(logging.WARNING, "loragraft"):
        reports = [graft.apply({lora: strength}) for strength in (1.0, 0.5)]
    for report in reports:
        assert {each.key for each in report.skipped if each.reason and each.adapter == str(lora)} == set(stray)
        assert "2 keys skipped" in report.summary()
    assert len(caplog.records) == 1


@EVERY_WAY
def test_exact_unless_the_report_says_how_much_was_kept(model, tmp_path, options):
    names = linears(model, "transformer_blocks.0.attn")
    deltas = write_lokr(path := tmp_path / "a.safetensors", model, names)
    graft, reports = attach(model, **options), []
    found = changes(model, names, lambda: reports.append(graft.apply({path: 1.0})))
    assert {row.name for row in reports[0].layers} == set(names)
    for row in reports[0].layers:
        assert row.exact == ("rank" not in options)
        assert row.route == options.get("route", "branch")
        if row.exact:
            assert error(found[row.name], deltas[row.name]) < 2e-3
        else:
            assert 1 - error(found[row.name], deltas[row.name]) ** 2 == pytest.approx(row.retained, abs=0.01)
            assert row.bytes <= 8 * sum(deltas[row.name].shape) * 4


def test_dense_weights_are_held_a_bounded_batch_at_a_time(model, tmp_path, monkeypatch):
    names = linears(model, "attn")
    write_lora(path := tmp_path / "dora.safetensors", model, names, rank=16)
    save_file(load_file(path) | {f"{name}.dora_scale": torch.ones(128, 1) for name in names}, path)
    monkeypatch.setattr(driver, "WAITING_BYTES", 2 * 128 * 128 * 4)
    weight, made, alive = Layer.weight, [], []

    def counted(layer):
        made.append(weakref.ref(dense := weight(layer).clone()))
        alive.append(sum(reference() is not None for reference in made))
        return dense

    monkeypatch.setattr(Layer, "weight", counted)
    attach(model, mode="svd", rank=4).apply({path: 1.0})
    gc.collect()
    assert len(made) >= len(names) > 20
    assert max(alive) <= 6
    assert not any(reference() is not None for reference in made)


@EVERY_WAY
@pytest.mark.parametrize("ending", ["empty request", "detach"])
def test_idle_leaves_nothing_on_the_model(model, lora, lokr, options, ending):
    before, graft = snapshot(model), attach(model, **options)
    graft.apply({lora: 1.0, lokr: 1.0})
    assert snapshot(model) != before
    graft.detach() if ending == "detach" else graft.apply({})
    assert snapshot(model) == before
