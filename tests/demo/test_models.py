"""`--model` and its companions."""

import argparse
import shutil

import pytest
import torch

from loragraft import demo
from loragraft.cli import models


def load(*words, **options):
    parser = argparse.ArgumentParser()
    models.arguments(parser)
    return models.load(parser.parse_args([*map(str, words), "--device", "cpu"]), **options)


def sdnq_types(module):
    return {each.sdnq_dequantizer.weights_dtype for each in module.modules() if hasattr(each, "sdnq_dequantizer")}


@pytest.mark.parametrize(
    ("words", "types"),
    [([], {"uint4"}), (["--quantize", "none"], set()), (["--quantize", "int8", "--dtype", "bfloat16"], {"int8"})],
)
def test_the_built_in_model_is_quantized_as_asked(words, types):
    pipeline = load(*words)
    assert sdnq_types(pipeline.transformer) == types
    assert demo.draw(pipeline, ["a red apple"])[0, :, 32, 32].argmax() == 0


def test_a_checkpoint_saved_quantized_loads_so_and_is_not_quantized_again(tmp_path):
    from sdnq import save_sdnq_model

    save_sdnq_model(demo.load("uint3").transformer, str(tmp_path))
    assert sdnq_types(load("--model", tmp_path)) == {"uint3"}
    with pytest.raises(ValueError, match="quantized already"):
        load("--model", tmp_path, "--quantize", "int8")


def test_a_transformers_model_loads_as_its_own_class():
    assert type(load("--model", demo.MODEL / "text_encoder_2")).__name__ == "T5EncoderModel"


def test_an_outline_needs_no_weights(tmp_path):
    shutil.copytree(demo.MODEL, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    outline, real = models.load_without_weights(str(tmp_path / "model")), demo.load(None)
    assert type(outline).__name__ == "FluxPipeline"
    assert set(vars(outline)) == {"transformer", "vae", "text_encoder", "text_encoder_2"}
    for name, module in vars(outline).items():
        shapes = {key: tensor.shape for key, tensor in getattr(real, name).state_dict().items()}
        assert {key: tensor.shape for key, tensor in module.state_dict().items()} == shapes
        assert {parameter.device for parameter in module.parameters()} == {torch.device("meta")}


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ("[1]", "not a JSON object"), ('{"_class_name": "Abacus"}', "no model class 'Abacus'")],
)
def test_a_broken_config_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        models.load_without_weights(str(tmp_path))
