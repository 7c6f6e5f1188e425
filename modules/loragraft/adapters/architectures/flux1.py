"""FLUX.1 (dev, schnell, Kontext, Fill, Krea) and the models with its blocks, in BFL's, XLabs' and DiffSynth's names."""

from loragraft.adapters.architectures.table import TOP, Architecture, Leaves, Scopes, qkv, swapped

QKV = qkv("attn")
ADDED_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")

JOINT_ATTENTION: Leaves = {
    "img_attn.qkv": QKV,
    "txt_attn.qkv": ADDED_QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
}
QK_NORMS: Leaves = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}
ENDS: Leaves = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
}
EMBEDDER: Leaves = {"in_layer": "linear_1", "out_layer": "linear_2"}

DOUBLE_BLOCK: Leaves = {
    **JOINT_ATTENTION,
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
}
SINGLE_BLOCK: Leaves = {
    **QK_NORMS,
    "linear1": (*QKV, "proj_mlp"),
    "linear1_qkv": QKV,  # ComfyUI's name for the attention's rows alone
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
}

_SCOPES: Scopes = {
    ("double_blocks.#", "transformer_blocks.#"): {
        **DOUBLE_BLOCK,
        # XLabs
        "processor.qkv_lora1": QKV,
        "processor.qkv_lora2": ADDED_QKV,
        "processor.proj_lora1": "attn.to_out.0",
        "processor.proj_lora2": "attn.to_add_out",
    },
    ("single_blocks.#", "single_transformer_blocks.#"): {
        **SINGLE_BLOCK,
        # XLabs
        "processor.qkv_lora": QKV,
        "processor.proj_lora": "proj_out",
        # DiffSynth
        "to_qkv_mlp": (*QKV, "proj_mlp"),
    },
    # DiffSynth
    ("blocks.#", "transformer_blocks.#"): {
        "attn.a_to_qkv": QKV,
        "attn.b_to_qkv": ADDED_QKV,
        "attn.a_to_out": "attn.to_out.0",
        "attn.b_to_out": "attn.to_add_out",
        "ff_a.0": "ff.net.0.proj",
        "ff_a.2": "ff.net.2",
        "ff_b.0": "ff_context.net.0.proj",
        "ff_b.2": "ff_context.net.2",
        "norm1_a.linear": "norm1.linear",
        "norm1_b.linear": "norm1_context.linear",
    },
    ("time_in", "time_text_embed.timestep_embedder"): EMBEDDER,
    ("vector_in", "time_text_embed.text_embedder"): EMBEDDER,
    ("guidance_in", "time_text_embed.guidance_embedder"): EMBEDDER,
    ("distilled_guidance_layer.layers.#", "distilled_guidance_layer.layers.#"): EMBEDDER,
    ("time_in", "time_embed.timestep_embedder"): EMBEDDER,  # LongCat-Image and Bria
    TOP: ENDS,
}
_SHALLOWER = {"Flex or FLUX.1 Lite": (8, 38), "LongCat-Image": (10, 20), "Ovis-Image": (6, 27)}

FLUX1 = Architecture(
    "FLUX.1",
    "FluxTransformer|^Flux$",
    signs={
        r"single_(transformer_)?blocks_\d+_|double_blocks_\d+_|blocks_\d+_attn_a_to_qkv": "FLUX.1",
        r"transformer_blocks_\d+_(attn_to_[qkv]|ff(_context)?_net_0_proj) \d+x3072$": "FLUX.1",
        r"(vector_in|guidance_in|time_text_embed_guidance_embedder)_": "FLUX.1",
    },
    # For small test models, whose width says nothing.
    hints={r"transformer_blocks_\d+_attn_to_q \d+x\d{1,3}$": "FLUX.1"},
    scopes=_SCOPES,
    shallower=_SHALLOWER,
)
CHROMA = Architecture(
    "Chroma",
    "^Chroma(Transformer|Radiance$|$)",
    signs={"distilled_guidance_layer_": "Chroma"},
    scopes=_SCOPES,
    shallower=_SHALLOWER,
)
LONGCAT = Architecture(
    "LongCat-Image",
    "^LongCatImageTransformer|^Flux$",
    signs={"(txt_in|context_embedder) 3072x3584$": "LongCat-Image"},
    scopes=_SCOPES,
)
BRIA = Architecture("Bria", r"^Bria\w*Transformer", scopes=_SCOPES)
OVIS = Architecture(
    "Ovis-Image",
    "^OvisImageTransformer|^Flux$",
    signs={r"double_blocks_\d+_img_mlp_gate_proj |transformer_blocks_\d+_ff_net_0_proj 24576x3072$": "Ovis-Image"},
    scopes={
        **_SCOPES,
        ("double_blocks.#.img_mlp.down_proj", "transformer_blocks.#.ff.net.2"): {},
        ("double_blocks.#.txt_mlp.down_proj", "transformer_blocks.#.ff_context.net.2"): {},
        # Here it is diffusers that fuses two layers, so its name stands first.
        ("transformer_blocks.#", "double_blocks.#"): {
            "ff.net.0.proj": ("img_mlp.up_proj", "img_mlp.gate_proj"),
            "ff_context.net.0.proj": ("txt_mlp.up_proj", "txt_mlp.gate_proj"),
        },
        ("time_in", "timestep_embedder"): EMBEDDER,
        TOP: {
            **ENDS,
            "semantic_txt_in": "context_embedder",
            **dict.fromkeys(("semantic_txt_norm", "txt_norm"), "context_embedder_norm"),
        },
    },
)
