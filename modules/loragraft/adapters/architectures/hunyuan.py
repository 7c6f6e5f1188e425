"""HunyuanVideo, its version 1.5, FramePack and HunyuanImage 2.1. ComfyUI gives their blocks FLUX.1's names."""

from loragraft.adapters.architectures.flux1 import ADDED_QKV, DOUBLE_BLOCK, EMBEDDER, ENDS, QKV, SINGLE_BLOCK
from loragraft.adapters.architectures.table import MLP_EMBEDDER, TOP, Architecture, Leaves, Scopes

_EMBEDDER: Leaves = {**EMBEDDER, **MLP_EMBEDDER}
# diffusers' three classes each have another name for the module that holds the embedders.
_HOLDERS = ("time_text_embed", "time_embed", "time_guidance_embed")

_SCOPES: Scopes = {
    ("double_blocks.#", "transformer_blocks.#"): {
        **DOUBLE_BLOCK,
        **dict(zip(("img_attn_q", "img_attn_k", "img_attn_v"), QKV, strict=True)),
        **dict(zip(("txt_attn_q", "txt_attn_k", "txt_attn_v"), ADDED_QKV, strict=True)),
        "img_attn_q_norm": "attn.norm_q",
        "img_attn_k_norm": "attn.norm_k",
        "txt_attn_q_norm": "attn.norm_added_q",
        "txt_attn_k_norm": "attn.norm_added_k",
        "img_mlp.fc1": "ff.net.0.proj",
        "img_mlp.fc2": "ff.net.2",
        "txt_mlp.fc1": "ff_context.net.0.proj",
        "txt_mlp.fc2": "ff_context.net.2",
        "img_mod.linear": "norm1.linear",
        "txt_mod.linear": "norm1_context.linear",
    },
    ("single_blocks.#", "single_transformer_blocks.#"): {
        **SINGLE_BLOCK,
        **dict(zip(("linear1_q", "linear1_k", "linear1_v"), QKV, strict=True)),
        "linear1_mlp": "proj_mlp",
        "linear2.fc": "proj_out",
        "q_norm": "attn.norm_q",
        "k_norm": "attn.norm_k",
        "modulation.linear": "norm.linear",
    },
    ("txt_in.individual_token_refiner.blocks.#", "context_embedder.token_refiner.refiner_blocks.#"): {
        "self_attn.qkv": QKV,
        "self_attn.proj": "attn.to_out.0",
        **dict.fromkeys(("mlp.0", "mlp.fc1"), "ff.net.0.proj"),
        **dict.fromkeys(("mlp.2", "mlp.fc2"), "ff.net.2"),
        "adaLN_modulation.1": "norm_out.linear",
    },
    ("txt_in.t_embedder", "context_embedder.time_text_embed.timestep_embedder"): _EMBEDDER,
    ("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder"): _EMBEDDER,
    **{("time_in", f"{holder}.timestep_embedder"): _EMBEDDER for holder in _HOLDERS},
    **{("time_r_in", f"{holder}.timestep_embedder_r"): _EMBEDDER for holder in _HOLDERS},
    **{("guidance_in", f"{holder}.guidance_embedder"): _EMBEDDER for holder in _HOLDERS},
    ("vector_in", "time_text_embed.text_embedder"): _EMBEDDER,
    ("byt5_in", "context_embedder_2"): {"layernorm": "norm", "fc1": "linear_1", "fc2": "linear_2", "fc3": "linear_3"},
    ("vision_in.proj", "image_embedder"): {"0": "norm_in", "1": "linear_1", "3": "linear_2", "4": "norm_out"},
    TOP: {
        **ENDS,
        "img_in.proj": "x_embedder.proj",
        "txt_in.input_embedder": "context_embedder.proj_in",
        "cond_type_embedding": "cond_type_embed",
    },
}
_ATTENTION = r"(double_blocks_\d+_img_attn_q(kv)?|transformer_blocks_\d+_attn_add_q_proj)"

HUNYUAN_IMAGE = Architecture(
    "HunyuanImage 2.1",
    "^HunyuanImageTransformer|^HunyuanVideo$",
    signs={rf"{_ATTENTION} \d+x3584$": "HunyuanImage 2.1"},
    scopes=_SCOPES,
)
HUNYUAN_VIDEO_15 = Architecture(
    "HunyuanVideo 1.5",
    "^HunyuanVideo(15Transformer|$)",
    signs={rf"{_ATTENTION} \d+x2048$": "HunyuanVideo 1.5"},
    scopes=_SCOPES,
)
HUNYUAN_VIDEO = Architecture(
    "HunyuanVideo",
    "^HunyuanVideo((Framepack)?Transformer|$)",
    signs={
        r"txt_in_individual_token_refiner_|context_embedder_token_refiner_": "HunyuanVideo",
        r"double_blocks_\d+_(img|txt)_(mlp_fc[12]|mod_linear) |single_blocks_\d+_modulation_linear ": "HunyuanVideo",
        # FLUX.1 has the same blocks, but only 19 and 38 of them.
        r"double_blocks_19_|single_(transformer_)?blocks_39_": "HunyuanVideo",
    },
    scopes=_SCOPES,
    shallower={"FLUX.1": (19, 38)},
)
