import shutil

import numpy as np
import pytest
from PIL import Image

import loragraft
from loragraft import demo
from loragraft.cli.main import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_draws_what_the_library_draws(capsys):
    assert main(["generate", "a cat <lora:glow:0.8>", "--seed", "3", "--out", "new/cat.png"]) == 0
    pipeline = demo.load()
    loragraft.attach(pipeline, loragraft.Settings(capture=False)).apply({demo.LOKR: 0.8})
    expected = (demo.draw(pipeline, ["a cat"], 3)[0] * 255).round().permute(1, 2, 0)
    with Image.open("new/cat.png") as image:
        assert np.array_equal(image, expected)
        assert image.info["parameters"].startswith("a cat <lora:glow:0.8>\nSeed: 3")
        assert image.info["parameters"].endswith("loragraft keep: 0.95, loragraft accelerate: False")
    assert "'glow.safetensors': 40 layers" in capsys.readouterr().out


def test_a_model_folder_and_a_lora_folder_do_as_the_built_in_ones(tmp_path):
    shutil.copytree(demo.MODEL, "my model")
    (tmp_path / "loras").mkdir()
    shutil.copy(demo.LORA, "loras/mine.safetensors")
    own = ["--model", "my model", "--quantize", "uint4", "--device", "cpu", "--lora-dir", "loras"]
    assert main(["generate", "a fox <lora:mine>", *own, "--width", "64", "--height", "64", "--steps", "4"]) == 0
    assert main(["generate", "a fox <lora:gold>"]) == 0
    first, second = (np.array(Image.open(f"image-{number}.png"), float) for number in (1, 2))
    assert 0 < np.abs(first - second).mean() < 10, "only their padding differs"


def picture(tags):
    assert main(["generate", f"a cat {tags}", "--out", "cat.png"]) == 0
    with Image.open("cat.png") as image:
        return np.array(image)


def test_keys_and_block_weights_spell_the_same_request(capsys):
    plain = picture("<lora:gold>")
    for tags in ("<lora:gold:te=0:unet=1>", "<lora:gold:2:lbw=0.5>", "<lora:gold:1:lbw=1,2>"):
        assert np.array_equal(picture(tags), plain), tags
    assert "lbw is ignored" in capsys.readouterr().err


def test_a_schedule_sets_the_strength_of_each_step():
    pipeline = demo.load()
    graft = loragraft.attach(pipeline, loragraft.Settings(capture=False))
    strengths = [0, 0.5, 1, 1]

    def set_next_strength(*_):
        graft.apply({demo.LORA: strengths.pop(0)})

    pipeline.transformer.register_forward_pre_hook(set_next_strength)
    expected = (demo.draw(pipeline, ["a cat"], 0)[0] * 255).round().permute(1, 2, 0)
    assert not strengths
    assert np.array_equal(picture("<lora:gold:0@0,1@1>"), expected)


def test_a_path_and_the_word_lyco_name_an_adapter_too():
    plain = picture("<lora:glow:0.8>")
    assert np.array_equal(picture(f"<lyco:{demo.LOKR}:0.8>"), plain) and not np.array_equal(picture(""), plain)


def test_a_grid_holds_the_images_of_each_seed_and_strength():
    assert main(["generate", "a cat <lora:gold:0.5>", "--count", "2", "--out", "half.png"]) == 0
    assert main(["generate", "a cat <lora:gold>", "--count", "2", "--grid", "0,0.5", "--out", "grid.png"]) == 0
    cells = np.array(Image.open("grid.png"))[-128:]
    assert np.array_equal(cells[:64, :64], picture(""))
    assert np.array_equal(cells[:, 64:], np.concatenate([Image.open(f"half-{number}.png") for number in (1, 2)]))
    assert "Seed: 1," in Image.open("half-2.png").info["parameters"]


def test_a_negative_prompt_reaches_flux():
    assert main(["generate", "a cat", "--negative", "a dog", "--out", "negative.png"]) == 0
    with Image.open("negative.png") as image:
        assert not np.array_equal(image, picture("")) and "\nNegative prompt: a dog\n" in image.info["parameters"]


def test_a_subject_that_the_model_cannot_draw_is_pointed_out(capsys):
    assert main(["generate", "a cathedral", "--steps", "1"]) == 0
    assert "names.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a cat <lora:glwo:1>"], "did you mean 'glow'"),
        (["a cat <lora:cut>", "--lora-dir", "."], "cut.safetensors"),
        (["a cat", "--lora-dir", "nowhere"], "'nowhere': no such folder"),
        (["a cat <lora:glow>", "--model", "."], "give --lora-dir"),
        (["a cat", "--model", "./nowhere"], "no such folder"),
        (["a cat", "--model", "."], "neither model_index.json nor config.json"),
        (["a cat", "--model", "cut.safetensors"], "download it again"),
        (["a cat", "--model", str(demo.MODEL / "vae")], "not a text-to-image pipeline"),
        (["a cat", "--quantize", "uint99"], "'uint99'"),
        (["a cat", "--device", "abacus"], "'abacus'"),
        (["a cat", "--rank", "0"], "rank"),
        (["a cat", "--width", "8"], "multiples of 16"),
        (["a cat", "--grid", "0,1"], "it has none"),
        (["a cat", "--negative", "<lora:glow>"], "takes no tag"),
        (["a cat", "--negative", "a dog", "--true-cfg", "1"], "does nothing unless --true-cfg"),
        (["a cat", "--components", "."], "one .safetensors or .gguf file"),
        (["a cat <lyco:glow"], "<lyco: tag is not closed"),
        (["a cat", "--seed", "-1"], "--seed"),
        (["a cat", "--out", "cut.safetensors"], ".png"),
    ],
)
def test_bad_input_gets_its_cause_and_no_image(tmp_path, capsys, words, message):
    (tmp_path / "cut.safetensors").write_bytes(demo.LORA.read_bytes()[:20_000])
    assert main(["generate", *words]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["cut.safetensors"]


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [[], ["--offload"]])
def test_a_gpu_draws_what_the_cpu_draws(offload):
    prompt = "a fox <lora:glow>"
    assert main(["generate", prompt]) == 0
    assert main(["generate", prompt, "--device", "cuda", "--dtype", "float32", *offload]) == 0
    first, second = (np.array(Image.open(f"image-{number}.png"), float) for number in (1, 2))
    assert np.abs(first - second).mean() < 1
