import os
import re
from pathlib import Path

import torch
from PIL import Image

from loragraft import demo
from loragraft.cli.demo import PROMPTS
from loragraft.cli.main import main
from loragraft.demo.comparison import Comparison, calibration_prompts, distances
from loragraft.demo.sheet import CELL


def test_the_demo_writes_its_sheet_and_prints_every_distance(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / "new")]) == 0
    printed = capsys.readouterr().out
    small, large, restore = (
        {label: float(value) for label, value in re.findall(r"^  (.+?) +distance ([\d.]+)$", section, re.M)}
        for section in printed.split("\n\n")[1:4]
    )
    default, merged = "loragraft's default (stays exact)", "merged, rounded to nearest"
    assert 3 * small[default] < small[merged] < small["no adapter"]
    assert small[default] < small["merged, rounded stochastically"] < small[merged]
    plain, rms, covariance = (
        large[f"{kind} SVD, rank 32"] for kind in ("plain", "RMS-weighted", "covariance-weighted")
    )
    assert large[default] < covariance < min(rms, plain)
    assert large[default] < large[merged]
    assert restore["uint4, without restore"] < restore["uint2 with restore, rank 32"] < restore["uint2"]
    assert "'dusk', 3.0% of the weights' norm" in printed
    with Image.open(tmp_path / "new/demo.png") as sheet:
        assert sheet.width > len(PROMPTS) * CELL and sheet.height > 10 * CELL
    assert not list(Path(os.environ["LORAGRAFT_DATA_DIR"]).iterdir()), "the user's calibration is left alone"


def test_calibration_sees_none_of_the_sheets_subjects():
    assert not {prompt.split(" ", 1)[1] for prompt in PROMPTS} & {prompt[2:] for prompt in calibration_prompts()}


def test_merging_is_a_fair_baseline(tmp_path, monkeypatch):
    """Where requantizing loses next to nothing, it must give the exact adapter's picture."""
    monkeypatch.setattr("loragraft.demo.comparison.CALIBRATION_PROMPTS", 2)
    comparison = Comparison("int12", ["a fox"], tmp_path)
    target, _ = comparison.hosted(demo.LOKR, 0.7, mode="exact")
    assert distances(comparison.requantized(demo.LOKR, 0.7), target) < 0.2
    target, _ = comparison.hosted(demo.SMALL_LOKR, mode="exact")
    assert distances(comparison.in_float(demo.SMALL_LOKR), target) < 0.2


def test_distance_is_in_levels_of_255():
    black = torch.zeros(2, 3, 4, 4)
    assert distances(black + torch.tensor([1.0, 0.0]).view(2, 1, 1, 1), black).tolist() == [255, 0]
