"""The forms of a request: pairs, state dicts and the hub; and holding one for a thread."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import loragraft
from loragraft import AdapterError, Settings, Use
from loragraft.files import hub
from tests.support.models import error, run_flux, tiny_flux


@pytest.fixture
def graft(model):
    return loragraft.attach(model, Settings(capture=False))


def output_with(graft, model, request):
    graft.apply(request)
    return run_flux(model)


def test_a_source_that_comes_twice_adds_up_and_is_reported_twice(graft, model, lora):
    report = graft.apply([(lora, 0.25), (lora, torch.tensor(0.5))])
    assert [each.adapter for each in report.adapters] == [str(lora), f"{lora} (2)"]
    assert error(run_flux(model), output_with(graft, model, {lora: 0.75})) < 1e-5


def test_one_file_goes_on_both_experts(lora):
    pipeline = type("WanPipeline", (), {})()
    pipeline.transformer, pipeline.transformer_2 = tiny_flux(), tiny_flux()
    base, graft = run_flux(pipeline.transformer), loragraft.attach(pipeline, Settings(capture=False))
    graft.apply([(lora, Use(component="transformer")), (lora, Use(component="transformer_2"))])
    assert torch.equal(run_flux(pipeline.transformer), run_flux(pipeline.transformer_2))
    assert not torch.equal(run_flux(pipeline.transformer), base)


def test_a_state_dict_acts_as_its_file_and_is_not_shared_with_the_caller(graft, model, lora, tmp_path):
    expected = output_with(graft, model, {lora: 1.0})
    tensors = {key: value.clone() for key, value in load_file(lora).items()}
    assert torch.equal(output_with(graft, model, [(tensors, 1.0)]), expected)
    for key, value in tensors.items():
        if "lora_B" in key:
            value.numpy()[:] *= 2
    assert torch.equal(run_flux(model), expected)
    assert error(output_with(graft, model, [(tensors, 0.5)]), expected) < 1e-5, "the next request sees the change"
    assert graft.inspect(tensors).summary().startswith("'state dict': ")
    graft.export(tmp_path / "out.safetensors")
    assert error(output_with(graft, model, {tmp_path / "out.safetensors": 1.0}), expected) < 1e-3


def test_a_state_dict_takes_no_config_from_the_working_folder(graft, model, lora, tmp_path, monkeypatch):
    tensors = {f"base_model.model.{key.removeprefix('transformer.')}": value for key, value in load_file(lora).items()}
    expected = output_with(graft, model, {lora: 1.0})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 40}))
    assert torch.equal(output_with(graft, model, [(tensors, 1.0)]), expected)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("a.safetensors", r"needs strengths, as in \{'a.safetensors': 1.0\}"),
        (None, "NoneType is no request"),
        (["a.safetensors"], "'a.safetensors' is not a pair"),
        (("ab", 0.8), "'ab' is not a pair"),
        ([(3, 1.0)], "not int"),
        ({"to_q.lora_A.weight": torch.ones(2, 2)}, "looks like a state dict"),
    ],
)
def test_a_request_of_the_wrong_form_is_told_the_right_one(graft, request_, message):
    with pytest.raises(TypeError, match=message):
        graft.apply(request_)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder of "owner/repo" in a cache that huggingface_hub reads offline."""
    root, commit = tmp_path / "hub" / "models--owner--repo", "a" * 40
    (root / "snapshots" / commit).mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub._download.cache_clear()
    return root / "snapshots" / commit


def test_a_hub_id_finds_its_only_adapter_or_the_named_one(graft, model, lora, lokr, repository):
    shutil.copy(lora, repository / "a [v2].safetensors")
    assert torch.equal(output_with(graft, model, {"hf://owner/repo": 1.0}), output_with(graft, model, {lora: 1.0}))
    shutil.copy(lokr, repository / "b.safetensors")
    named = output_with(graft, model, {"hf://owner/repo@main/b.safetensors": 1.0})
    assert torch.equal(named, output_with(graft, model, {lokr: 1.0}))
    for source, message in [
        ("hf://owner/repo/", r"has 2 such files; name one, as in hf://owner/repo/a \[v2\]"),
        ("hf://owner/repo/c.safetensors", "no such file"),
        ("hf://owner/other", "can't be downloaded"),
        ("hf://repo", "write hf://owner/repo"),
    ]:
        with pytest.raises(AdapterError, match=message):
            graft.apply({source: 1.0})


def test_using_puts_back_what_was_on_after_an_error_and_without_its_file(graft, model, lora, lokr):
    other, earlier = output_with(graft, model, {lokr: 1.0}), output_with(graft, model, {lora: 0.5})
    with graft.using({lora: 1.0}):
        assert not torch.equal(run_flux(model), earlier)
    assert torch.equal(run_flux(model), earlier)
    lora.unlink()
    with pytest.raises(KeyError), graft.using({lokr: 1.0}) as report:
        assert isinstance(report, loragraft.Report) and torch.equal(run_flux(model), other)
        raise KeyError
    assert torch.equal(run_flux(model), earlier)


def test_threads_that_use_one_model_each_get_their_own_output(graft, model, lora, lokr):
    requests = [{lora: 1.0}, {lokr: 1.0}, {lora: -1.0}, {}]
    expected = [output_with(graft, model, request) for request in requests]

    def serve(request):
        with graft.using(request):
            time.sleep(0.02)  # long enough for another thread to apply its own, if it could
            return run_flux(model)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(serve, requests * 2), expected * 2))


def test_the_types_for_annotations_load_no_torch_until_named(graft):
    assert isinstance(graft, loragraft.Graft)
    code = "import sys, loragraft; loragraft.Report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
