"""The keys of real files resolve on full-size models, on the meta device."""

import functools
import gzip
import json
import math
import types
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

import loragraft
from loragraft import adapters
from tests.adapters.converted import SDXL
from tests.adapters.helpers import attach, hollow_file

LISTINGS = Path(__file__).parents[3] / "shared" / "adapter-keys"
pytestmark = pytest.mark.skipif(not LISTINGS.is_dir(), reason="needs the listings of real files")

_KLEIN = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
_SD35M = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536}
# the listing's architecture: diffusers' class, its config, what we should call it
MODELS = {
    "ernie-image": (
        "ErnieImageTransformer2DModel",
        {"hidden_size": 4096, "num_attention_heads": 32, "num_layers": 36, "ffn_hidden_size": 12288},
        "ERNIE-Image",
    ),
    "flux1": ("FluxTransformer2DModel", {"guidance_embeds": True}, "FLUX.1"),
    "flux2-klein-4b": ("Flux2Transformer2DModel", _KLEIN, "FLUX.2"),
    "flux3": ("Flux3Transformer2DModel", {}, "FLUX.3"),
    "krea2": ("Krea2Transformer2DModel", {}, "Krea 2"),
    "qwen-image": ("QwenImageTransformer2DModel", {}, "Qwen-Image"),
    "sd1.5": ("UNet2DConditionModel", {"cross_attention_dim": 768}, "SD 1.5"),
    "sd3.5-medium": ("SD3Transformer2DModel", _SD35M, "SD3 or SD3.5"),
    "sdxl": ("UNet2DConditionModel", SDXL, "SDXL"),
    "wan2.1-14b": ("WanTransformer3DModel", {}, "Wan 2.x"),
    "z-image": ("ZImageTransformer2DModel", {}, "Z-Image"),
}


def _clip(model_class, width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return model_class(transformers.CLIPTextConfig(num_attention_heads=4, **sizes))


@functools.cache
def pipeline(architecture):
    class_name, config, _ = MODELS[architecture]
    with torch.device("meta"):
        parts = {"unet" if "UNet" in class_name else "transformer": getattr(diffusers, class_name)(**config)}
        if architecture in ("flux1", "sd1.5", "sdxl"):
            parts["text_encoder"] = _clip(transformers.CLIPTextModel, 768, 12)
        if architecture == "sdxl":
            parts["text_encoder_2"] = _clip(transformers.CLIPTextModelWithProjection, 1280, 32)
        if architecture == "flux1":
            sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
            parts["text_encoder_2"] = transformers.T5EncoderModel(
                transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
            )
    return type("ControlPipeline", (types.SimpleNamespace,), {})(**parts)


def load(name):
    return json.loads(gzip.decompress((LISTINGS / name).read_bytes()))


@pytest.mark.parametrize("name", [path.name for path in sorted(LISTINGS.glob("*.gz")) if "moss" not in path.name])
def test_every_key_resolves(name, tmp_path):
    listing = load(name)
    shapes = listing["keys"]
    with attach(pipeline(listing["architecture"]), mode="auto") as graft:
        if None in shapes.values():
            shapes = made_up_shapes(shapes, graft, tmp_path)
        path = hollow_file(tmp_path, shapes)
        report = graft.inspect(path)
    assert report.skipped == [] and report.warnings == []
    summary = adapters.describe(path)
    assert len(report.layers) >= sum(summary.families.values())
    assert summary.base_model == MODELS[listing["architecture"]][2]


def made_up_shapes(keys, graft, folder):
    """For a listing of names alone. The report says how large each layer is that a misfit names."""
    probes = {f"{key.partition('.')[0]}.diff": (7, 7) for key in keys}
    anchor = {"unet.conv_norm_out.diff": (320,)}
    reasons = {each.key: each.reason for each in graft.inspect(hollow_file(folder, probes | anchor)).skipped}
    shapes = {}
    for key in keys:
        module, _, role = key.partition(".")
        rows, *rest = json.loads(reasons[f"{module}.diff"].partition("the layer is ")[2])
        choices = {
            "alpha": (),
            "oft_diag": (rows // 4, 4, 4),
            "lokr_w1": (4, 1),
            "lokr_w2": (rows // 4, math.prod(rest)),
        }
        shapes[key] = choices[role]
    return shapes


@pytest.mark.parametrize(
    ("name", "model", "said"),
    [
        ("moss-aitoolkit-dora-excerpt", "flux1", "unknown architecture"),
        ("moss-aitoolkit-dora-excerpt", "z-image", "unknown architecture"),
        ("flux1-kohya-lora", "qwen-image", "seems to be for FLUX.1, and the model looks like Qwen-Image"),
        ("sdxl-simpletuner-lokr-excerpt", "flux1", "seems to be for SDXL"),
        ("zimage-aitoolkit-lora-excerpt", "ernie-image", "seems to be for Z-Image"),
        ("wan21-simpletuner-lokr-excerpt", "krea2", "seems to be for Wan"),
    ],
)
def test_another_models_file_is_refused_by_name(name, model, said, tmp_path):
    path = hollow_file(tmp_path, load(f"{name}.json.gz")["keys"])
    with attach(pipeline(model)) as graft, pytest.raises(loragraft.AdapterError, match=said):
        graft.inspect(path)


def test_a_partial_fit_by_coincidence_is_pointed_out(tmp_path):
    path = hollow_file(tmp_path, load("flux2-klein4b-kohya-lora-excerpt.json.gz")["keys"])
    with attach(pipeline("flux1")) as graft:
        report = graft.inspect(path)
    assert report.layers and report.skipped
    assert "seems to be for FLUX.2, and the model looks like FLUX.1" in " ".join(report.warnings)
