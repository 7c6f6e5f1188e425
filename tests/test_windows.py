"""What Windows does differently: code pages, and files that can't be replaced or deleted while they are open.

These need only torch, and are the part of `python tools/run.py windows` that CI runs.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import loragraft
from loragraft.cli.main import main
from tests.calibration.support import attach, calibrate, correlated, mlp
from tests.support.files import write_lokr, write_lora

NAME = "猫 style.safetensors"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Müller 猫").mkdir()
    return tmp_path / "Müller 猫"


def test_redirected_output_holds_names_that_the_code_page_lacks(folder):
    write_lora(folder / NAME, mlp(), ["0"])
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(Path(loragraft.__file__).parents[1])}
    command = [sys.executable, "-m", "loragraft", "inspect", NAME]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    assert NAME in done.stdout.decode("utf-8")


def test_an_error_names_such_a_file(folder, capsys):
    (folder / NAME).write_bytes(b"<html>")
    assert main(["inspect", str(folder / NAME)]) == 1
    assert NAME in capsys.readouterr().err


def test_an_adapters_file_can_be_replaced_and_deleted_while_it_is_on(folder):
    model, x = mlp(), correlated(4)
    graft = attach(model, capture=False)
    write_lora(folder / NAME, model, ["0"])
    graft.apply({folder / NAME: 1})
    first = model(x)
    write_lora(folder / "new", model, ["0"], seed=1)
    (folder / "new").replace(folder / NAME)
    graft.apply({folder / NAME: 1})
    second = model(x)
    (folder / NAME).unlink()
    assert not torch.equal(first, second) and torch.equal(model(x), second)


def test_a_calibration_in_use_can_be_replaced_and_deleted(folder):
    model, twin = mlp(), mlp()
    writer = attach(model, folder)
    first = calibrate(writer, model, correlated(40)).id
    reader = attach(twin, folder)
    assert reader.calibrator.current().id == first
    second = calibrate(writer, model, correlated(40, seed=1)).id
    assert reader.calibrator.current().id == second != first
    shutil.rmtree(folder)


def test_an_export_replaces_a_file_that_is_on(folder):
    model, x = mlp(), correlated(4)
    graft = attach(model, capture=False)
    write_lokr(folder / "lokr.safetensors", model, ["0"])
    write_lora(folder / NAME, model, ["0"])
    graft.apply({folder / NAME: 1, folder / "lokr.safetensors": 1})
    both = model(x)
    graft.export(folder / NAME, rank=96, overwrite=True)
    graft.apply({folder / NAME: 1})
    torch.testing.assert_close(model(x), both, atol=1e-3, rtol=0)
    assert {path.name for path in folder.iterdir()} == {NAME, "lokr.safetensors"}


@pytest.mark.skipif(os.name != "nt", reason="other systems replace an open file")
def test_an_export_over_a_file_that_another_program_holds_says_so_and_loses_nothing(folder):
    model = mlp()
    graft = attach(model, capture=False)
    write_lora(folder / NAME, model, ["0"])
    before = (folder / NAME).read_bytes()
    graft.apply({folder / NAME: 0.5})
    with (
        (folder / NAME).open("rb"),
        pytest.raises(PermissionError, match=r"another program has it open.*猫 style"),
    ):
        graft.export(folder / NAME, overwrite=True)
    assert [path.read_bytes() for path in folder.iterdir()] == [before]
