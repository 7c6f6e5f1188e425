"""Every family on every format of ComfyUI's, against lycoris-lora's and PEFT's forwards."""

import pytest
import torch

from tests.comfyui.conftest import SHAPES
from tests.comfyui.harness import FORMATS, KINDS, built_in, flux, ours, probe, sample, settings
from tests.support import oracles

LAYERS = " ".join(SHAPES)
FAMILIES = [family for family in oracles.ONE_OF_EACH if family in oracles.LYCORIS]
ROUNDING = 0.02 if torch.cuda.is_available() else 1e-3
"""As a share of a change. ComfyUI-GGUF decodes in float16, and a GPU computes in bfloat16."""


def outputs(model, fused_gelu=False):
    return probe("Outputs", model=model, layers=LAYERS, fused_gelu=fused_gelu)


def write(comfy, family, format):
    (weights,) = comfy.values(probe("Weights", model=flux(format), layers=LAYERS))
    base = oracles.tree({name: oracles.linear(*tensors) for name, tensors in weights.items()})
    folder = comfy.loras / format
    folder.mkdir(exist_ok=True)
    oracle = oracles.write(family, folder, base, key=lambda name: "lora_unet_" + name.replace(".", "_"))
    return oracle, str(oracle.path.relative_to(comfy.loras))


def assert_arrives(oracle, strength, before, after):
    """The adapted layer is as near to the float layer with that change as the bare one is to the float layer."""
    for name, (x, bare) in before.items():
        with torch.no_grad():
            exact = oracle.base.get_submodule(name)(x)
        change = strength * oracle.change(name, x)
        allowed = 1.5 * (bare - exact).norm() + ROUNDING * change.norm()
        if name == "img_in":  # a GGUF file has it in float16, which a patch is rounded to
            allowed += 2**-11 * exact.norm()
        assert (after[name][1] - exact - change).norm() <= allowed, (oracle.path.name, name)
        arrived = ((after[name][1] - bare) * change).sum() / change.square().sum()
        assert arrived == pytest.approx(1, abs=0.1), (oracle.path.name, name)


@pytest.mark.parametrize("format", FORMATS)
def test_every_family_arrives(comfy, format):
    if not comfy.real and format not in KINDS:
        pytest.skip("the stand-in has one format of each kind")
    model, written = flux(format), [write(comfy, family, format) for family in FAMILIES]
    (before,) = comfy.values(outputs(model))
    for oracle, name in written:
        assert_arrives(oracle, 0.6, before, *comfy.values(outputs(ours(model, name, 0.6))))


def test_a_layer_that_comfyui_would_not_call_gets_its_adapter(comfy):
    model, (oracle, name) = flux("int8"), write(comfy, "locon", "int8")
    assert_arrives(oracle, 1.0, *comfy.values(outputs(model, True), outputs(ours(model, name), True)))


@pytest.mark.parametrize("format", KINDS)
def test_dora_reads_the_checkpoints_weights_while_the_built_in_loader_has_changed_them(comfy, format):
    oracle, name = write(comfy, "dora-input", format)
    model = flux(format)
    (before,) = comfy.values(outputs(model))
    merged = outputs(built_in(model, "first.safetensors", 8.0))
    (_, after) = comfy.values(
        merged, outputs(ours(probe("Disturb", model=model, action="nothing", after=merged), name))
    )
    assert_arrives(oracle, 1.0, before, after)


@pytest.mark.parametrize("format", ["fp8", "Q8_0"])
def test_accelerate_changes_no_more_than_rounding(comfy, format):
    before, after = comfy.values(outputs(flux(format)), outputs(settings(flux(format), accelerate=True)))
    assert all((after[name][1] - y).norm() <= ROUNDING * y.norm() for name, (_, y) in before.items())


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "Q8_0", "Q4_K"])
def test_gguf_and_cast_fp8_take_the_fused_route(comfy, format):
    if not comfy.real:
        pytest.skip("the stand-in runs on the CPU")
    loader = ours(flux(format), "gold.safetensors")
    assert " fused" in comfy.run(probe("Keep", value=sample(loader))).shown(loader)
