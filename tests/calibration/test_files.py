"""The file format: its samples stay readable, and its reader has one way to fail."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from loragraft.calibration import CalibrationError, file
from loragraft.calibration.prompts import read_prompts
from tests.calibration.support import attach, formula_model, is_hooked, second_moment, statistic, true_moment
from tests.support.models import error

SAMPLES = Path(__file__).parents[1] / "formats"
SAMPLE = SAMPLES / "calibration-v1-covariance.safetensors"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["layers", "tokens", "samples"]), inner)
    ),
    max_leaves=6,
)


def sample_model():
    """What the samples are calibrations of, and on what. Neither depends on an RNG."""
    model = torch.nn.Sequential(torch.nn.utils.skip_init(torch.nn.Linear, 12, 4, bias=False)).requires_grad_(False)
    model[0].weight.copy_(torch.arange(48.0).view(4, 12) / 64)
    return model, (torch.arange(40.0)[:, None] * torch.arange(1.0, 13) % 7 - 2)


@pytest.mark.parametrize("kind", ["covariance", "rms"])
def test_version_1_is_still_found_and_means_the_same(tmp_path, kind):
    sample = SAMPLES / f"calibration-v1-{kind}.safetensors"
    (tmp_path / f"{file.read(sample).checkpoint}.safetensors").write_bytes(sample.read_bytes())
    model, x = sample_model()
    graft = attach(model, tmp_path, calibration=kind)
    found = statistic(graft, "0")
    assert not is_hooked(model) and found.tokens == 40 and found.weighting("covariance").source == kind
    assert error(found.rms, true_moment(x).diagonal().sqrt()) < 1e-6
    assert kind == "rms" or error(second_moment(found), true_moment(x)) < 0.01


def test_version_2_is_still_found_and_means_the_same(tmp_path):
    sample = SAMPLES / "calibration-v2-svd.safetensors"
    (tmp_path / f"{file.read(sample).checkpoint}-00000000.safetensors").write_bytes(sample.read_bytes())
    model, x = formula_model()
    graft = attach(model, tmp_path)
    status = graft.calibrator.status()
    assert status.provisional and status.adapters == ("style.safetensors",)
    assert error(second_moment(statistic(graft, "0")), true_moment(x)) < 0.01


def refused_or_sound(path):
    try:
        calibration = file.read(path)
    except CalibrationError as refusal:
        assert path.name in str(refusal)
    else:
        assert calibration.id == file.read(SAMPLE).id


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_damaged_bytes(tmp_path_factory, data):
    content = bytearray(SAMPLE.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.sampled_from([1, 1, 1, 8]))] = data.draw(st.binary(min_size=1, max_size=1))
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    path.write_bytes(content)
    refused_or_sound(path)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_well_formed_nonsense(tmp_path_factory, data):
    tensors = load_file(SAMPLE)
    with safe_open(SAMPLE, "pt") as opened:
        metadata = opened.metadata()
    name = data.draw(st.sampled_from([*sorted(tensors), *sorted(metadata)]))
    if data.draw(st.booleans()):
        (tensors if name in tensors else metadata).pop(name)
    elif name in tensors:
        shape = data.draw(st.sampled_from([(), (0,), (12,), (12, 12), (12, 0)]))
        dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int8, torch.bool]))
        tensors[name] = torch.full(shape, data.draw(st.sampled_from([torch.nan, -1.0, 1e38, 1.0]))).to(dtype)
    else:
        metadata[name] = data.draw(JSON.map(json.dumps) | st.just("[" * 100_000))
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    save_file(tensors, path, metadata)
    refused_or_sound(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_prompt_lists_as_windows_editors_save_them(tmp_path, encoding):
    path, mark = tmp_path / "prompts.txt", "\ufeff" * (encoding == "utf-16-be")
    path.write_bytes(f"{mark}a café\r\n\r\n  猫 #1 \r\n".encode(encoding))
    assert read_prompts(path) == ["a café", "猫 #1"]


@pytest.mark.parametrize(("content", "cause"), [(b"\r\n", "no prompt"), ("café".encode("cp1252"), "UTF-8")])
def test_a_bad_prompt_list_is_named(tmp_path, content, cause):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"list.txt.*{cause}"):
        read_prompts(tmp_path / "list.txt")
