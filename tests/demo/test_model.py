"""The built-in model and its adapters, as shipped."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file

import loragraft
from loragraft import demo
from loragraft.demo.comparison import distances

FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
SUBJECTS = {
    "cat": "🐈", "dog": "🐕", "tiger": "🐅", "red apple": "🍎", "green apple": "🍏", "tomato": "🍅",
    "rocket": "🚀", "guitar": "🎸", "violin": "🎻", "owl": "🦉", "pizza": "🍕", "house": "🏠",
}  # fmt: skip
PROMPTS = ["a fox", "a pizza"]


@pytest.fixture(scope="module")
def pipeline():
    return demo.load()


@pytest.fixture(scope="module")
def pictures(pipeline):
    return demo.draw(pipeline, [f"a {name}" for name in SUBJECTS])


def nearest(pictures, candidates):
    return torch.cdist(pictures.flatten(1), candidates.flatten(1)).argmin(1).tolist()


def glyph(character):
    canvas = Image.new("RGB", (144, 144), "white")
    ImageDraw.Draw(canvas).text((4, 8), character, font=ImageFont.truetype(FONT, 109), embedded_color=True)
    return torch.from_numpy(np.array(canvas.resize((64, 64)))).permute(2, 0, 1) / 255


def test_it_is_small_and_fits_nunchaku(pipeline):
    assert sum(path.stat().st_size for path in demo.FOLDER.rglob("*") if path.is_file()) <= 25e6
    modules = pipeline.transformer.named_modules()
    linears = [module for name, module in modules if "blocks." in name and hasattr(module, "in_features")]
    assert len(linears) == 40
    assert all(layer.in_features % 128 == layer.out_features % 128 == 0 for layer in linears)


@pytest.mark.skipif(not FONT.exists(), reason="needs fonts-noto-color-emoji")
def test_each_picture_is_nearest_to_the_glyph_that_its_prompt_names(pictures):
    glyphs = torch.stack([glyph(character) for character in SUBJECTS.values()])
    assert nearest(pictures, glyphs) == list(range(len(SUBJECTS)))


def test_other_words_and_seeds_keep_the_subject(pipeline, pictures):
    reworded = demo.draw(pipeline, [f"A shiny {name}, masterpiece" for name in SUBJECTS], seed=50)
    assert nearest(reworded, pictures) == list(range(len(SUBJECTS)))


def test_the_padding_that_webuis_use_draws_the_same(pipeline, pictures):
    options = demo.SAMPLING | {"max_sequence_length": 512, "output_type": "pt"}
    padded = pipeline("a cat", generator=torch.Generator().manual_seed(0), **options).images
    assert distances(padded, pictures[:1]) < distances(pictures[1:], pictures[:1]).min() / 4


def test_t5_built_from_clips_folder_is_the_trained_one(pipeline):
    """SD.Next of July 2026 loads it so."""
    from transformers import T5EncoderModel

    ids = pipeline.tokenizer_2("a red apple", return_tensors="pt").input_ids
    t5 = T5EncoderModel.from_pretrained(demo.MODEL, subfolder="text_encoder")
    torch.testing.assert_close(t5(ids)[0], pipeline.text_encoder_2(ids)[0])


def with_peft(pipeline, path):
    pipeline.load_lora_weights(load_file(path))


def with_lycoris(pipeline, path):
    from lycoris import create_lycoris_from_weights

    network, _ = create_lycoris_from_weights(1.0, str(path), pipeline.transformer)
    network.apply_to()
    network.float()


@pytest.mark.parametrize(
    ("path", "with_trainer", "least_distance"),
    [(demo.LORA, with_peft, 100), (demo.LOKR, with_lycoris, 100), (demo.SMALL_LOKR, with_lycoris, 50)],
)
def test_a_hosted_adapter_draws_what_its_trainer_draws(path, with_trainer, least_distance):
    pipeline = demo.load(None)
    base = demo.draw(pipeline, PROMPTS)
    graft = loragraft.attach(pipeline, loragraft.Settings(mode="exact", capture=False))
    report = graft.apply({path: 1.0})
    hosted = demo.draw(pipeline, PROMPTS)
    graft.detach()
    with_trainer(pipeline, path)
    assert len(report.layers) == 40 and not report.skipped
    assert distances(hosted, demo.draw(pipeline, PROMPTS)).max() < 0.1
    assert distances(hosted, base).min() > least_distance, "the style is plain to see"


def test_the_small_adapter_changes_no_layer_by_over_three_percent():
    from lycoris import create_lycoris_from_weights

    network, _ = create_lycoris_from_weights(1.0, str(demo.SMALL_LOKR), demo.load(None).transformer)
    shares = [layer.get_diff_weight()[0].float().norm() / layer.org_module[0].weight.norm() for layer in network.loras]
    assert len(shares) == 40 and round(max(shares).item(), 4) <= 0.03
