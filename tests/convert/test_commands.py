"""The commands that write a LoRA, on the built-in model."""

import re
import shutil

import pytest
from safetensors.torch import load_file

import loragraft
from loragraft import demo
from loragraft.cli import calibrate
from loragraft.cli.main import main
from tests.support.models import error

PROMPTS = ["a cat", "a rocket"]


def load_a_copy(pipeline, file):
    """diffusers keeps a file mapped, and Windows then lets nobody replace it."""
    copy = shutil.copy(file, file.with_name("copy.safetensors"))
    pipeline.load_lora_weights(copy.parent, weight_name=copy.name)


def test_an_exported_stack_draws_the_same_picture_in_diffusers(out, capsys):
    assert main(["export", f"{demo.LOKR}:0.5", str(demo.LORA), "--quantize", "none", "-o", str(out)]) == 0
    assert "exact" in capsys.readouterr().out
    ours, theirs = demo.load(None), demo.load(None)
    loragraft.attach(ours, loragraft.Settings(mode="exact", capture=False)).apply({demo.LOKR: 0.5, demo.LORA: 1})
    load_a_copy(theirs, out)
    assert error(demo.draw(theirs, PROMPTS), demo.draw(ours, PROMPTS)) < 1e-3

    assert main(["export", str(demo.LOKR), "-o", str(out)]) == 1
    assert "exists" in capsys.readouterr().err
    assert main(["export", str(demo.LOKR), "-o", str(out), "--overwrite", "--rank", "8"]) == 0
    assert "Least kept" in capsys.readouterr().out


def test_resize_and_merge_need_no_model_and_say_the_size(out, capsys):
    assert main(["merge", f"{demo.LOKR}:0.5", str(demo.LORA), "--for", "diffusers", "-o", str(out)]) == 0
    said = capsys.readouterr()
    assert f"{out.stat().st_size / 1e6:.1f} MB; a lower --rank" in said.out and "it would have" in said.err
    ours, theirs = demo.load(None), demo.load(None)
    loragraft.attach(ours, loragraft.Settings(mode="exact", capture=False)).apply({demo.LOKR: 0.5, demo.LORA: 1})
    load_a_copy(theirs, out)
    assert error(demo.draw(theirs, PROMPTS), demo.draw(ours, PROMPTS)) < 1e-2
    assert (
        main(["resize", str(demo.LORA), "--keep", "0.9", "--save-dtype", "bfloat16", "--overwrite", "-o", str(out)])
        == 0
    )
    assert "Least kept: 90." in capsys.readouterr().out and out.stat().st_size < demo.LORA.stat().st_size
    assert main(["inspect", str(out)]) == 0 and re.search(r"ranks +\d+ to \d+ \(", capsys.readouterr().out)


def test_extract_refines_on_its_base(tmp_path, out, capsys):
    tuned = demo.load(None)
    tuned.load_lora_weights(demo.LORA.parent, weight_name=demo.LORA.name)
    tuned.fuse_lora()
    tuned.unload_lora_weights()
    tuned.transformer.save_pretrained(tmp_path / "tuned")
    words = ["extract", "--base", str(demo.MODEL), "--tuned", str(tmp_path / "tuned"), "--rank", "2", "--overwrite"]
    base, target, errors = demo.load(None), demo.draw(tuned, PROMPTS), []
    for more in ([], ["--refine", "--count", "4", "--data-dir", str(tmp_path / "data")]):
        assert main([*words, *more, "-o", str(out)]) == 0
        assert ("covariance" in capsys.readouterr().out) == bool(more)
        loragraft.attach(base, loragraft.Settings(capture=False)).apply({out: 1})
        errors.append(error(demo.draw(base, PROMPTS), target))
    assert errors[1] < 0.75 * errors[0] and not list((tmp_path / "data").rglob("*.*"))


def test_restore_calibrates_and_brings_pictures_nearer(out, capsys, monkeypatch):
    monkeypatch.setattr(calibrate, "DEFAULT_COUNT", 8)
    patterns = ["--skip", "norm_out", "--layer-rank", "*.to_q=8", "--skip", "*.to_q", "--layer-rank", "*.to_q=16"]
    assert main(["restore", "--quantize", "uint2", "--rank", "32", *patterns, "-o", str(out)]) == 0
    assert "covariance" in capsys.readouterr().out
    assert len(load_file(out)["transformer.transformer_blocks.0.attn.to_q.lora_A.weight"]) == 16
    pipeline, target = demo.load("uint2"), demo.draw(demo.load(None), PROMPTS)
    before = error(demo.draw(pipeline, PROMPTS), target)
    loragraft.attach(pipeline, loragraft.Settings(capture=False)).apply({out: 1})
    assert error(demo.draw(pipeline, PROMPTS), target) < 0.8 * before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["export", "missing.safetensors:0.5"], "missing.safetensors: no such file"),
        (["export", f"{demo.LORA}:nan"], "strength"),
        (["export", str(demo.LORA), "--rank", "0"], "rank"),
        (["resize", str(demo.LORA)], "give --rank"),
        (["resize", str(demo.LORA), "--keep", "95"], "such as 0.95"),
        (["resize", str(demo.LORA), "--rank", "2", "--refine"], "--refine needs --model"),
        (["resize", str(demo.LORA), "--rank", "2", "--refine", "--model", "flux.gguf"], "needs --components"),
        (["merge", str(demo.LORA), "--steps", "2"], "go with --refine"),
        (["extract", "--base", "./missing", "--tuned", ".", "--rank", "2"], "no such file"),
        (["restore", "--model", "./quantized"], "--reference"),
        (["restore", "--reference", "./missing"], "no such file"),
        (["restore", "--reference", str(demo.LORA)], "not this model's float original"),
    ],
)
def test_mistakes_get_one_line(words, cause, out, capsys):
    assert main([*words, "-o", str(out)]) == 1
    assert cause in capsys.readouterr().err and not out.exists()
