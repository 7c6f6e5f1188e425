"""diffusers' converter for each architecture, with original keys to give it and the class that it converts for."""

import functools

from diffusers.loaders import single_file_utils as converters

from tests.adapters import originals

MINIMAX = {"num_attention_heads": 2, "attention_head_dim": 128}
SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SD35_MEDIUM = {
    "num_layers": 24,
    "num_attention_heads": 24,
    "caption_projection_dim": 1536,
    "dual_attention_layers": tuple(range(13)),
    "qk_norm": "rms_norm",
}
WAN_I2V = {"image_dim": 1280, "added_kv_proj_dim": 5120}


class KeptKeys(dict):
    """diffusers 0.43 looks for Cosmos 1's sign in a checkpoint that it has just emptied."""

    pop = dict.get


def converter(name, prefix="", unused=(), kind=dict, **options):
    """`unused`: keys that the converter insists on, though they are no parameter of the model."""

    def convert(keys):
        given = {prefix + key: value for key, value in keys.items()} | dict.fromkeys(unused)
        converted = getattr(converters, name)(kind(given), **options)
        return {key: value for key, value in converted.items() if value is not None}

    convert.name = name
    return convert


def checkpoint(model, **options):
    return converter(f"convert_{model}_transformer_checkpoint_to_diffusers", **options)


def _transformer(model, **options):
    return converter(f"convert_{model}_transformer_to_diffusers", **options)


def _unet(attention, config):
    levels = {"down_block_types": attention, "layers_per_block": 2, "addition_embed_type": None}
    convert = converter("convert_ldm_unet_checkpoint", "model.diffusion_model.", config=levels | config)
    return functools.partial(originals.unet, attention), convert, "UNet2DConditionModel", config


# the original's keys, their converter, diffusers' class, its config at full size
CASES = {
    "sd15": _unet((1, 1, 1, 0), {"cross_attention_dim": 768}),
    "sdxl": _unet((0, 1, 1), SDXL),
    "animatediff": (
        originals.animatediff,
        converter("convert_animatediff_checkpoint_to_diffusers"),
        "UNetMotionModel",
        {"cross_attention_dim": 768},
    ),
    "cascade": (
        originals.cascade,
        converter("convert_stable_cascade_unet_single_file_to_diffusers"),
        "StableCascadeUNet",
        {"clip_text_in_channels": 1280, "clip_image_in_channels": 768},
    ),
    "flux1": (originals.flux1, checkpoint("flux"), "FluxTransformer2DModel", {"guidance_embeds": True}),
    "chroma": (originals.chroma, checkpoint("chroma"), "ChromaTransformer2DModel", {}),
    "flux2": (originals.flux2, checkpoint("flux2"), "Flux2Transformer2DModel", {}),
    "flux3": (originals.flux3, checkpoint("flux3"), "Flux3Transformer2DModel", {}),
    "sd3": (originals.sd3, checkpoint("sd3", unused=["pos_embed"]), "SD3Transformer2DModel", SD35_MEDIUM),
    "qwen21": (originals.qwen21, checkpoint("qwen_image21"), "QwenImage21Transformer2DModel", {}),
    "z-image": (originals.z_image, checkpoint("z_image"), "ZImageTransformer2DModel", {}),
    "lumina2": (originals.lumina2, converter("convert_lumina2_to_diffusers"), "Lumina2Transformer2DModel", {}),
    "ideogram46": (originals.ideogram46, checkpoint("ideogram4_6"), "Ideogram46Transformer2DModel", {}),
    "wan": (originals.wan, _transformer("wan"), "WanTransformer3DModel", WAN_I2V),
    "wan-vace": (originals.wan_vace, _transformer("wan"), "WanVACETransformer3DModel", {}),
    "wan-animate": (originals.wan_animate, _transformer("wan"), "WanAnimateTransformer3DModel", {}),
    "wan-animate2": (originals.wan_animate2, _transformer("wan_animate_2"), "WanAnimate2Transformer3DModel", {}),
    "skyreels": (
        originals.wan,
        _transformer("wan"),
        "SkyReelsV2Transformer3DModel",
        WAN_I2V | {"num_attention_heads": 40},
    ),
    "chrono-edit": (originals.wan, _transformer("wan"), "ChronoEditTransformer3DModel", WAN_I2V),
    "krea2": (originals.krea2, checkpoint("krea2"), "Krea2Transformer2DModel", {}),
    "anima": (originals.anima, checkpoint("cosmos"), "CosmosTransformer3DModel", {"num_attention_heads": 16}),
    "cosmos1": (originals.cosmos1, checkpoint("cosmos", prefix="net.", kind=KeptKeys), "CosmosTransformer3DModel", {}),
    "minimax": (originals.minimax, checkpoint("minimax_h3", config=MINIMAX), "MiniMaxH3Transformer3DModel", {}),
    "hunyuan-video": (originals.hunyuan_video, _transformer("hunyuan_video"), "HunyuanVideoTransformer3DModel", {}),
    "ltx": (originals.ltx, checkpoint("ltx"), "LTXVideoTransformer3DModel", {}),
    "ltx2": (originals.ltx2, _transformer("ltx2"), "LTX2VideoTransformer3DModel", {}),
    "mochi": (originals.mochi, checkpoint("mochi"), "MochiTransformer3DModel", {}),
    "auraflow": (
        originals.auraflow,
        checkpoint("auraflow", unused=["positional_encoding"]),
        "AuraFlowTransformer2DModel",
        {},
    ),
    "sana": (
        originals.sana,
        _transformer("sana", unused=["pos_embed", "y_embedder.y_embedding"]),
        "SanaTransformer2DModel",
        {},
    ),
    "hidream": (
        originals.one_naming("double_stream_blocks.1.block.attn1.to_q single_stream_blocks.1.block.ff_i.experts.0.w1"),
        _transformer("hidream"),
        "HiDreamImageTransformer2DModel",
        {"patch_size": 2, "caption_channels": [4096, 4096]},
    ),
    "ernie": (
        originals.one_naming("layers.1.self_attention.to_q layers.1.mlp.linear_fc2"),
        checkpoint("ernie_image"),
        "ErnieImageTransformer2DModel",
        {},
    ),
}
