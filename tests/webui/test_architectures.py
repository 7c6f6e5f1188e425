"""Models other than the built-in FLUX, with random weights. The stand-in can't load them: they need SDNEXT_DIR."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loragraft import demo
from tests.support.files import linears, write_lora
from tests.webui.harness import CONFIG

pytestmark = [
    pytest.mark.skipif("SDNEXT_DIR" not in os.environ, reason="SDNEXT_DIR names no SD.Next checkout"),
    pytest.mark.parametrize("server", ["sdnext"], indirect=True),
]


def write_kohya(path, parts, containing=""):
    """`parts` maps a prefix, such as "unet", to its module. Every linear whose name has `containing` is changed."""
    tensors = {}
    for prefix, module in parts.items():
        for name in linears(module, containing):
            layer, noise = module.get_submodule(name), torch.Generator().manual_seed(len(name))
            stem = f"lora_{prefix}_{name.replace('.', '_')}"
            tensors[f"{stem}.lora_down.weight"] = torch.randn(4, layer.in_features, generator=noise) / 8
            tensors[f"{stem}.lora_up.weight"] = torch.randn(layer.out_features, 4, generator=noise) / 8
    save_file(tensors, path)


def save(webui, pipeline, *names):
    for name in names:
        pipeline.save_pretrained(webui.data / "models" / "Diffusers" / name)
    webui.post("refresh-checkpoints")


@pytest.fixture(scope="module")
def sdxl_files(server):
    import diffusers
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo.MODEL / "tokenizer")
    clip = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
        projection_dim=32, bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(32, 128, 128), cross_attention_dim=832, use_linear_projection=True,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        addition_embed_type="text_time", addition_time_embed_dim=8, projection_class_embeddings_input_dim=80,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8,) * 4, norm_num_groups=4,
    )  # fmt: skip
    first = transformers.CLIPTextModel(clip)
    wide = transformers.CLIPTextConfig(**clip.to_dict() | {"hidden_size": 800})  # SD.Next pools only above 768
    second = transformers.CLIPTextModelWithProjection(wide)
    pipeline = diffusers.StableDiffusionXLPipeline(
        vae, first, second, tokenizer, tokenizer, unet, diffusers.EulerDiscreteScheduler(steps_offset=1)
    )
    save(server, pipeline, "tiny-sdxl", "tiny-sdxl-second")
    write_kohya(server.loras / "xl.safetensors", {"unet": unet}, "attentions")
    write_kohya(server.loras / "xl_middle.safetensors", {"unet": unet}, "mid_block.attentions")
    write_kohya(server.loras / "xl_first.safetensors", {"te1": first}, "layers.0")
    write_kohya(server.loras / "xl_second.safetensors", {"te2": second}, "layers.0")
    convolutions = {name: layer for name, layer in unet.named_modules() if name.endswith("samplers.0.conv")}
    diffs = {f"unet.{name}.diff": torch.randn_like(layer.weight) / 50 for name, layer in convolutions.items()}
    save_file(diffs, server.loras / "xl_samplers.safetensors")


@pytest.fixture(scope="module")
def other_models(server):
    yield server
    server.reload(**CONFIG)


@pytest.fixture
def sdxl(other_models, sdxl_files):
    other_models.reload(**CONFIG | {"sd_model_checkpoint": "Diffusers/tiny-sdxl"})
    return other_models


def test_block_weights_on_a_unet(sdxl):
    base, whole, middle = sdxl.picture(), sdxl.picture("<lora:xl:1>"), sdxl.picture("<lora:xl_middle:1>")
    assert whole.fields["loragraft"] == "exact" and min(middle.distance(whole), middle.distance(base)) > 0.5
    twenty, twelve = ",".join("0" * 10 + "1" + "0" * 9), ",".join("0" * 5 + "1" + "0" * 6)
    for options in (f"lbw={twenty}", f"lbw={twelve}", "in=0:out=0"):
        assert sdxl.picture(f"<lora:xl:1:{options}>") == middle, options
    assert sdxl.picture() == base


@pytest.mark.parametrize("name", ["xl_first", "xl_second"])
def test_either_text_encoder_gives_what_sdnexts_own_loader_gives(sdxl, name):
    sdxl.post("options", lora_apply_te=True)
    base, ours = sdxl.picture(), sdxl.picture(f"<lora:{name}:1>")
    theirs = sdxl.picture(f"<lora:{name}:1>", settings={"loragraft_enabled": False})
    assert (ours.fields["loragraft"], theirs.fields["loragraft"]) == ("exact", "left to SD.Next: loragraft is off")
    assert ours.distance(theirs) < 0.1 * ours.distance(base)
    assert sdxl.picture() == base


def test_sdnexts_own_loader_reads_an_extracted_unets_norms(sdxl):
    from loragraft.convert.conversion import Output
    from loragraft.convert.extract import extract

    base = sdxl.data / "models" / "Diffusers" / "tiny-sdxl"
    tuned = shutil.copytree(base, base.with_name("tiny-sdxl-tuned"))
    weights = load_file(base / "unet" / "diffusion_pytorch_model.safetensors")
    weights |= {key: value * 1.5 for key, value in weights.items() if key.endswith("norm1.weight")}
    weights |= {key: value + 0.01 for key, value in weights.items() if key.endswith(("to_v.weight", "conv2.weight"))}
    save_file(weights, tuned / "unet" / "diffusion_pytorch_model.safetensors")
    assert not extract(base, tuned, Output(sdxl.loras / "xl_found.safetensors", 4, reader="sdnext")).warnings
    sdxl.post("refresh-checkpoints")
    sdxl.reload(sdnq_quantize_weights=[])
    before, found = sdxl.picture(), sdxl.picture("<lora:xl_found:1>")
    sdxl.reload(sd_model_checkpoint="Diffusers/tiny-sdxl-tuned")
    assert found.distance(sdxl.picture()) < 0.01 * found.distance(before)


def test_a_refiner_leaves_the_base_models_adapters_alone(sdxl):
    alone = sdxl.picture("<lora:xl:1>")
    sdxl.post("options", sd_model_refiner="Diffusers/tiny-sdxl-second")
    try:
        refine = {"enable_hr": True, "refiner_steps": 4, "refiner_start": 0.5}
        refined = sdxl.picture("<lora:xl:1>", **refine)
        assert "refine" in refined.fields["Operations"] and refined.fields["loragraft"] == "exact"
        assert refined not in (alone, sdxl.picture(**refine))
        assert sdxl.picture("<lora:xl:1>") == alone
    finally:
        sdxl.post("options", sd_model_refiner="None")
    assert sdxl.picture("<lora:xl:1>") == alone


def test_hidiffusion_reads_an_adapter_once(sdxl):
    tags, request = "<lora:xl:1><lora:xl_samplers:1>", {"hidiffusion": True, "width": 256, "height": 256}
    first = sdxl.picture(tags, **request)
    assert "HiDiffusion" in first.fields and first.fields["loragraft"] == "exact"
    reads = sdxl.probe("reads")
    assert sdxl.picture(tags, **request) == first and sdxl.probe("reads") == reads
    assert first != sdxl.picture("<lora:xl:1>", **request)


def test_token_merging_reads_an_adapter_once(sdxl):
    if not sdxl.probe("has_tomesd"):
        pytest.skip("this SD.Next has not installed tomesd")
    merging = {"token_merging_method": "ToMe", "tome_ratio": 0.5}
    logged = len(sdxl.log())
    first = sdxl.picture("<lora:xl:1>", settings=merging)
    assert "Applying ToMe" in sdxl.log()[logged:] and first.fields["loragraft"] == "exact"
    reads = sdxl.probe("reads")
    assert sdxl.picture("<lora:xl:1>", settings=merging) == first and sdxl.probe("reads") == reads


def test_two_experts(other_models):
    import diffusers
    import transformers

    webui = other_models
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "text_dim": 32, "ffn_dim": 256, "num_layers": 1}
    experts = [diffusers.WanTransformer3DModel(**sizes) for _ in range(2)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo.MODEL / "tokenizer_2")
    umt5 = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    pipeline = diffusers.WanPipeline(
        tokenizer=tokenizer, text_encoder=transformers.UMT5EncoderModel(umt5),
        vae=diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=experts[0], transformer_2=experts[1], boundary_ratio=0.5,
    )  # fmt: skip
    save(webui, pipeline, "tiny-wan-a14b")
    for name in ("dance", "dance_low"):
        write_lora(webui.loras / f"{name}.safetensors", experts[0], linears(experts[0], "blocks"), size=0.2)

    def adapted(tags):
        picture, report = webui.picture(tags), webui.get("loragraft/report")
        assert report["headline"] == "exact" and not report["warnings"]
        return picture, {layer["component"] for adapter in report["adapters"] for layer in adapter["layers"]}

    webui.reload(**CONFIG | {"sd_model_checkpoint": "Diffusers/tiny-wan-a14b", "model_wan_stage": "combined"})
    base = webui.picture()
    high, low, both = map(adapted, ("<lora:dance:1:high>", "<lora:dance:1:low>", "<lora:dance:1><lora:dance_low:1>"))
    assert [each[1] for each in (high, low, both)] == [
        {"transformer"},
        {"transformer_2"},
        {"transformer", "transformer_2"},
    ]
    assert len({each.pixels.tobytes() for each in (base, high[0], low[0], both[0])}) == 4
    assert webui.picture() == base

    webui.reload(model_wan_stage="low noise")  # SD.Next's default: one expert alone
    assert adapted("<lora:dance:1>")[1] == {"transformer_2"}
    assert "is left out" in webui.picture("<lora:dance:1:high>").fields["loragraft warning"]


@pytest.mark.skipif("NUNCHAKU_DIR" not in os.environ, reason="NUNCHAKU_DIR names no Nunchaku checkout")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the emulation is for a WebUI that runs on the CPU")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_nunchakus_classes_on_the_emulation(other_models, version):
    from tests.nunchaku import flavours

    webui, source = other_models, flavours.float_model("flux")
    write_lora(webui.loras / "for_nunchaku.safetensors", source, linears(source, ".attn."), size=0.6)
    webui.reload(**CONFIG | {"sdnq_quantize_weights": []})
    webui.probe("load_nunchakus_source_with_the_lora_merged")
    merged = webui.picture()
    webui.probe(f"load_nunchaku_{version}")
    base, hosted = webui.picture(), webui.picture("<lora:for_nunchaku:1>")
    assert hosted.fields["loragraft"] == "exact"
    assert hosted.distance(merged) < 0.25 * base.distance(merged)
    assert webui.picture() == base
