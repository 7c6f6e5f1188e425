"""Files that version 1 wrote must go on working. The samples were made from `original()` and `quantized()`."""

import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

import loragraft
from loragraft.convert.restore.journal import ResumeJournal, sample_of
from tests.support.models import error, quantize

SAMPLES = Path(__file__).parents[1] / "formats"
EYE = torch.eye(128)


def wave(rows, cols, pace):
    """Values that depend on no random generator. Such a matrix has rank 2."""
    return torch.sin(pace * torch.arange(rows * cols, dtype=torch.float64)).view(rows, cols).float()


def original():
    model = nn.Sequential(nn.Linear(128, 128, bias=False)).requires_grad_(False)
    model[0].weight.copy_(wave(128, 128, 0.7))
    return model


def quantized():
    return quantize(original(), "uint2", add_skip_keys=False)


def attach(model):
    return loragraft.attach(model, loragraft.Settings(capture=False))


def fields(path):
    with safe_open(path, "pt") as file:
        return file.metadata(), sorted(file.keys())


def test_an_export_of_version_1(tmp_path):
    model, sample = original(), SAMPLES / "export-v1.safetensors"
    graft, base = attach(model), model(EYE)
    graft.apply({sample: 1})
    assert error((model(EYE) - base).T, 0.5 * wave(128, 128, 0.3)) < 1e-5
    graft.export(tmp_path / "again.safetensors")
    (then, keys), (now, new_keys) = fields(sample), fields(tmp_path / "again.safetensors")
    assert then.keys() == now.keys() and keys == new_keys and then["loragraft.version"] == now["loragraft.version"]


def test_a_restore_of_version_1_works_and_is_known_as_this_models(tmp_path):
    model, path = quantized(), shutil.copy(SAMPLES / "restore-v1.safetensors", tmp_path)
    graft, before, (then, keys) = attach(model), error(model(EYE), original()(EYE)), fields(path)
    graft.apply({path: 1})
    assert error(model(EYE), original()(EYE)) < 0.9 * before
    graft.restore(original(), path, rank=4)
    assert fields(path) == (then, keys)


def test_a_stopped_restores_layer_of_version_1_is_taken_up_and_a_newer_one_is_not(tmp_path):
    model, journal = quantized(), ResumeJournal(tmp_path / "a.safetensors", "run")
    site, content = attach(model).model.components[""].sites["0"], (SAMPLES / "restore-v1.layer").read_bytes()
    journal.folder.mkdir()
    journal._path(site, 4).write_bytes(content)
    pair = journal.load(site, 4, sample_of(site.weight()))
    lost = original()[0].weight - site.weight()
    assert abs(pair.retained - (1 - error(pair.up @ pair.down, lost) ** 2)) < 1e-4
    journal._path(site, 4).write_bytes(content.replace(b'"loragraft.version":"1"', b'"loragraft.version":"2"'))
    assert journal.load(site, 4, sample_of(site.weight())) is None
