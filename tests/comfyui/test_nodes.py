"""The nodes for tags, settings and saving, and the calibration."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.comfyui.harness import CLOSE, Failed, Node, built_in, differs, encode, flux, ours, probe, sample, settings

GOLD, GLOW = "gold.safetensors", "glow.safetensors"


def tags(model, text, clip=None):
    return Node("LoragraftTags", model=model, text=text, clip=clip)


def sent(comfy, output, node):
    """What sampling has sent for a node to show, last."""
    run = comfy.run(probe("Messages", after=output))
    return [data["sections"] for event, data in run.values[0] if event == "loragraft" and data["node"] == run.id(node)][
        -1
    ]


@pytest.mark.parametrize("format", ["float", "fp8"])
def test_tags_load_as_the_loader_does_and_pass_the_clean_text_on(comfy, format):
    model = flux(format)
    node = tags(model, "cat <lora:shiny v1.5:0.8> face <lora:glow:0.3><lora:first:0>")
    text, found, expected = comfy.values(node[2], sample(node), sample(ours(ours(model, GOLD, 0.8), GLOW, 0.3)))
    assert text == "cat face"
    assert torch.equal(found, expected)


@pytest.mark.parametrize("format", ["float", "fp8"])
def test_block_weights_choose_the_blocks(comfy, format):
    model = flux(format)
    weighted, expected = comfy.values(
        sample(tags(model, "<lora:gold:1:lbw=0,0,0,1,1>")), sample(ours(model, "singles.safetensors"))
    )
    assert torch.equal(weighted, expected)


@pytest.mark.parametrize("format", ["float", "fp8"])
def test_a_schedule_sets_each_steps_strength(comfy, format):
    def per_step(model):
        (messages,) = comfy.values(
            probe("Messages", after=sample(probe("Disturb", model=model, action="read a layer")))
        )
        return [data for event, data in messages if event == "output"][-4:]

    model = flux(format)
    base, full = per_step(model)[0], per_step(ours(model, "first.safetensors", 4.0))[0]
    scheduled = per_step(tags(model, "<lora:first:4@0,0@2,0@2.5,2@3>"))
    effect = torch.tensor(full) - torch.tensor(base)
    strengths = [
        4 * float((torch.tensor(each) - torch.tensor(base)) @ effect / (effect @ effect)) for each in scheduled
    ]
    assert strengths == pytest.approx([4, 2, 0, 2], abs=0.1)


def test_a_schedule_that_a_norm_cannot_follow_is_said(comfy):
    node = tags(flux("float"), "<lora:norms:1@0,0@1:oops>")
    shown = comfy.run(probe("Keep", value=sample(node))).shown(node)
    assert "keep the schedule's highest strength" in shown
    assert "ignored oops" in shown


def test_te_sets_the_text_encoders_strength(comfy):
    clip = Node("TinyFluxText", format="fp8")
    node, loader = (
        tags(flux("fp8"), "<lora:worded:te=0.4:unet=1>", clip),
        ours(flux("fp8"), "worded.safetensors", 1, clip, 0.4),
    )
    found, expected, base = comfy.values(*(encode(clip=each) for each in (node[1], loader[1], clip)))
    assert torch.equal(found, expected)
    assert not torch.equal(found, base)


@pytest.mark.parametrize(
    "text, said",
    [("<lora:gild>", "did you mean 'gold'"), ("<lora:../loras/gold>", "no adapter"), ("<lora:gold", "not closed")],
)
def test_a_bad_tag_fails_its_node(comfy, text, said):
    with pytest.raises(Failed, match=said) as failure:
        comfy.values(sample(tags(flux("float"), text)))
    assert failure.value.node == "LoragraftTags"


def test_settings_hold_for_the_whole_chain_and_sampling_tells_the_loader(comfy):
    model, chosen = flux("fp8"), {"mode": "svd", "rank": 4, "calibration": "off"}
    loader = ours(model, GLOW)
    after = sample(settings(loader, **chosen))
    assert "compressed to rank 4" in sent(comfy, after, loader)["applied"][0]
    late, early, exact = comfy.values(after, sample(ours(settings(model, **chosen), GLOW)), sample(loader))
    assert torch.equal(late, early)
    assert not torch.equal(late, exact)


@pytest.mark.parametrize("format", ["float", "Q8_0"])
def test_the_saved_chain_gives_the_same_under_the_built_in_loader(comfy, format):
    model, clip = flux(format), Node("TinyFluxText", format="float")
    first = ours(model, "worded.safetensors", 0.7, clip, 0.4)
    chain = ours(ours(first, GOLD, 0.5), "biases.safetensors")
    save = Node("LoragraftSave", model=chain, clip=first[1], filename_prefix=f"loras/chain-{format}", rank=256)
    assert "Warning" not in comfy.run(save).shown(save)
    name = f"chain-{format}_00001_.safetensors"
    theirs = Node("LoraLoader", model=model, clip=clip, lora_name=name, strength_model=1.0, strength_clip=1.0)
    for loaded in (theirs, ours(model, name, clip=clip)):
        assert differs(*comfy.values(*map(sample, (loaded, chain, model)))) < CLOSE
        assert differs(*comfy.values(*(encode(clip=each) for each in (loaded[1], first[1], clip)))) < CLOSE


def test_a_saved_t5_adapter_is_read_by_both_loaders(comfy):
    if not comfy.real:
        pytest.skip("the stand-in has no T5")
    model, clip = flux("float"), Node("TinyFluxText", format="float")
    loader = ours(model, "t5.safetensors", clip=clip)
    comfy.run(Node("LoragraftSave", model=loader, clip=loader[1], filename_prefix="loras/t5", rank=8))
    name = "t5_00001_.safetensors"
    theirs = Node("LoraLoader", model=model, clip=clip, lora_name=name, strength_model=1.0, strength_clip=1.0)
    for loaded in (theirs, ours(model, name, clip=clip)):
        assert differs(*comfy.values(*(encode(clip=each) for each in (loaded[1], loader[1], clip)))) < CLOSE


def test_saving_compresses_to_the_rank_and_says_what_was_kept(comfy):
    save = Node("LoragraftSave", model=ours(flux("float"), GLOW), filename_prefix="small", rank=2)
    assert "compressed to rank 2" in comfy.run(save).shown(save)
    tensors = load_file(comfy.base / "output" / "small_00001_.safetensors")
    assert {min(tensor.shape) for tensor in tensors.values()} == {2}


@pytest.mark.parametrize(
    "loaded, prefix, said", [(False, "empty", "nothing to save"), (True, "../outside", "outside the output")]
)
def test_saving_refuses_an_empty_chain_and_a_path_outside_the_output(comfy, loaded, prefix, said):
    model = ours(flux("float"), GOLD) if loaded else flux("float")
    with pytest.raises(Failed, match=said):
        comfy.run(Node("LoragraftSave", model=model, filename_prefix=prefix, rank=8))


def test_only_our_clones_calibrate_and_a_checkpoint_has_one_calibration(comfy):
    def stored():
        return list(comfy.calibrations.rglob("*.safetensors"))

    comfy.free()
    shutil.rmtree(comfy.calibrations, ignore_errors=True)
    model = flux("int8")
    chosen = settings(built_in(model, "first.safetensors"), mode="svd", rank=4)
    loader = ours(chosen, GLOW)
    assert "plain SVD" in sent(comfy, sample(loader, steps=30), loader)["applied"][0]
    assert "% captured" in sent(comfy, sample(loader, steps=2), chosen)["run"][0]
    comfy.values(sample(model, steps=50))
    assert not stored()
    comfy.values(sample(loader, seed=1, steps=30))
    assert "covariance SVD" in sent(comfy, sample(loader, seed=2), loader)["applied"][0]
    comfy.free()
    fresh = ours(settings(model, mode="svd", rank=4), GLOW)
    assert "covariance SVD" in comfy.run(probe("Keep", value=sample(fresh))).shown(fresh)
    assert len(stored()) == 1


def test_a_layer_that_never_ran_is_reported(comfy):
    loader = ours(flux("fp8"), GOLD)
    assert not sent(comfy, sample(loader, seed=3), loader)["run"]
    (warning,) = sent(comfy, sample(probe("Disturb", model=loader, action="bypass a layer")), loader)["run"]
    assert "'gold.safetensors': the model never called 1 of its layers" in warning
