"""`loragraft calibrate`, on the built-in model."""

import pytest

from loragraft import demo
from loragraft.calibration import file
from loragraft.cli import models
from loragraft.cli.main import main
from tests.calibration.support import attach, is_hooked
from tests.calibration.test_files import SAMPLE


@pytest.fixture(scope="module")
def pipeline():
    return demo.load()


@pytest.fixture
def calibrate(pipeline, monkeypatch, tmp_path):
    monkeypatch.setattr(models, "load", lambda args: pipeline)
    return lambda folder, *words: main(["calibrate", "--data-dir", str(tmp_path / folder), *map(str, words)])


def only(folder):
    (path,) = folder.iterdir()
    return path


def test_it_stores_what_the_next_load_finds(calibrate, pipeline, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_bytes("cat\r\nrocket\r\n".encode("utf-16"))
    assert calibrate("a", "--prompts", tmp_path / "prompts.txt", "--steps", 3) == 0
    printed, graft = capsys.readouterr(), attach(pipeline, tmp_path / "a")
    assert graft.calibrator.current().id in printed.out and "2/2" in printed.err
    assert graft.calibrator.current().forwards == 6 and not is_hooked(pipeline.transformer)
    graft.detach()


def test_a_stopped_run_goes_on_from_its_next_prompt(calibrate, pipeline, tmp_path):
    prompts = []

    def stop_at_the_third(*_):
        prompts.append(None)
        if len(prompts) == 3:
            raise KeyboardInterrupt

    with pipeline.text_encoder.register_forward_pre_hook(stop_at_the_third):
        assert calibrate("a", "--count", 4, "--steps", 2) == 130 and only(tmp_path / "a").suffix == ".partial"
        assert calibrate("a", "--count", 4, "--steps", 2) == 0
    assert len(prompts) == 5 and file.read(only(tmp_path / "a")).forwards == 8


def test_adding_and_merging(calibrate, tmp_path, capsys):
    for folder, *words in (("a", "--seed", 1), ("b", "--seed", 2), ("b", "--add")):
        assert calibrate(folder, "--count", 1, "--steps", 2, *words) == 0
    assert calibrate("a", "--merge", only(tmp_path / "b")) == 0
    assert calibrate("a", "--merge", only(tmp_path / "b"), SAMPLE) == 1 and SAMPLE.name in capsys.readouterr().err
    assert file.read(only(tmp_path / "a")).forwards == 6


def test_a_folder_that_takes_no_file_is_a_failure(calibrate, tmp_path, capsys):
    (tmp_path / "file").write_text("x")
    assert calibrate("file", "--count", 1, "--steps", 1) == 1 and "can't be written" in capsys.readouterr().err
