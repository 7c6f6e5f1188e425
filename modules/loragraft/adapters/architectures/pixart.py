"""PixArt, and Sana and Sana-Video, which took over its original names."""

from loragraft.adapters.architectures.table import MLP_EMBEDDER, TOP, Architecture, Leaves, Scopes, qkv

_BLOCK: Leaves = {
    "attn.qkv": qkv("attn1"),
    "attn.proj": "attn1.to_out.0",
    "attn.q_norm": "attn1.norm_q",
    "attn.k_norm": "attn1.norm_k",
    "cross_attn.q_linear": "attn2.to_q",
    "cross_attn.kv_linear": ("attn2.to_k", "attn2.to_v"),
    "cross_attn.proj": "attn2.to_out.0",
    "cross_attn.q_norm": "attn2.norm_q",
    "cross_attn.k_norm": "attn2.norm_k",
}
_ENDS: Scopes = {
    ("y_embedder.y_proj", "caption_projection"): {"fc1": "linear_1", "fc2": "linear_2"},
    ("final_layer", ""): {"linear": "proj_out"},
}

PIXART = Architecture(
    "PixArt",
    "^PixArt(Transformer|MS$)",
    signs={r"(blocks_\d+_cross_attn_(q|kv)_linear|transformer_blocks_\d+_attn2_to_q) \d+x1152$": "PixArt"},
    scopes={
        **_ENDS,
        ("blocks.#", "transformer_blocks.#"): {**_BLOCK, "mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2"},
        ("t_embedder", "adaln_single.emb.timestep_embedder"): MLP_EMBEDDER,
        ("csize_embedder", "adaln_single.emb.resolution_embedder"): MLP_EMBEDDER,
        ("ar_embedder", "adaln_single.emb.aspect_ratio_embedder"): MLP_EMBEDDER,
        TOP: {"x_embedder.proj": "pos_embed.proj", "t_block.1": "adaln_single.linear"},
    },
)
SANA = Architecture(
    "Sana",
    "Sana(Video)?Transformer",
    signs={
        r"blocks_\d+_mlp_point_conv_|transformer_blocks_\d+_ff_conv_": "Sana",
        r"(blocks_\d+_cross_attn_(q|kv)_linear|transformer_blocks_\d+_attn[12]_to_q) \d+x2240$": "Sana",
    },
    scopes={
        **_ENDS,
        ("blocks.#", "transformer_blocks.#"): {
            **_BLOCK,
            "mlp.inverted_conv.conv": "ff.conv_inverted",
            "mlp.depth_conv.conv": "ff.conv_depth",
            "mlp.point_conv.conv": "ff.conv_point",
            "mlp.t_conv": "ff.conv_temp",
        },
        ("t_embedder", "time_embed.emb.timestep_embedder"): MLP_EMBEDDER,
        ("x_embedder.proj", "patch_embedding"): {},  # Sana-Video
        TOP: {
            "x_embedder.proj": "patch_embed.proj",
            "t_block.1": "time_embed.linear",
            "attention_y_norm": "caption_norm",
        },
    },
    shallower={"Sana 1.6B": (20, 0)},
)
