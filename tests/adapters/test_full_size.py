"""Every architecture on diffusers' class at its published size, on the meta device. A small model hides mistakes."""

import re

import diffusers
import pytest
import torch
from diffusers.loaders import lora_conversion_utils, single_file_model

from loragraft import AdapterError, adapters
from loragraft.adapters.architectures import ARCHITECTURES
from tests.adapters.converted import CASES
from tests.adapters.helpers import attach, hollow_file, lora_shapes, on_meta, pipeline

ROWS = {"lumina2": 3840}  # what its converter insists on; the others can split FLUX.1's 21504
NOT_COVERED = {
    "ControlNetModel": "a ControlNet, not a denoiser",
    "SparseControlNetModel": "a ControlNet, not a denoiser",
    "ZImageControlNetModel": "a ControlNet, not a denoiser",
    "MotionAdapter": "a store of weights, which run in a UNetMotionModel",
    "QwenImageTransformer2DModel": "its converter changes no name",
    "MotifVideoTransformer3DModel": "its converter changes no name",
}
# The word in a LoRA converter's name: the case that has its names, or the test that runs it.
LORA_CONVERTERS = {
    **{name: name for name in ("flux2", "flux3", "lumina2", "wan", "hidream", "ltx2", "anima", "krea2")},
    **dict.fromkeys(("flux", "kontext"), "flux1"),
    "hunyuan_video": "hunyuan-video",
    "ltxv": "ltx",
    "qwen": "qwen21",
    "z_image": "z-image",
    "minimax_h3": "minimax",
    "unet": "sdxl",
}
LORA_CONVERTERS_RUN_HERE = {
    "ideogram4": ("Ideogram4Transformer2DModel", "diffusion_model.", {"layers.1.attention.o": (4608, 4608)}),
    "ace_step": (
        "AceStepTransformer1DModel",
        "base_model.model.",
        {"layers.1.self_attn.k_proj": (1024, 2048), "layers.1.cross_attn.o_proj": (2048, 2048)},
    ),
}
FOR_ANY_MODEL = {
    "_convert_non_diffusers_lora_to_diffusers",
    "_convert_non_diffusers_lokr_to_diffusers",
    "_convert_text_encoder_lora_key",
}


def test_every_checkpoint_converter_of_diffusers_is_covered_or_excluded():
    covered = {(class_name, convert.name) for _, convert, class_name, _ in CASES.values()}
    missing = [
        name
        for name, entry in single_file_model.SINGLE_FILE_LOADABLE_CLASSES.items()
        if not name.startswith("Autoencoder")
        and name not in NOT_COVERED
        and (name, entry["checkpoint_mapping_fn"].__name__) not in covered
    ]
    assert missing == []


def test_so_is_every_lora_converter():
    assert set(LORA_CONVERTERS.values()) <= CASES.keys()
    known = re.compile(
        "|".join(f"_{word}_(control_)?lo(ra|kr)_" for word in (*LORA_CONVERTERS, *LORA_CONVERTERS_RUN_HERE))
    )
    names = {name for name in vars(lora_conversion_utils) if name.startswith("_convert_")}
    assert [name for name in names - FOR_ANY_MODEL if not known.search(name)] == []


def test_every_architecture_names_a_class_that_diffusers_has():
    classes = [*dir(diffusers), "LTX2TextConnectors"]
    assert [each.name for each in ARCHITECTURES if not any(re.search(each.classes, name) for name in classes)] == []


def inspected(model, folder, shapes):
    with attach(model, mode="auto") as graft:
        return graft.inspect(hollow_file(folder, shapes))


@pytest.mark.parametrize("name", CASES)
def test_original_names_reach_the_layers_that_the_converter_names(name, tmp_path):
    keys, convert, class_name, config = CASES[name]
    keys, model = list(keys()), on_meta(class_name, **config)
    state = model.state_dict()
    # Each original key is filled with its number, so that the converter shows which layers it holds.
    rows = ROWS.get(name, 21504)
    sources = convert({key: torch.full((rows, 1), number, dtype=torch.int16) for number, key in enumerate(keys)})
    assert sources.keys() - state.keys() == set()
    weights, layers = {}, set()
    for target, numbers in sources.items():
        source, (rows, *rest) = keys[numbers.flatten()[0]], state[target].shape
        if target.endswith(".weight") and rest:
            module = source.removesuffix(".weight")
            weights[module] = (rows + weights.get(module, (0,))[0], *rest)
            layers.add(target.removesuffix(".weight"))
    report = inspected(model, tmp_path, lora_shapes({k.replace(".", "_"): v for k, v in weights.items()}, "lora_unet_"))
    assert report.skipped == [] and report.warnings == []
    assert {layer.name for layer in report.layers} == layers


@pytest.mark.parametrize("word", LORA_CONVERTERS_RUN_HERE)
def test_models_that_have_only_a_lora_converter(word, tmp_path):
    class_name, prefix, weights = LORA_CONVERTERS_RUN_HERE[word]
    shapes = lora_shapes(weights, prefix)
    convert = getattr(lora_conversion_utils, f"_convert_non_diffusers_{word}_lora_to_diffusers")
    converted = convert({key: torch.zeros(shape) for key, shape in shapes.items()})
    report = inspected(on_meta(class_name), tmp_path, shapes)
    assert {f"transformer.{layer.name}" for layer in report.layers} == {key.split(".lora_")[0] for key in converted}


@pytest.mark.parametrize(
    ("class_name", "config", "weights", "layers"),
    [
        (
            "OmniGenTransformer2DModel",
            {"rope_scaling": {"short_factor": [1.0] * 48, "long_factor": [1.0] * 48}, "pos_embed_max_size": 2},
            {"llm.layers.1.self_attn.qkv_proj": (9216, 3072), "llm.layers.1.mlp.down_proj": (3072, 8192)},
            4,
        ),
        (
            "SanaVideoTransformer3DModel",
            {},
            {"blocks.1.cross_attn.kv_linear": (4480, 2240), "blocks.1.mlp.t_conv": (2240, 2240, 3, 1)},
            3,
        ),
    ],
)
def test_names_from_diffusers_conversion_scripts_fit(class_name, config, weights, layers, tmp_path):
    report = inspected(on_meta(class_name, **config), tmp_path, lora_shapes(weights))
    assert (len(report.layers), report.skipped) == (layers, [])


def bfl_blocks(double, single, mlp=("0", "2"), modulation="lin"):
    weights = {}
    for block in (f"double_blocks_{index}_{stream}" for index in range(double) for stream in ("img", "txt")):
        weights |= {f"{block}_attn_qkv": (9216, 3072), f"{block}_attn_proj": (3072, 3072)}
        weights |= {f"{block}_mlp_{mlp[0]}": (12288, 3072), f"{block}_mlp_{mlp[1]}": (3072, 12288)}
        weights |= {f"{block}_mod_{modulation}": (18432, 3072)}
    for block in (f"single_blocks_{index}" for index in range(single)):
        weights |= {f"{block}_linear1": (21504, 3072), f"{block}_linear2": (3072, 15360)}
        weights |= {f"{block}_modulation_{modulation}": (9216, 3072)}
    return lora_shapes(weights, "lora_unet_")


@pytest.mark.parametrize("spelling", [{"mlp": ("fc1", "fc2"), "modulation": "linear"}, {}], ids=["musubi", "ComfyUI"])
def test_a_hunyuan_video_file_fills_every_block(spelling, tmp_path):
    shapes = bfl_blocks(20, 40, **spelling)
    report = inspected(on_meta("HunyuanVideoTransformer3DModel"), tmp_path, shapes)
    assert (len(report.layers), report.skipped, report.warnings) == (520, [], [])
    assert adapters.describe(hollow_file(tmp_path, shapes)).base_model == "HunyuanVideo"


@pytest.mark.parametrize(
    ("class_name", "depths", "relative"),
    [
        ("HunyuanVideoTransformer3DModel", (19, 38), "FLUX.1"),
        ("FluxTransformer2DModel", (8, 38), "Flex"),
        ("FluxTransformer2DModel", (10, 20), "LongCat-Image"),
        ("FluxTransformer2DModel", (10, 21), None),
        ("FluxTransformer2DModel", (19, 38), None),
    ],
)
def test_a_file_that_fills_exactly_a_shallower_relative_is_pointed_out(class_name, depths, relative, tmp_path):
    report = inspected(on_meta(class_name), tmp_path, bfl_blocks(*depths))
    assert report.skipped == []
    assert [f"fills exactly the blocks of {relative}" in each for each in report.warnings] == [True] * bool(relative)


def test_a_model_is_known_by_its_class_and_not_by_its_size(tmp_path):
    model = on_meta("CogVideoXTransformer3DModel", num_attention_heads=48, num_layers=42)  # 3072 wide
    with pytest.raises(AdapterError, match=r"for FLUX\.1, and the model looks like CogVideoX: load a FLUX\.1 model"):
        inspected(model, tmp_path, bfl_blocks(1, 1))


def test_ltx2s_connectors_and_later_layers_are_reached(tmp_path):
    from diffusers.pipelines.ltx2 import LTX2TextConnectors

    with torch.device("meta"):
        connectors = LTX2TextConnectors()
    transformer = on_meta("LTX2VideoTransformer3DModel", num_layers=1, cross_attn_mod=True, audio_cross_attn_mod=True)
    weights = {
        "diffusion_model.prompt_adaln_single.linear": transformer.prompt_adaln.linear,
        "diffusion_model.audio_prompt_adaln_single.linear": transformer.audio_prompt_adaln.linear,
        "text_embedding_projection.aggregate_embed": connectors.text_proj_in,
        "diffusion_model.audio_embeddings_connector.transformer_1d_blocks.1.attn1.to_k": (
            connectors.audio_connector.transformer_blocks[1].attn1.to_k
        ),
    }
    model = pipeline(transformer=transformer, connectors=connectors)
    report = inspected(model, tmp_path, lora_shapes({key: layer.weight.shape for key, layer in weights.items()}, ""))
    reached = {getattr(model, layer.component).get_submodule(layer.name) for layer in report.layers}
    assert reached == set(weights.values())
