"""ComfyUI's model classes and key maps as an oracle, at full size on the meta device.

Set COMFYUI_DIR to a checkout, and COMFYUI_PYTHON to its Python if that is not this one.
"""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from loragraft.adapters import dialects
from loragraft.adapters.layer_index import LayerIndex
from loragraft.convert import naming
from loragraft.convert.dotted_paths import dotted
from loragraft.deltas import Component, Site
from tests.adapters.converted import CASES
from tests.adapters.helpers import on_meta

pytestmark = pytest.mark.skipif("COMFYUI_DIR" not in os.environ, reason="needs COMFYUI_DIR")

_BLOCKS = {"mlp_ratio": 4.0, "theta": 10000, "qkv_bias": True, "axes_dim": [16, 56, 56], "vec_in_dim": None}
_BLOCKS |= {"hidden_size": 3072, "num_heads": 24, "context_in_dim": 4096, "in_channels": 16, "out_channels": 16}
_FLUX = _BLOCKS | {"depth": 19, "depth_single_blocks": 38, "patch_size": 2, "txt_ids_dims": []}
_FLUX2 = {"hidden_size": 6144, "num_heads": 48, "axes_dim": [32] * 4, "depth": 8, "depth_single_blocks": 48}
_FLUX2 |= {"mlp_ratio": 3.0, "global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False}
_FLUX2 |= {"in_channels": 128, "out_channels": 128, "patch_size": 1, "context_in_dim": 15360, "guidance_embed": True}
_CHROMA = {"in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 3072, "hidden_dim": 5120, "n_layers": 5}
_OVIS = {"depth": 6, "depth_single_blocks": 27, "yak_mlp": True, "txt_norm": True, "context_in_dim": 2048}
_HUNYUAN = _BLOCKS | {"depth": 20, "depth_single_blocks": 40, "patch_size": [1, 2, 2], "guidance_embed": False}
_HUNYUAN |= dict.fromkeys(("byt5", "meanflow", "use_cond_type_embedding", "meanflow_sum"), False)
_HUNYUAN |= {"vision_in_dim": None}
_VIDEO15 = {"hidden_size": 2048, "num_heads": 16, "depth": 54, "depth_single_blocks": 0, "patch_size": [1, 1, 1]}
_VIDEO15 |= {"in_channels": 65, "out_channels": 32, "vision_in_dim": 1152, "use_cond_type_embedding": True}
_IMAGE21 = {"hidden_size": 3584, "num_heads": 28, "axes_dim": [64, 64], "in_channels": 64, "out_channels": 64}
_GLYPHS = {"byt5": True, "context_in_dim": 3584}
_COSMOS = {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "out_channels": 16, "patch_spatial": 2}
_COSMOS |= {"patch_temporal": 1, "in_channels": 16, "num_blocks": 28, "use_adaln_lora": True, "pos_emb_cls": "rope3d"}
_COSMOS1 = {"model_channels": 4096, "num_heads": 32, "affline_emb_norm": True, "block_x_format": "THWBD"}
_NEXT_DIT = {"in_channels": 16, "qk_norm": True}
_LUMINA = {"dim": 2304, "n_layers": 26, "n_heads": 24, "n_kv_heads": 8, "axes_dims": [32] * 3, "cap_feat_dim": 2304}
_Z_IMAGE = {"n_layers": 30, "n_heads": 30, "axes_dims": [32, 48, 48], "cap_feat_dim": 2560, "z_image_modulation": True}
_Z_IMAGE |= {"ffn_dim_multiplier": 8 / 3, "pad_tokens_multiple": 32}
_WAN = {"dim": 5120, "num_heads": 40, "ffn_dim": 13824, "num_layers": 40}
_MOCHI = {"hidden_size_x": 3072, "hidden_size_y": 1536, "num_heads": 24, "mlp_ratio_x": 4.0, "in_channels": 12}
_MOCHI |= {"use_t5": True, "learn_sigma": False, "qk_norm": True, "qkv_bias": False}
_SD35 = {"in_channels": 16, "depth": 24, "adm_in_channels": 2048, "qk_norm": "rms", "input_size": None}
_SD35 |= {"x_block_self_attn_layers": list(range(13)), "pos_embed_max_size": 96, "num_patches": 96**2}
_SD35 |= {
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 1536}}
}
_SDXL = {"image_size": 32, "out_channels": 4, "in_channels": 4, "num_classes": "sequential", "legacy": False}
_SDXL |= {"num_res_blocks": [2, 2, 2], "channel_mult": [1, 2, 4], "use_spatial_transformer": True}
_SDXL |= {"transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10], "transformer_depth_middle": 10}
_HIDREAM = CASES["hidream"][3] | {"in_channels": 16}
_ERNIE = {"hidden_size": 4096, "num_attention_heads": 32, "num_layers": 36, "ffn_hidden_size": 12288}
_ERNIE |= {"text_in_dim": 3072}
_KANDINSKY = {"model_dim": 1792, "ff_dim": 7168, "in_visual_dim": 16, "out_visual_dim": 16, "visual_cond": True}
_ACE = {f"num_{part}_layers": 2 for part in ("dit", "lyric", "timbre")}
_PATCHES = {"sample_size": 128, "patch_size": 2, "in_channels": 4}
_DIT = _PATCHES | {"activation_fn": "gelu-approximate", "hidden_size": 1408, "num_layers": 40, "mlp_ratio": 4.3637}
_DIT |= {"use_style_cond_and_image_meta_size": False}


def case(name, **config):
    return CASES[name][2], CASES[name][3] | config


# ComfyUI's supported model and its config; diffusers' class and its config; what we should call both
MODELS = {
    "sdxl": ("SDXL", _SDXL, *case("sdxl"), "SDXL"),
    "cascade": ("Stable_Cascade_C", {}, *case("cascade", switch_level=(False,)), "Stable Cascade"),
    "sd3": ("SD3", _SD35, *case("sd3", pooled_projection_dim=2048), "SD3"),
    "flux1": ("Flux", _FLUX | {"vec_in_dim": 768}, *case("flux1"), "FLUX.1"),
    "flux2": ("Flux2", _FLUX | _FLUX2, *case("flux2"), "FLUX.2"),
    "chroma": ("Chroma", _FLUX | _CHROMA, *case("chroma"), "Chroma"),
    "longcat": ("LongCatImage", _FLUX | {"context_in_dim": 3584}, "LongCatImageTransformer2DModel", {}, "LongCat"),
    "ovis": ("FluxSchnell", _FLUX | _OVIS, "OvisImageTransformer2DModel", {}, "Ovis"),
    "hunyuan-video": (
        "HunyuanVideo",
        _HUNYUAN | {"vec_in_dim": 768, "guidance_embed": True},
        *case("hunyuan-video"),
        "HunyuanVideo",
    ),
    "hunyuan-video15": (
        "HunyuanVideo15",
        _HUNYUAN | _GLYPHS | _VIDEO15,
        "HunyuanVideo15Transformer3DModel",
        {},
        "HunyuanVideo 1.5",
    ),
    "hunyuan-image": (
        "HunyuanImage21",
        _HUNYUAN | _GLYPHS | _IMAGE21 | {"patch_size": [1, 1], "meanflow": True, "guidance_embed": True},
        "HunyuanImageTransformer2DModel",
        {"text_embed_2_dim": 1472, "use_meanflow": True, "guidance_embeds": True},
        "HunyuanImage",
    ),
    "hunyuan-dit": (
        "HunyuanDiT",
        {"hidden_size": 1408, "depth": 40, "mlp_ratio": 4.3637},
        "HunyuanDiT2DModel",
        _DIT,
        "HunyuanDiT",
    ),
    "auraflow": ("AuraFlow", {}, *case("auraflow"), "AuraFlow"),
    "pixart": ("PixArtAlpha", {"depth": 28}, "PixArtTransformer2DModel", {"caption_channels": 4096}, "PixArt"),
    "mochi": ("GenmoMochi", _MOCHI, *case("mochi"), "Mochi"),
    "ltx": ("LTXV", {"cross_attention_dim": 2048}, *case("ltx"), "LTX-Video"),
    "ltx2": ("LTXAV", {}, *case("ltx2"), "LTX-2"),
    "cosmos1": ("CosmosT2V", _COSMOS | _COSMOS1, *case("cosmos1", extra_pos_embed_type=None), "Anima or Cosmos"),
    "cosmos2": (
        "CosmosT2IPredict2",
        _COSMOS | {"model_channels": 2048},
        *case("anima", extra_pos_embed_type=None),
        "Anima",
    ),
    "lumina2": ("Lumina2", _NEXT_DIT | _LUMINA, *case("lumina2", cap_feat_dim=2304), "Lumina 2"),
    "z-image": ("ZImage", _NEXT_DIT | _Z_IMAGE, *case("z-image"), "Z-Image"),
    "wan": ("WAN21_T2V", _WAN, "WanTransformer3DModel", {}, "Wan"),
    "wan-i2v": ("WAN21_I2V", _WAN | {"in_dim": 36}, *case("wan", in_channels=36), "Wan"),
    "wan-animate2": ("WAN_Animate2", _WAN, *case("wan-animate2"), "Wan"),
    "minimax": ("MiniMaxH3", {}, *case("minimax"), "MiniMax"),
    "hidream": ("HiDream", _HIDREAM, *case("hidream", in_channels=16), "HiDream"),
    "qwen": ("QwenImage", {}, "QwenImageTransformer2DModel", {}, "Qwen-Image"),
    "krea2": ("Krea2", {}, *case("krea2"), "Krea 2"),
    "joy": ("JoyImage", {}, "JoyImageEditTransformer3DModel", {}, "JoyAI"),
    "ideogram4": ("Ideogram4", {}, "Ideogram4Transformer2DModel", {}, "Ideogram"),
    "cogvideox": ("CogVideoX_T2V", {}, "CogVideoXTransformer3DModel", {}, "CogVideoX"),
    "ace-step": ("ACEStep15", _ACE, "AceStepTransformer1DModel", {"num_hidden_layers": 2}, "ACE-Step"),
    "ernie": ("ErnieImage", {}, *case("ernie", **_ERNIE), "ERNIE"),
    "kandinsky5": ("Kandinsky5", {}, "Kandinsky5Transformer3DModel", _KANDINSKY, "Kandinsky 5"),
}
# Weights that only one of the two classes has.
UNSHARED = {
    "ltx2": "_embeddings_connector",
    "ace-step": "^(encoder|tokenizer|detokenizer|null_condition_emb)",
}
# Spellings in ComfyUI's maps that belong to another model of the same class.
_FLUX2S = r"linear_(in|out)$|to_qkv_mlp_proj|single_transformer_blocks.\d+.attn.to_out$"
FOREIGN = {
    **dict.fromkeys(("flux1", "chroma", "longcat"), _FLUX2S),
    "ovis": f"{_FLUX2S}|proj_mlp",  # it gives FLUX.1's height, which is half of this layer
    "flux2": r"ff(_context)?.net|linear1_qkv|time_text_embed|single_transformer_blocks.\d+.(attn.to_[qkv]$|proj_)",
    "lumina2": "attention.(to|norm)_|all_(x_embedder|final_layer)",  # Z-Image's
}


class NamedShape(Site):
    """A weight of which only the name and shape are known."""

    def __init__(self, name, shape):
        self.name, self.shape = name, tuple(shape)
        self.component, self.op, self.takes_bias, self.bias_size = "transformer", "linear", False, 0

    weight = bias = None


def index_of(class_name, weights):
    names = {key.removesuffix(".weight"): shape for key, shape in weights.items() if not key.endswith(".bias")}
    sites = {name: NamedShape(name, shape) for name, shape in names.items()}
    return LayerIndex(Component("transformer", class_name, {}, sites)), sites


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    wanted, out = (tmp_path_factory.mktemp("comfyui") / "models.json" for _ in range(2))
    wanted.write_text(json.dumps({name: model[:2] for name, model in MODELS.items()}))
    command = [os.environ.get("COMFYUI_PYTHON", sys.executable), Path(__file__).with_name("comfyui_names.py")]
    subprocess.run([*command, wanted, out], cwd=os.environ["COMFYUI_DIR"], check=True)
    return json.loads(out.read_text())


def size(shape):
    """Krea 2 keeps its tables of modulations flat in one class, and in six rows in the other."""
    lengths = [length for length in shape if length > 1]
    return [math.prod(lengths)] if lengths[:1] == [6] else lengths


@pytest.mark.parametrize("name", MODELS)
def test_each_classes_weights_are_found_in_the_other(name, comfyui):
    *_, class_name, config, called = MODELS[name]
    weights = {key: value.shape for key, value in on_meta(class_name, **config).named_parameters()}
    both = index_of(comfyui[name]["class"], comfyui[name]["weights"]), index_of(class_name, weights)
    missed = []
    for (index, _), (_, sites) in (both, reversed(both)):
        assert index.recognised[1].startswith(called)
        for site in sites.values():
            target = index.find(site.name)
            if target is None or size(target.shape) != size(site.shape):
                missed.append((site.name, site.shape, target and target.shape))
    assert [each for each in missed if not re.search(UNSHARED.get(name, "^$"), each[0])] == []


@pytest.mark.parametrize("name", MODELS)
def test_every_key_of_comfyuis_map_reaches_the_same_rows(name, comfyui):
    index, sites = index_of(comfyui[name]["class"], comfyui[name]["weights"])
    wrong = []
    for key, (weight, rows, swapped) in comfyui[name]["keys"].items():
        site = sites.get(weight.removesuffix(".weight"))
        if site is None or re.search(FOREIGN.get(name, "^$"), key):  # its maps list layers that a model may lack
            continue
        # ComfyUI reads the key `to_q_lora.up.weight` as the module `to_q`.
        module = f"{key}_lora" if ".processor." in key else key
        targets = (index.find(parsed.path) for parsed in dialects.parsed_names(module))
        target = next(filter(None, targets), None)
        start, height = rows or (0, site.shape[0])
        if target is None or (target.spans, target.order is not None) != (((site, start, start + height),), swapped):
            wrong.append((key, weight, rows, swapped))
    assert wrong == []


@pytest.mark.parametrize("name", MODELS)
def test_a_written_file_has_the_other_classes_names_or_a_warning(name, comfyui):
    *_, class_name, config, _ = MODELS[name]
    weights = {key: value.shape for key, value in on_meta(class_name, **config).named_parameters()}
    ours = Component("transformer", class_name, {}, index_of("", weights)[1])  # as in a folder
    theirs = Component("transformer", "", {}, index_of("", comfyui[name]["weights"])[1])  # as in a single file
    directions = [(ours, theirs, naming.in_original_naming), (theirs, ours, naming.in_diffusers_naming)]
    # Wan-Animate 2 can't be told from Wan by its original names, yet diffusers names its layers otherwise.
    for source, target, rename in directions[: 1 if name == "wan-animate2" else 2]:
        layers = rename(source, [site for site in source.sites.values() if site.shape])
        unknown = [layer.name for layer in layers if layer.name not in target.sites]
        assert not unknown or list(naming.doubts(source, layers))
    matrices = [key.removesuffix(".weight") for key, shape in weights.items() if ".weight" in key and len(shape) > 1]
    assert all(dotted(path.replace(".", "_")) == path for path in matrices if "2-1" not in path)
