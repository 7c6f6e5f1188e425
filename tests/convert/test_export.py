"""What an export holds, judged by the trainers' own forwards and by dense arithmetic."""

import gc
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import loragraft
from loragraft import AdapterError, Settings, Use
from loragraft.files import atomic
from tests.support import oracles
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import error, run_flux, snapshot, tiny_flux

Q = "transformer_blocks.0.attn.to_q"


def attach(model, **settings):
    return loragraft.attach(model, Settings(**{"capture": False} | settings))


def products(path):
    """Each layer's dense change, by module path."""
    tensors = load_file(path)
    stems = [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]
    return {
        stem.removeprefix("transformer."): tensors[f"{stem}.lora_B.weight"].float().flatten(1)
        @ tensors[f"{stem}.lora_A.weight"].float().flatten(1)
        for stem in stems
    }


@pytest.mark.parametrize("family", ["locon", "loha", "lokr-whole", "dora", "dora-lokr-input", "boft", "glora", "ia3"])
def test_any_family_becomes_an_exact_lora(family, model, tmp_path, out):
    names = [Q, "single_transformer_blocks.1.proj_mlp"]
    oracle = oracles.write(family, tmp_path, oracles.float_twin(model, names))
    graft = attach(model)
    graft.apply({oracle.path: -0.7})
    report = graft.export(out)
    assert [(layer.name, layer.exact, layer.retained) for layer in report.layers] == [(n, True, 1) for n in names]
    assert not report.skipped and not report.warnings
    x = torch.eye(128)
    for name, found in products(out).items():
        assert error(found.T, -0.7 * oracle.change(name, x)) < 2e-4


@pytest.mark.parametrize("family", ["locon-tucker", "lokr", "full"])
def test_convolutions_and_biases(family, tmp_path, out):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 8, 1)).requires_grad_(False)
    oracle = oracles.write(family, tmp_path, model)
    graft, x = attach(model), torch.randn(2, 8, 6, 6)
    graft.apply({oracle.path: 1})
    report = graft.export(out)
    assert load_file(out)["0.lora_A.weight"].shape[1:] == (8, 3, 3)
    assert any("biases" in warning for warning in report.warnings) == (family == "full")
    graft.apply({out: 1})
    assert error(model(x), oracle.adapted(x).detach()) < 1e-5


def test_a_stack_keeps_each_strength_and_block_weight(model, tmp_path, out):
    a = write_lora(tmp_path / "a.safetensors", model, linears(model, "attn"))
    b = write_lora(tmp_path / "b.safetensors", model, linears(model, "attn.to_"), rank=16, seed=1)
    graft = attach(model)
    off = {"transformer_blocks.1": 0, "single_transformer_blocks": 2}
    graft.apply({tmp_path / "a.safetensors": Use(0.3, blocks=off), tmp_path / "b.safetensors": 0.7})
    hosted, before = run_flux(model), snapshot(model)
    report = graft.export(out)
    assert snapshot(model) == before and torch.equal(run_flux(model), hosted)
    found = products(out)
    assert error(found[Q], 0.3 * a[Q] + 0.7 * b[Q]) < 1e-6
    assert {layer.rank for layer in report.layers} == {4, 16, 20}
    assert "transformer_blocks.1.attn.add_q_proj" not in found
    graft.apply({out: 1})
    assert error(run_flux(model), hosted) < 1e-5


def test_it_says_what_was_kept_where_the_rank_is_short(model, tmp_path, out):
    deltas = write_lokr(tmp_path / "a.safetensors", model, linears(model, "attn.to_q"))
    graft = attach(model, rank=8, calibration="off")
    graft.apply({tmp_path / "a.safetensors": 2})
    report, found = graft.export(out), products(out)
    for layer in report.layers:
        energies = torch.linalg.svdvals(deltas[layer.name]).square()
        assert (layer.exact, layer.rank) == (False, 8)
        assert layer.retained == pytest.approx(1 - error(found[layer.name], 2 * deltas[layer.name]) ** 2, abs=1e-5)
        assert layer.retained == pytest.approx(float(energies[:8].sum() / energies.sum()), abs=1e-4)
    assert len(report.layers) == 4 and "compressed to rank 8" in report.summary()


def test_it_starts_from_the_files_and_uses_the_calibration(model, tmp_path):
    write_lokr(tmp_path / "a.safetensors", model, linears(model, "transformer_blocks.1"), size=0.1)
    graft, request = attach(model, mode="exact"), {tmp_path / "a.safetensors": 1}
    with graft.calibrating():
        for seed in range(1, 9):
            run_flux(model, seed)
    graft.apply(request)
    target, errors = run_flux(model), {}
    for kind, rank in (("off", 16), ("covariance", 16), ("covariance", 128)):
        graft.settings = Settings(mode="svd", rank=2, calibration=kind, capture=False)
        graft.apply(request)
        path = tmp_path / f"{kind}{rank}.safetensors"
        report = graft.export(path, rank=rank)
        assert any(layer.weighting == "covariance" for layer in report.layers) == (kind != "off" and rank == 16)
        graft.settings = Settings(capture=False)
        graft.apply({path: 1})
        errors[kind, rank] = error(run_flux(model), target)
    assert errors["covariance", 128] < 1e-5 < errors["covariance", 16] < 0.9 * errors["off", 16]


def test_exact_mode_compresses_only_at_a_named_rank(model, tmp_path, out):
    write_lokr(tmp_path / "a.safetensors", model, [Q])
    graft = attach(model, mode="exact", rank=8)
    graft.apply({tmp_path / "a.safetensors": 1})
    with pytest.raises(AdapterError, match=f"{Q} needs more than rank 8"):
        graft.export(out)
    assert not graft.export(out, rank=8).layers[0].exact


def test_an_adapters_own_limit_holds(model, tmp_path, out):
    write_lokr(tmp_path / "a.safetensors", model, [Q])
    graft = attach(model)
    graft.apply({tmp_path / "a.safetensors": Use(1, max_rank=5)})
    assert graft.export(out).layers[0].rank == 5


def test_what_a_lora_cannot_hold_is_named(model, tmp_path, out):
    norm = "transformer_blocks.0.attn.norm_q"
    tensors = {f"{Q}.diff": torch.eye(128), f"{norm}.diff": torch.ones(32), "nowhere.diff": torch.ones(2, 2)}
    save_file(tensors, tmp_path / "a.safetensors")
    graft = attach(model)
    graft.apply({tmp_path / "a.safetensors": 1})
    report = graft.export(out)
    assert {each.key for each in report.skipped} == {norm, "nowhere.diff"}
    assert all("a.safetensors" in each.reason for each in report.skipped) and report.warnings
    assert list(products(out)) == [Q]


def test_a_control_lora_keeps_its_width(model, tmp_path, out):
    wide = {"x_embedder.lora_A.weight": torch.randn(4, 32), "x_embedder.lora_B.weight": torch.randn(128, 4) / 50}
    save_file(wide, tmp_path / "control.safetensors")
    write_lora(tmp_path / "a.safetensors", model, ["x_embedder"])
    graft = attach(model)
    graft.apply({tmp_path / "control.safetensors": 1, tmp_path / "a.safetensors": 0.5})
    hosted = run_flux(model, channels=32)
    graft.export(out)
    graft.apply({out: 1})
    assert error(run_flux(model, channels=32), hosted) < 1e-5


def test_fused_projections_are_written_once(tmp_path, out):
    model = tiny_flux(None)
    deltas = write_lora(tmp_path / "a.safetensors", model, [Q])
    model.fuse_qkv_projections()
    graft = attach(model)
    graft.apply({tmp_path / "a.safetensors": 1})
    graft.export(out)
    assert list(products(out)) == [Q] and error(products(out)[Q], deltas[Q]) < 1e-6


def test_float16_holds_a_tiny_change(tmp_path, out):
    model = tiny_flux(None, dtype=torch.float16)
    deltas = write_lora(tmp_path / "a.safetensors", model, [Q])
    graft = attach(model)
    graft.apply({tmp_path / "a.safetensors": 1e-5})
    graft.export(out)
    assert {tensor.dtype for tensor in load_file(out).values()} == {torch.float16}
    assert error(products(out)[Q], 1e-5 * deltas[Q]) < 2e-3


@pytest.fixture
def hosting(model, tmp_path):
    write_lokr(tmp_path / "a.safetensors", model, linears(model, "attn.to_q"))
    graft = attach(model)
    graft.apply({tmp_path / "a.safetensors": 1})
    return graft


def test_it_overwrites_only_when_asked(hosting, out):
    out.parent.mkdir()
    out.write_bytes(b"mine")
    with pytest.raises(FileExistsError, match=out.name):
        hosting.export(out)
    assert out.read_bytes() == b"mine"
    mode = out.stat().st_mode
    hosting.export(out, overwrite=True)
    assert len(products(out)) == 4 and out.stat().st_mode == mode


def test_a_file_that_appears_meanwhile_is_kept(hosting, out):
    with pytest.raises(AdapterError, match="exists"):
        hosting.export(out, progress=lambda done, total: out.write_bytes(b"theirs"))
    assert [file.read_bytes() for file in out.parent.iterdir()] == [b"theirs"]


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(fault, hosting, out, monkeypatch):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise fault

    out.parent.mkdir()
    out.write_bytes(b"old")
    gc.collect()  # a graft that another test left saves its calibration when freed, and would meet this writer
    monkeypatch.setattr(atomic, "save_file", half_written)
    with pytest.raises(type(fault)):
        hosting.export(out, overwrite=True)
    assert [file.read_bytes() for file in out.parent.iterdir()] == [b"old"]


def test_progress_counts_and_may_stop(hosting, out):
    calls = []

    def progress(done, total):
        calls.append((done, total))
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hosting.export(out, progress=progress)
    assert calls == [(1, 4), (2, 4), (3, 4)] and not list(out.parent.iterdir())


def test_refusals(hosting, tmp_path, out):
    with pytest.raises(AdapterError, match=r"must end in \.safetensors"):
        hosting.export(tmp_path / "a.pt")
    with pytest.raises(ValueError, match="rank"):
        hosting.export(out, rank=0)
    for request in ({tmp_path / "a.safetensors": 0}, {}):
        hosting.apply(request)
        with pytest.raises(AdapterError, match="nothing"):
            hosting.export(out)
    assert not out.exists()


def test_the_file_names_its_sources_but_not_their_folder(hosting, tmp_path, out):
    hosting.export(out)
    with safe_open(out, "pt") as file:
        metadata = file.metadata()
    assert (metadata["loragraft.format"], metadata["loragraft.version"]) == ("export", "1")
    assert "a.safetensors" in metadata["loragraft.sources"] and os.fspath(tmp_path) not in str(metadata)
