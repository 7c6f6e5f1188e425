"""What a user is told about a file: its trigger words, and the remedy when it can't be used."""

import json
import logging
import os

import pytest

from loragraft import AdapterError, adapters
from loragraft.cli.main import main
from tests.adapters.helpers import KOHYA, attach, pair, raw_file, save

Q = "transformer_blocks.0.attn.to_q"
KOHYAS_COUNTS = {
    "ss_tag_frequency": json.dumps({"10_cats": {"mycat": 20, " sofa": 7, " solo": 20}, "2_misc": {"a": 1, "b": 1}}),
    "ss_dataset_dirs": json.dumps({"10_cats": {"n_repeats": 10, "img_count": 20}, "2_misc": {"img_count": 2}}),
}


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({}, []),
        ({"modelspec.trigger_phrase": "glow, neon light,"} | KOHYAS_COUNTS, ["glow", "neon light"]),
        ({"trigger_words": '["a, b", 3, "c"]'}, ["a, b", "c"]),
        (KOHYAS_COUNTS, ["mycat", "solo"]),
        ({"ss_tag_frequency": '{"1_ohwx": {"ohwx": 1}}'}, ["ohwx"]),
        ({"ss_tag_frequency": '{"a": [1], "b": {"x": "?", "y": 1}}', "ss_dataset_dirs": "[["}, []),
    ],
)
def test_trigger_words_are_those_stated_or_in_every_caption(metadata, words, tmp_path):
    assert adapters.describe(save(tmp_path, pair(Q)[0], **metadata)).trigger_words == words


@pytest.mark.parametrize("kept", [0, 5, 100, 2000, -1])
def test_a_part_of_a_file_is_to_be_downloaded_again(kept, tmp_path):
    path = save(tmp_path, pair(Q)[0])
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(AdapterError, match=r"download it again$"):
        adapters.describe(path)


@pytest.mark.parametrize(
    ("module", "width", "remedy"),
    [
        ("lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k", 2048, "load an SDXL model"),
        ("lora_unet_blocks_0_self_attn_q", 64, "load a Wan 2.x model"),
        ("lora_unet_double_blocks_0_img_attn_proj", 3072, "load the size or version of FLUX.1 that"),
        ("lora_unet_nowhere", 8, "load the model that it was trained on"),
    ],
)
def test_another_models_file_says_which_model_to_load(module, width, remedy, flux, tmp_path):
    with attach(flux) as graft, pytest.raises(AdapterError, match=remedy):
        graft.apply({save(tmp_path, pair(module, 64, width, names=KOHYA)[0]): 1.0})


STEERING = "\x1b[2J\nFORGED\x9b2J"
NAME = "a" + STEERING * (os.name != "nt")


def assert_is_text(*lines):
    assert all(line.isprintable() for line in lines)
    assert any(r"\x1b[2J\nFORGED" in line for line in lines)


def odd_dtype(folder, beside=()):
    listing = {f"{Q}.diff": {"dtype": STEERING, "shape": [1], "data_offsets": [0, 4]}}
    listing |= {key: {"dtype": "F32", "shape": [32], "data_offsets": [4, 132]} for key in beside}
    return raw_file(folder, listing, bytes(132), f"{NAME}.safetensors")


@pytest.mark.parametrize(
    "make",
    [odd_dtype, lambda at: save(at, pair(Q)[0], lora_adapter_metadata=json.dumps({"peft_type": STEERING}))],
)
def test_a_refusal_keeps_a_files_text_as_text(make, tmp_path, capsys):
    path = make(tmp_path)
    with pytest.raises(AdapterError) as refused:
        adapters.describe(path)
    assert main(["inspect", str(path)]) == 1
    (printed,) = capsys.readouterr().err.splitlines()
    assert_is_text(str(refused.value), printed)


def test_so_do_the_report_and_the_log(flux, tmp_path, caplog):
    with attach(flux) as graft:
        report = graft.apply({odd_dtype(tmp_path, ["transformer_blocks.0.attn.norm_q.diff"]): 1.0})
    assert report.warnings and caplog.messages
    assert_is_text(report.summary(), *report.warnings, *(each.reason for each in report.skipped), *caplog.messages)
    logging.getLogger("loragraft").warning("%s", STEERING)
    assert_is_text(caplog.messages[-1])
