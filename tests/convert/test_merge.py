"""Resize and merge, judged by dense arithmetic and by the trainers' own forwards."""

import json
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import loragraft
from loragraft import AdapterError, Settings, adapters
from loragraft.convert import conversion, factoring
from loragraft.convert.conversion import Output
from loragraft.convert.merge import merge, resize
from loragraft.convert.naming import NeedsModel
from loragraft.deltas import LowRank, Weighting
from loragraft.files import tensors as tensor_files
from loragraft.graft import ShellGraft
from loragraft.host import DiffusersHost
from loragraft.hosting.request import parse
from loragraft.settings import READERS
from loragraft.solver import Solution, leading
from tests.convert.support import FUSED, effect, write_kohya_flux
from tests.convert.test_loaders import unet
from tests.support import oracles
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import error, run_flux, snapshot, tiny_flux

Q = "transformer_blocks.0.attn.to_q"
CPU = torch.device("cpu")
"""Where the solver is exact, and takes one layer at a time."""


@pytest.fixture
def model():
    return tiny_flux(None)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.safetensors"


def test_a_resized_file_keeps_its_keys_and_dtype_and_is_the_best_of_its_rank(model, source, out):
    deltas = write_kohya_flux(source, model, dtype=torch.float16)
    report = resize(source, Output(out, rank=3))
    written = load_file(out)
    assert written.keys() == load_file(source).keys() and not report.warnings
    assert {each.dtype for each in written.values() if each.dim()} == {torch.float16}
    found = effect(model, out, deltas)
    for parts in FUSED.values():
        whole = torch.cat([deltas[part] for part in parts])
        energies = torch.linalg.svdvals(whole).square()
        lost = error(torch.cat([found[part] for part in parts]), whole) ** 2
        assert lost == pytest.approx(float(energies[3:].sum() / energies.sum()), abs=1e-4)


def test_unsorted_directions_are_cut_to_the_best():
    torch.manual_seed(0)
    up, down, root = torch.linalg.qr(torch.randn(40, 8)).Q, torch.randn(8, 30), torch.rand(30)
    kept = leading(Solution(LowRank(up, down), 0.5), 3, Weighting(root))
    energies = torch.linalg.svdvals(down * root).square()
    share = float(energies[:3].sum() / energies.sum())
    assert kept.retained == pytest.approx(0.5 * share, abs=1e-5)
    assert error(kept.factors.dense() * root, up @ down * root) ** 2 == pytest.approx(1 - share, abs=1e-5)


@pytest.mark.parametrize("write", [partial(write_lora, rank=16), write_lokr])
def test_keep_gives_each_layer_the_least_rank_that_keeps_the_share(write, model, source, out, monkeypatch):
    monkeypatch.setattr(factoring, "FIRST_RANK", 4)  # so that the LoKr needs second and third attempts
    deltas = write(source, model, linears(model, "transformer_blocks.0.ff.") + linears(model, "attn.to_q"))
    report, found = resize(source, Output(out, keep=0.8, reader="diffusers"), device=CPU), effect(model, out, deltas)
    assert len(report.layers) == len(deltas)
    for layer in report.layers:
        energies = torch.linalg.svdvals(deltas[layer.name]).square()
        assert layer.rank == int((energies.cumsum(0) < 0.8 * energies.sum()).sum()) + 1
        assert layer.retained == pytest.approx(1 - error(found[layer.name], deltas[layer.name]) ** 2, abs=1e-4)
    assert {layer.rank for layer in resize(source, Output(out, 2, 0.8, overwrite=True)).layers} == {2}


@pytest.mark.parametrize("reader", [None, *READERS])
def test_dialects_and_families_merge_without_a_model(reader, model, tmp_path, out):
    a, b, c = (tmp_path / f"{name}.safetensors" for name in "abc")
    parts = [
        (0.5, write_kohya_flux(a, model)),
        (-1.0, write_lora(b, model, [Q, "transformer_blocks.1.attn.to_v", "single_transformer_blocks.0.attn.to_k"])),
        (2.0, write_lokr(c, model, [Q, "transformer_blocks.1.ff.net.2", "transformer_blocks.1.ff_context.net.0.proj"])),
    ]
    report = merge(parse({a: 0.5, b: -1, c: 2}), Output(out, reader=reader))
    assert all(layer.exact for layer in report.layers) and not report.warnings
    for name, found in effect(model, out, linears(model)).items():
        expected = sum((strength * deltas[name] for strength, deltas in parts if name in deltas), 0 * found)
        assert torch.allclose(found, expected, atol=1e-5), name


@pytest.mark.parametrize("family", ["locon-tucker", "loha", "loha-tucker", "lokr", "lokr-both", "lokr-tucker", "full"])
@torch.no_grad()
def test_a_unets_convolutions_keep_their_kernels(family, tmp_path, out):
    names = ["down_blocks.0.resnets.0.conv1", "up_blocks.0.resnets.0.conv_shortcut"]
    model = unet()
    oracle = oracles.write(family, tmp_path, oracles.tree({name: model.get_submodule(name) for name in names}))
    resize(oracle.path, Output(out, rank=64, reader="kohya"))
    shapes = sorted(value.shape[1:] for key, value in load_file(out).items() if "lora_down" in key)
    assert shapes == [(32, 3, 3), (128, 1, 1)]
    resize(oracle.path, Output(out, rank=64, overwrite=True))
    x = torch.randn(1, 32, 5, 5)
    expected = oracle.adapted.get_submodule(names[0])(x)
    graft = loragraft.attach(model, Settings(capture=False))
    assert not graft.apply({out: 1}).skipped
    assert error(model.get_submodule(names[0])(x), expected) < 1e-5


@pytest.mark.parametrize("family", ["dora", "oft", "ia3", "glora", "peft-dora"])
def test_families_that_depend_on_the_weights_need_the_model(family, model, tmp_path, out):
    oracle = oracles.write(family, tmp_path, oracles.float_twin(model, [Q]))
    with pytest.raises(NeedsModel, match="depends on the model's weights"):
        resize(oracle.path, Output(out, rank=128))
    graft = ShellGraft(DiffusersHost(model), Settings(capture=False))
    graft.convert(partial(resize, oracle.path), Output(out, rank=128))
    assert error(effect(model, out, [Q])[Q].T, oracle.change(Q, torch.eye(128))) < 2e-4


def test_a_fused_lora_is_fused_again_at_its_own_rank(model, source, out):
    write_kohya_flux(source, model)
    report = ShellGraft(DiffusersHost(model), Settings(capture=False)).convert(
        partial(merge, parse({source: 1})), Output(out)
    )
    assert [(layer.rank, layer.exact) for layer in report.layers] == [(8, True)] * 3


def test_refining_helps_and_leaves_the_model_and_its_calibration_alone(model, source, tmp_path):
    write_lokr(source, model, linears(model, "blocks"), size=0.5)
    write_lora(other := tmp_path / "other.safetensors", model, [Q])
    graft = ShellGraft(DiffusersHost(model), Settings(data_dir=tmp_path / "data"))

    def run():
        return [run_flux(model, seed) for seed in range(1, 9)]

    with graft.calibrating():
        run()
    graft.apply({other: 1})
    stored = {path: path.read_bytes() for path in (tmp_path / "data").rglob("*.*")}
    before, output, settings = snapshot(model), run_flux(model), graft.settings
    paths = [tmp_path / f"{name}.safetensors" for name in ("plain", "calibrated", "refined")]
    resize(source, Output(paths[0], rank=16))
    graft.convert(partial(resize, source), Output(paths[1], rank=16))
    graft.convert(partial(resize, source), Output(paths[2], rank=16), refine=run)
    assert snapshot(model) == before and torch.equal(run_flux(model), output) and graft.settings == settings
    assert stored and stored == {path: path.read_bytes() for path in (tmp_path / "data").rglob("*.*")}

    def outputs(path):
        graft.apply({path: 1})
        return torch.cat([run_flux(model, seed) for seed in (20, 21, 22)])

    plain, calibrated, refined = (error(outputs(path), outputs(source)) for path in paths)
    assert refined < calibrated < plain


def test_trigger_words_are_kept(model, tmp_path, out):
    a, b, c = (tmp_path / f"{name}.safetensors" for name in "abc")
    tags = {"ss_tag_frequency": json.dumps({"10_ink": {"sumi-e": 9}}), "ss_network_dim": "8"}
    write_kohya_flux(a, model, **tags)
    write_kohya_flux(b, model, **{"modelspec.trigger_phrase": "猫, ohwx"})
    write_kohya_flux(c, model, trigger_words="blurry")
    resize(a, Output(out, rank=2))
    with safe_open(out, "pt") as file:
        assert tags.keys() & file.metadata().keys() == {"ss_tag_frequency"}
    assert adapters.describe(out).trigger_words == ["sumi-e"]
    merge(parse({a: 1, b: 0.5, c: -0.2}), Output(out, overwrite=True))
    assert adapters.describe(out).trigger_words == ["sumi-e", "猫", "ohwx"]


def test_a_file_much_larger_than_its_source_is_said_with_a_remedy(model, source, out, monkeypatch):
    monkeypatch.setattr(conversion, "LARGE_BYTES", 100_000)
    write_lokr(source, model, linears(model, "attn"))
    (warning,) = merge(parse({source: 1}), Output(out)).warnings
    resize(source, Output(out, rank=32, overwrite=True))
    assert f"at rank 32 it would have {out.stat().st_size / 1e6:.1f} MB" in warning


def test_files_are_read_as_the_work_goes(model, tmp_path, out, monkeypatch):
    monkeypatch.setattr(tensor_files, "BATCH_BYTES", 1)
    read, counts, start = [], [], tensor_files.TensorReader._start
    monkeypatch.setattr(tensor_files.TensorReader, "_start", lambda *args: read.append(1) or start(*args))
    a, b, names = tmp_path / "a.safetensors", tmp_path / "b.safetensors", linears(model)
    write_lora(a, model, names)
    write_lokr(b, model, names)
    merge(
        parse({a: 1, b: 1}),
        Output(out, rank=2),
        progress=lambda done, total: counts.append((done, total, len(read))),
        device=CPU,
    )
    assert [count[:2] for count in counts] == [(done + 1, len(names)) for done in range(len(names))]
    assert all(groups <= 2 * (done + 2) for done, _, groups in counts)


def test_refusals(model, source, tmp_path, out):
    write_kohya_flux(source, model)
    other = tmp_path / "other.safetensors"

    def pair(stem, width):
        save_file({f"{stem}.lora_down.weight": torch.ones(2, width), f"{stem}.lora_up.weight": torch.ones(8, 2)}, other)

    pair("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k", 768)
    with pytest.raises(AdapterError, match=r"for SD 1\.5, and 'in\.safetensors' for FLUX\.1"):
        merge(parse({source: 1, other: 1}), Output(out))
    pair("lora_unet_double_blocks_1_img_mlp_2", 64)
    with pytest.raises(AdapterError, match="for another model"):
        merge(parse({source: 1, other: 1}), Output(out))
    pair("lora_unet_some_new_layer", 8)
    with pytest.raises(NeedsModel, match="some_new_layer can't be told"):
        resize(other, Output(out, rank=1, reader="diffusers"))
    with pytest.raises(AdapterError, match="nothing changes"):
        merge(parse([(source, 1), (source, -1)]), Output(out, rank=4))
    for size in ({}, {"keep": 95}, {"keep": 0}, {"rank": 0}):
        with pytest.raises(ValueError, match=r"rank|keep"):
            resize(source, Output(out, **size))
    assert not out.exists()
