"""Files for kohya, in the networks and models of its sd-scripts. Set KOHYA_DIR to a checkout."""

import importlib
import sys
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file, save_file

from loragraft.convert.conversion import Output
from loragraft.convert.extract import extract
from loragraft.convert.merge import resize
from tests.adapters.converted import CASES
from tests.adapters.helpers import lora_shapes, on_meta
from tests.convert.test_extract import fine_tuned
from tests.convert.test_loaders import checkout, clip, unet_layers
from tests.support.models import error, tiny_flux


@pytest.fixture
def kohya(monkeypatch):
    monkeypatch.syspath_prepend(checkout("KOHYA_DIR"))
    monkeypatch.setitem(sys.modules, "library.utils", MagicMock())  # logging and pictures, which need OpenCV
    yield importlib.import_module
    for name in [name for name in sys.modules if name.split(".")[0] in ("library", "networks")]:
        del sys.modules[name]


@torch.no_grad()
def test_its_flux_with_the_extraction_merged_has_the_fine_tunes_blocks(kohya, tmp_path, out):
    models, base = kohya("library.flux_models"), tiny_flux(None)
    names = kohya("library.flux_utils").make_diffusers_to_bfl_map(2, 2)

    def in_its_names(model):
        parts = {}
        for key, value in sorted(model.state_dict().items(), key=lambda item: names[item[0]][0]):
            parts.setdefault(names[key][1], []).append(value)
        return {key: torch.cat(values) for key, values in parts.items()}

    tuned = fine_tuned(base)
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned")
    extract(tmp_path / "base", tmp_path / "tuned", Output(out, rank=12, reader="kohya"))
    flux = models.Flux(models.FluxParams(16, 32, 64, 128, 4.0, 4, 2, 2, [8, 12, 12], 10_000, True, False))
    before, after = in_its_names(base), in_its_names(tuned)
    flux.load_state_dict(before)
    network, weights = kohya("networks.lora_flux").create_network_from_weights(1, out, None, [], flux, None, True)
    assert 3 * len(network.unet_loras) == len(weights) == 3 * 26
    network.merge_to([], flux, weights, torch.float32, "cpu")
    for key, found in flux.state_dict().items():
        if "blocks" in key and found.dim() == 2:
            assert error(found - before[key], after[key] - before[key]) < 1e-3, key


@pytest.mark.parametrize("model", ["sd15", "sdxl"])
def test_its_unets_take_every_tensor_that_came_in_diffusers_names(model, kohya, tmp_path, out):
    unet, encoders = on_meta(CASES[model][2], **CASES[model][3]), [clip() for _ in range(1 + (model == "sdxl"))]
    shapes = {}
    for prefix, module in zip(("unet.", "text_encoder.", "text_encoder_2."), (unet, *encoders), strict=False):
        weights = {name: module.get_submodule(name).weight.shape for name in unet_layers(module)}
        shapes |= lora_shapes(weights, prefix)
    save_file({key: torch.ones(shape) for key, shape in shapes.items()}, source := tmp_path / "in.safetensors")
    report = resize(source, Output(out, rank=1, reader="kohya"))
    assert all("outside the blocks" in each.reason for each in report.skipped) and len(report.skipped) <= 6
    with torch.device("meta"):
        if model == "sdxl":
            theirs = kohya("library.sdxl_original_unet").SdxlUNet2DConditionModel()
        else:
            theirs = kohya("library.original_unet").UNet2DConditionModel(64, cross_attention_dim=768)
    held = [torch.nn.ModuleDict({"text_model": getattr(each, "text_model", each)}) for each in encoders]  # as it pins
    network, weights = kohya("networks.lora").create_network_from_weights(1, out, None, held, theirs)
    network.apply_to(held, theirs)
    network.load_state_dict(load_file(out), strict=True)
    assert len(weights) == 3 * (len(shapes) // 2 - len(report.skipped))
