"""MiniMax H3."""

from loragraft.adapters.architectures.table import TOP, Architecture, Leaves, Translation, qkv, swapped

_BLOCK: Leaves = {
    "attn.qkv_proj": Translation(qkv("attn"), head_size=128),
    "attn.out_proj": "attn.to_out.0",
    "attn.q_norm": "attn.norm_q",
    "attn.k_norm": "attn.norm_k",
    "mlp.fc1": swapped("ff.net.0.proj"),
    "mlp.fc2": "ff.net.2",
}

MINIMAX_H3 = Architecture(
    "MiniMax H3",
    r"^MiniMaxH3(\w*Transformer|Model$)",
    signs={
        r"token_refiner_|(transformer_)?blocks_\d+_(adaln_proj_linear|attn_qkv_proj) ": "MiniMax H3",
        r"transformer_blocks_\d+_attn_to_q 7168x5376$": "MiniMax H3",
    },
    scopes={
        ("blocks.#", "transformer_blocks.#"): _BLOCK,
        ("token_refiner.blocks.#", "token_refiner.refiner_blocks.#"): _BLOCK,
        TOP: {
            "video_patch_proj": "proj_in",
            "audio_patch_proj": "audio_proj_in",
            "condition_proj": "context_embedder",
            "time_embedder.proj_in": "time_embedder.linear_1",
            "time_embedder.proj_out": "time_embedder.linear_2",
            "final_layer.norm": "norm_out.norm",
            "final_layer.adaln_proj.linear": "norm_out.linear",
            "final_layer.video_out": "proj_out",
            "final_layer.audio_out": "audio_proj_out",
        },
    },
    header_alpha="alpha",
)
