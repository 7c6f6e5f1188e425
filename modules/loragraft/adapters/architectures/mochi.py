"""Mochi 1."""

from loragraft.adapters.architectures.table import MLP_EMBEDDER, TOP, Architecture, qkv, swapped

MOCHI = Architecture(
    "Mochi",
    "^MochiTransformer|^AsymmDiTJoint$",
    signs={r"blocks_\d+_attn_(qkv|proj)_[xy] |transformer_blocks_\d+_attn1_add_q_proj ": "Mochi"},
    scopes={
        ("blocks.#", "transformer_blocks.#"): {
            "attn.qkv_x": qkv("attn1"),
            "attn.qkv_y": ("attn1.add_q_proj", "attn1.add_k_proj", "attn1.add_v_proj"),
            "attn.proj_x": "attn1.to_out.0",
            "attn.proj_y": "attn1.to_add_out",
            "attn.q_norm_x": "attn1.norm_q",
            "attn.k_norm_x": "attn1.norm_k",
            "attn.q_norm_y": "attn1.norm_added_q",
            "attn.k_norm_y": "attn1.norm_added_k",
            "mlp_x.w1": swapped("ff.net.0.proj"),
            "mlp_x.w2": "ff.net.2",
            "mlp_y.w1": swapped("ff_context.net.0.proj"),
            "mlp_y.w2": "ff_context.net.2",
            "mod_x": "norm1.linear",
            "mod_y": "norm1_context.linear",
        },
        ("blocks.#.mod_y", "transformer_blocks.#.norm1_context.linear_1"): {},  # in the last block
        ("t_embedder", "time_embed.timestep_embedder"): MLP_EMBEDDER,
        ("t5_y_embedder", "time_embed.pooler"): {},
        TOP: {
            "x_embedder.proj": "patch_embed.proj",
            "t5_yproj": "time_embed.caption_proj",
            "final_layer.linear": "proj_out",
            "final_layer.mod": swapped("norm_out.linear"),
        },
    },
)
