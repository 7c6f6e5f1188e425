"""The loader beside ComfyUI's own: same pictures, in any chain, and nothing left behind."""

import shutil

import pytest
import torch

from tests.comfyui.harness import CLOSE, KINDS, Failed, Node, built_in, differs, encode, flux, ours, probe, sample

FIRST, SECOND, GOLD, GLOW = (f"{name}.safetensors" for name in ("first", "second", "gold", "glow"))
UNROUNDED = ("float", "Q8_0")
"""Where ComfyUI's own loader doesn't round an adapter, and so is a reference."""


@pytest.mark.parametrize("format", UNROUNDED)
def test_a_chain_draws_as_the_built_in_loaders_do_in_any_mixture(comfy, format):
    model = flux(format)
    chains = [
        second(first(model, FIRST, 0.8), SECOND, -0.5) for first in (built_in, ours) for second in (built_in, ours)
    ]
    base, expected, *found = comfy.values(*map(sample, [model, *chains]))
    assert max(differs(each, expected, base) for each in found) < CLOSE


@pytest.mark.parametrize("format", UNROUNDED)
@pytest.mark.parametrize("name", ["norms.safetensors", "control.safetensors"])
def test_norms_biases_and_wider_inputs_change_as_under_the_built_in_loader(comfy, format, name):
    model = flux(format)
    base, expected, found = comfy.values(*map(sample, [model, built_in(model, name, 0.7), ours(model, name, 0.7)]))
    assert differs(found, expected, base) < CLOSE


@pytest.mark.parametrize("format", ["float", "fp8"])
def test_the_node_warns_where_comfyui_rounds_a_norms_change(comfy, format):
    loader = ours(flux(format), "norms.safetensors")
    shown = comfy.run(probe("Keep", value=sample(loader))).shown(loader)
    assert ("1 patched layers, such as norms, are in fp8" in shown) == (format == "fp8")


@pytest.mark.parametrize("format", ["float", "fp8"])
def test_a_file_named_twice_adds_up(comfy, format):
    model = flux(format)
    base, once, twice = comfy.values(
        *map(sample, [model, ours(model, GLOW), ours(ours(model, GLOW, 0.25), GLOW, 0.75)])
    )
    assert differs(twice, once, base) < CLOSE


@pytest.mark.parametrize("format", KINDS)
def test_clones_do_not_leak_and_the_base_returns_bit_for_bit(comfy, format):
    model = flux(format)
    state, base = comfy.values(probe("State", model=model), sample(model, seed=1))
    adapted = [comfy.values(sample(ours(model, name), seed=1))[0] for name in (GOLD, FIRST, GLOW)]
    assert not any(torch.equal(each, base) for each in adapted)
    again = comfy.values(probe("State", model=model), sample(_anew(model), seed=1))
    assert again[0] == state == (state[0], [])
    assert torch.equal(again[1], base)
    assert torch.equal(comfy.values(sample(_anew(ours(model, GOLD)), seed=1))[0], adapted[0])


def _anew(model):
    """The same model, through a node that keeps ComfyUI from answering out of its cache."""
    return probe("Disturb", model=model, action="nothing")


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("action", ["fail", "cancel"])
def test_the_base_is_bit_exact_after_an_error_or_a_cancel(comfy, format, action):
    model = flux(format)
    before = comfy.values(probe("State", model=model), sample(_anew(model)))
    with pytest.raises(Failed) as failure:
        comfy.values(sample(probe("Disturb", model=ours(ours(model, FIRST), GLOW), action=action)))
    assert (failure.value.node, failure.value.cancelled) == ("KSampler", action == "cancel")
    after = comfy.values(probe("State", model=model), sample(_anew(model)))
    assert after[0] == before[0]
    assert torch.equal(after[1], before[1])


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("action", ["free a clone", "reload", "unload half"])
def test_an_adapter_stays_on_while_comfyui_frees_and_moves_things(comfy, format, action):
    model = flux(format)
    adapted = ours(ours(model, FIRST), GOLD)
    base, expected = comfy.values(sample(model), sample(adapted))
    (found,) = comfy.values(sample(probe("Disturb", model=adapted, action=action)))
    assert differs(found, expected, base) < CLOSE


@pytest.mark.parametrize("format", ["float", "fp8"])
def test_text_encoders_take_their_own_strength_and_do_not_leak(comfy, format):
    clip = Node("TinyFluxText", format=format)
    loader = ours(flux("float"), "worded.safetensors", 0.0, clip, 0.6)
    inputs = {"lora_name": "words.safetensors", "strength_model": 0.0, "strength_clip": 0.6}
    plain = Node("TinyFluxText", format="float")
    reference = Node("LoraLoader", model=flux("float"), clip=plain, **inputs)
    texts = [encode(clip=each) for each in (clip, loader[1], plain, reference[1])]
    base, found, float_base, float_expected = comfy.values(*texts)
    assert differs(found - base, float_expected - float_base, 0 * base) < (1e-2 if format == "float" else 0.2)
    assert torch.equal(comfy.values(encode("cat face ", clip))[0], base)


def test_the_node_shows_what_was_applied_to_the_model_and_the_clip(comfy):
    loader = ours(flux("int8"), "worded.safetensors", clip=Node("TinyFluxText", format="float"))
    shown = comfy.run(probe("Keep", value=sample(loader))).shown(loader)
    assert "'worded.safetensors': 5 layers (4 branch, 1 patch), exact" in shown
    assert "CLIP, 'worded.safetensors': 1 layers (1 patch), exact" in shown
    assert "Warning" not in shown


@pytest.mark.parametrize(
    "name, said", [("stray", "2 keys are not used"), ("worded", "the clip input is not connected")]
)
def test_the_node_warns_of_unused_keys(comfy, name, said):
    loader = ours(flux("float"), f"{name}.safetensors")
    assert said in comfy.run(probe("Keep", value=sample(loader))).shown(loader)


@pytest.mark.parametrize(
    "name, said", [("torn", "download it again"), ("sdxl", "nothing in it fits"), ("words", "needs the clip input")]
)
def test_a_bad_file_fails_its_own_node_with_the_cause_and_the_remedy(comfy, name, said):
    with pytest.raises(Failed, match=f"{name}.safetensors.*{said}") as failure:
        comfy.values(sample(ours(ours(flux("fp8"), GOLD), f"{name}.safetensors")))
    assert failure.value.node == "LoragraftLoader"


def test_a_file_that_was_replaced_is_read_again(comfy):
    model, drawn = flux("float"), []
    for source in (FIRST, SECOND):
        shutil.copy(comfy.loras / source, comfy.loras / "training.safetensors")
        drawn.append(comfy.values(sample(ours(model, "training.safetensors")), sample(ours(model, source))))
    assert all(torch.equal(*pair) for pair in drawn)


def test_reading_shows_progress_and_can_be_cancelled(comfy):
    shutil.copy(comfy.loras / GLOW, comfy.loras / "unread.safetensors")
    model = flux("fp8")
    with pytest.raises(Failed) as failure:
        comfy.values(sample(ours(probe("CancelSoon", model=model), "unread.safetensors")))
    assert (failure.value.node, failure.value.cancelled) == ("LoragraftLoader", True)
    assert torch.equal(*comfy.values(sample(ours(model, "unread.safetensors")), sample(ours(model, GLOW))))


def test_the_factors_count_in_the_memory_budget_and_patches_do_not(comfy):
    def added(model):
        without, adapted = comfy.values(probe("Budget", model=model), probe("Budget", model=ours(model, FIRST)))
        return adapted - without

    factors = 4 * (768 + 256 + 256 + 1024 + 768 + 256 + 256 + 1280)
    assert 2 * factors <= added(flux("int8")) <= 32 * factors  # in 16 or 32 bits, and padded
    assert added(flux("float")) == 0


def test_no_model_is_kept_alive(comfy):
    model = ours(flux("fp8"), GOLD)
    comfy.values(probe("Watch", model=model), sample(model, seed=2))
    assert comfy.values(probe("Alive")) == [True]
    comfy.free()
    assert comfy.values(probe("Alive")) == [False]
