"""Strengths, stacks and switches, as users make them."""

import copy
import math
import os

import pytest
import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import load_file, save_file

import loragraft
from loragraft import AdapterError, Settings, Use
from loragraft.hosting import prepare
from loragraft.solver import single
from tests.support.files import linears, write_lora
from tests.support.models import changes, error, quantize, run_flux, tiny_flux

ROUTES = pytest.mark.parametrize("route", ["branch", "fold"])


def attach(model, **options):
    return loragraft.attach(model, Settings(capture=False, **options))


def counting(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs))
    return calls


@ROUTES
def test_alternating_sets_neither_drift_nor_grow(model, lora, lokr, route):
    """User case U17."""
    graft, rounds = attach(model, route=route, rank=8), []
    for index in range(100):
        seen = []
        for request in ({lora: 1.0}, {lora: 1.0, lokr: 1.0}, {}):
            report = graft.apply(request)
            if index in (0, 99):
                seen.append((run_flux(model).tolist(), [(row.rank, row.bytes) for row in report.layers]))
        rounds.append(seen)
    assert rounds[0] == rounds[-1]


def test_neither_a_new_strength_nor_a_return_reads_or_solves(model, lora, lokr, monkeypatch):
    """User case U18."""
    reads, solves = counting(monkeypatch, prepare, "resolve"), counting(monkeypatch, single, "solve_one")
    graft = attach(model, mode="svd", rank=8)
    graft.apply({lokr: 1.0})
    solved = len(solves)
    for request in ({lokr: 0.8}, {lora: 1.0}, {lokr: 1.0}):
        graft.apply(request)
    assert solved > 0
    assert (len(reads), len(solves)) == (2, solved)


@ROUTES
def test_a_slider_is_linear_and_zero_is_the_base(model, tmp_path, route):
    """User case U22."""
    names = linears(model, "transformer_blocks.0.attn")
    deltas = write_lora(path := tmp_path / "slider.safetensors", model, names, size=0.5)
    base, graft = run_flux(model), attach(model, route=route)
    for strength in (-4, -1, 0.001, 4):
        graft.apply({})
        # By way of another strength, so that the quick path is what is measured.
        found = changes(model, names, lambda s=strength: [graft.apply({path: each}) for each in (1, s)])
        assert max(error(found[name], strength * deltas[name]) for name in names) < 2e-3
    assert graft.apply({path: 0}).layers == []
    assert torch.equal(run_flux(model), base)


@ROUTES
def test_each_adapter_of_a_stack_keeps_its_strength(model, tmp_path, route):
    """User case U27."""
    a, b, names = tmp_path / "a.safetensors", tmp_path / "b.safetensors", linears(model, "blocks.1")
    first = write_lora(a, model, [name for name in names if "attn" in name], rank=4, seed=1)
    second = write_lora(b, model, names, rank=16, seed=2)
    graft = attach(model, route=route)
    graft.apply({b: 0.7})
    alone = run_flux(model)
    for request in ({a: 0.3, b: 0.7}, {b: 0.7, a: 0.3}):
        graft.apply({})
        found = changes(model, names, lambda request=request: graft.apply(request))
        assert max(error(found[name], 0.3 * first.get(name, 0) + 0.7 * second[name]) for name in names) < 2e-3
    graft.apply({b: 0.7})
    assert torch.equal(run_flux(model), alone)


def test_blocks_multiply_the_strength_and_the_last_match_wins(model, lora):
    blocks = {"transformer_blocks": 0.5, "*.to_q": 3.0, "transformer_blocks.1": 0.0, "transformer_blocks.10": 9.0}
    report = attach(model).apply({lora: Use(2.0, blocks=blocks)})
    strengths = {row.name: row.strength for row in report.layers}
    assert strengths["transformer_blocks.0.attn.to_k"] == 1.0
    assert strengths["transformer_blocks.0.attn.to_q"] == 6.0
    assert strengths["single_transformer_blocks.1.attn.to_k"] == 2.0
    assert not any(name.startswith("transformer_blocks.1") for name in strengths)
    assert "no block 'transformer_blocks.10'" in report.warnings[0]


@pytest.mark.parametrize(
    "use",
    [math.nan, 10**400, "1", None, Use(1.0, text_encoder=math.nan), Use(blocks={"a": 1e9}), Use(max_rank=0)],
    ids=lambda use: str(use)[:40],
)
def test_a_bad_strength_is_refused_by_file(model, lora, use):
    with pytest.raises(AdapterError, match=r"lora\.safetensors: .*must be"):
        attach(model).apply({lora: use})


@pytest.mark.parametrize("options", [{"mode": "fast"}, {"route": "x"}, {"rank": 0}, {"rank": 1.5}, {"calibration": 1}])
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Settings(**options)


def test_a_file_replaced_under_its_name_size_and_date_is_read_again(model, lora):
    graft, names, before = attach(model), linears(model, "attn"), lora.stat()
    graft.apply({lora: 1.0})
    graft.apply({})
    deltas = write_lora(lora, model, names, seed=5)
    os.utime(lora, ns=(before.st_atime_ns, before.st_mtime_ns))
    found = changes(model, names, lambda: graft.apply({lora: 1.0}))
    assert max(error(found[name], deltas[name]) for name in names) < 2e-3


def test_inspect_foresees_the_report_on_a_meta_model(lora, lokr):
    real = tiny_flux(None)
    save_file(load_file(lokr) | {"lycoris_transformer_blocks_0_attn_to_q.diff_b": torch.ones(128)}, lokr)
    with torch.device("meta"):
        empty = FluxTransformer2DModel.from_config(real.config)
    for path, options in ((lora, {}), (lokr, {}), (lokr, {"mode": "svd", "rank": 8})):
        foreseen = attach(empty, **options).inspect(path)
        applied = attach(real, **options).apply({path: 1.0})
        assert applied.layers
        assert [(row.name, row.route, row.exact) for row in foreseen.layers] == [
            (row.name, row.route, row.exact) for row in applied.layers
        ]


def test_a_model_quantized_after_attaching_is_looked_at_anew(model, lora):
    attach(model).apply({lora: 1.0})
    late = tiny_flux(None)
    graft = attach(late)
    graft.apply({lora: 1.0})
    quantize(late)
    graft.apply({lora: 1.0})
    assert torch.equal(run_flux(late), run_flux(model))
    graft.detach()
    assert torch.equal(run_flux(late), run_flux(tiny_flux()))


def test_attaching_again_detaches_the_earlier_graft(model, lora):
    base, earlier = run_flux(model), attach(model)
    earlier.apply({lora: 1.0})
    attach(model)
    assert torch.equal(run_flux(model), base)
    with pytest.raises(RuntimeError, match="detached"):
        earlier.apply({lora: 1.0})


def test_a_deep_copy_keeps_the_adapter_and_is_its_own(model, lora):
    graft = loragraft.attach(model)  # capturing
    graft.apply({lora: 1.0})
    adapted, twin = run_flux(model), copy.deepcopy(model)
    graft.apply({lora: 0.1})
    assert torch.equal(run_flux(twin), adapted)


@pytest.mark.parametrize("patched", ["before", "after"])
def test_someone_elses_forward_patch_keeps_running(model, lora, patched):
    layer, graft, x = model.transformer_blocks[0].attn.to_q, attach(model), torch.randn(3, 128)
    base = layer(x)
    graft.apply({lora: 1.0})
    change = layer(x) - base
    if patched == "before":
        graft.apply({})
    inner = layer.forward
    layer.forward = lambda rows: inner(rows) + 1
    for _ in range(2):
        graft.apply({lora: 1.0})
        assert error(layer(x) - base - 1, change) < 1e-3
        graft.apply({})
        assert torch.equal(layer(x), base + 1)


def test_a_tilde_is_the_home_folder_as_in_export_or_else_part_of_the_name(model, lora, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(lora.parent))
    graft = attach(model)
    assert graft.apply({f"~/{lora.name}": 1.0}).layers
    with pytest.raises(AdapterError, match="no such file"):
        graft.apply({"~missing.safetensors": 1.0})
