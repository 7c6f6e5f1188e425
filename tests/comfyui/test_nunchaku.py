"""ComfyUI-nunchaku's own classes and patchers, on the emulation of Nunchaku's kernels.

They need COMFYUI_DIR, NUNCHAKU_DIR and COMFYUI_NUNCHAKU_DIR, and ComfyUI's Python with pytest and lycoris-lora. The
emulation lives in this process, so the nodes are called directly. Run this file alone: it imports ComfyUI.
"""

import contextlib
import copy
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from loragraft import AdapterError
from tests.comfyui.test_layers import FAMILIES
from tests.nunchaku import build, flavours, flux_v1, real_classes
from tests.nunchaku.support import noise
from tests.support import oracles

pytestmark = pytest.mark.skipif("COMFYUI_NUNCHAKU_DIR" not in os.environ, reason="COMFYUI_NUNCHAKU_DIR is not set")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    sys.path.append(os.environ["COMFYUI_DIR"])
    arguments = importlib.import_module("comfy.cli_args").args
    arguments.cpu, arguments.base_directory = True, str(tmp_path_factory.mktemp("comfyui"))
    sys.modules["server"] = mock.Mock()
    sys.modules["extension"] = ModuleType("extension")  # its own __init__ would import every node
    sys.modules["extension"].__path__ = [os.environ["COMFYUI_NUNCHAKU_DIR"]]
    transformers = real_classes._import("NUNCHAKU_DIR", "nunchaku.models.transformers")
    sys.modules["nunchaku"].NunchakuFluxTransformer2dModel = transformers.NunchakuFluxTransformer2dModel
    return importlib.import_module("loragraft.hosts.comfyui.nodes")


def named(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def folder(kind):
    path = Path(named("folder_paths.get_folder_paths")(kind)[0])
    path.mkdir(parents=True, exist_ok=True)
    return path


def patcher_of(denoiser, kind):
    model = object.__new__(named("comfy.model_base.BaseModel"))  # without the full-size denoiser that it would build
    nn.Module.__init__(model)
    model.model_config = SimpleNamespace(unet_config={})
    model.diffusion_model, model.manual_cast_dtype, model.current_patcher = denoiser, torch.bfloat16, None
    return named(kind)(model, CPU, CPU)


def with_lossless_weights(model):
    """As in `flavours.float_model`: the blocks' weights quantize without loss."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, parameter in model.requires_grad_(False).named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(name.endswith("weight"), 0.1)
            else:
                rows, columns = parameter.shape
                parameter.copy_(torch.randn(rows, 8) @ torch.randn(8, columns) / (24 * columns) ** 0.5)
    return model


def flux():
    source = flavours.float_model("flux")
    model = real_classes.flux(source)
    model.comfy_lora_meta_list, model.comfy_lora_sd_list = [], []
    flux_v1.save_checkpoint(model, folder("diffusion_models") / "flux.safetensors")
    wrapper = named("extension.wrappers.flux.ComfyFluxWrapper")(model, {})

    def run(model):
        return flavours.run("flux", getattr(model, "model", model))

    return source, patcher_of(wrapper, "comfy.model_patcher.ModelPatcher"), run


def qwen():
    sizes = {"num_layers": 1, "num_attention_heads": 1, "in_channels": 16, "out_channels": 4, "joint_attention_dim": 32}
    sizes["operations"] = named("comfy.ops.disable_weight_init")
    source = with_lossless_weights(named("comfy.ldm.qwen_image.model.QwenImageTransformer2DModel")(**sizes))
    grid = flavours.float_model("qwen").state_dict()
    source.load_state_dict(
        {key: tensor for key, tensor in grid.items() if ".0." in key and "_mod." in key}, strict=False
    )
    quantized = named("extension.models.qwenimage.NunchakuQwenImageTransformer2DModel")
    model = flavours.fill(quantized(**sizes, dtype=torch.bfloat16, scale_shift=0, **real_classes.OPTIONS), source)

    def run(model):
        inputs = noise(1, 4, 1, 16, 16), torch.tensor([0.064]), noise(1, 32, 32, seed=1)
        with mock.patch("torch.cuda.current_stream"), mock.patch("torch.cuda.stream", contextlib.nullcontext):
            return model._forward(*(each.to(model.img_in.weight.dtype) for each in inputs)).float()

    return source, patcher_of(model, "extension.model_patcher.common.NunchakuModelPatcher"), run


def z_image():
    sizes = {"dim": 384, "n_heads": 3, "n_layers": 1, "n_refiner_layers": 1, "cap_feat_dim": 32, "qk_norm": True}
    sizes |= {"z_image_modulation": True, "ffn_dim_multiplier": 2, "operations": named("comfy.ops.disable_weight_init")}
    source = with_lossless_weights(named("comfy.ldm.lumina.model.NextDiT")(**sizes))
    model = copy.deepcopy(source).bfloat16()
    named("extension.models.zimage.patch_model")(model, skip_refiners=True, **real_classes.OPTIONS)
    block, linears = model.layers[0], source.layers[0]
    for name in ("attention.qkv", "attention.out", "feed_forward.w2"):
        build.fill_w4a4(block.get_submodule(name), linears.get_submodule(name).weight)
    build.fill_w4a4(block.feed_forward.w13, torch.cat([linears.feed_forward.w3.weight, linears.feed_forward.w1.weight]))

    def run(model):
        inputs = noise(1, 4, 16, 16), torch.tensor([0.5]), noise(1, 32, 32, seed=1)
        return model(*(each.to(model.x_embedder.weight.dtype) for each in inputs), 32).float()

    return source, patcher_of(model, "extension.model_patcher.zimage.ZImageModelPatcher"), run


@pytest.fixture(scope="module", params=[flux, qwen, z_image])
def case(request, nodes):
    source, patcher, run = request.param()

    @torch.inference_mode()
    def sample(patcher):
        named("comfy.model_management.load_models_gpu")([patcher])
        patcher.pre_run()
        try:
            return run(patcher.model.diffusion_model)
        finally:
            patcher.cleanup()

    return SimpleNamespace(name=request.param.__name__, source=source, patcher=patcher, run=run, sample=sample)


def write(case, family):
    """An adapter on the blocks' linears, and the float model with it merged."""
    names = list(flavours.block_linears(case.source))
    base = oracles.float_twin(case.source, names)
    oracle = oracles.write(family, folder("loras"), base, size=0.3)
    merged = copy.deepcopy(case.source)
    for name, layer in oracles.float_twin(oracle.adapted, names).named_modules():
        if name in names:
            merged.get_submodule(name).load_state_dict(layer.state_dict(), strict=False)
    return oracle.path.name, merged


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_changes_as_its_float_model_does_and_returns_bit_for_bit(nodes, case, family):
    if (case.name, family) == ("z_image", "boft"):
        pytest.skip("lycoris-lora writes no BOFT for its 1,152 rows of QKV")
    name, merged = write(case, family)
    bare = case.sample(case.patcher)
    with torch.inference_mode():
        expected = case.run(merged) - case.run(case.source)
        (adapted, _) = nodes.LoaderNode().run(case.patcher, name, 1.0, 1.0, "1")["result"]
    assert (case.sample(adapted) - bare - expected).norm() < 0.2 * expected.norm()
    assert torch.equal(case.sample(case.patcher), bare)


def test_mixing_with_nunchakus_own_lora_node_is_refused(nodes, case, monkeypatch):
    if case.name != "flux":
        pytest.skip("only FLUX has such a node")
    monkeypatch.setattr(case.patcher.model.diffusion_model, "loras", [("theirs.safetensors", 1.0)])
    with pytest.raises(AdapterError, match="load that LoRA with a loragraft node"):
        nodes.LoaderNode().run(case.patcher, write(case, "locon")[0], 1.0, 1.0, "1")
