"""HunyuanDiT."""

from loragraft.adapters.architectures.table import HEAD_NORMS, MLP_EMBEDDER, TOP, Architecture, Leaves, swapped

_ATTENTION: Leaves = {
    **HEAD_NORMS,
    "Wqkv": ("to_q", "to_k", "to_v"),
    "q_proj": "to_q",
    "kv_proj": ("to_k", "to_v"),
    "out_proj": "to_out.0",
}
_PAIR: Leaves = {"0": "linear_1", "2": "linear_2"}

HUNYUAN_DIT = Architecture(
    "HunyuanDiT",
    "^HunyuanDiT2DModel|^HunYuanDiT$",
    signs={r"blocks_\d+_(attn1_wqkv |attn2_kv_proj |skip_linear |attn2_to_k 1408x1024$)": "HunyuanDiT"},
    scopes={
        ("blocks.#.attn1", "blocks.#.attn1"): _ATTENTION,
        ("blocks.#.attn2", "blocks.#.attn2"): _ATTENTION,
        ("blocks.#", "blocks.#"): {
            "norm1": "norm1.norm",
            "default_modulation.1": "norm1.linear",
            "mlp.fc1": "ff.net.0.proj",
            "mlp.fc2": "ff.net.2",
        },
        ("t_embedder", "time_extra_emb.timestep_embedder"): MLP_EMBEDDER,
        ("extra_embedder", "time_extra_emb.extra_embedder"): _PAIR,
        ("pooler", "time_extra_emb.pooler"): {},
        ("mlp_t5", "text_embedder"): _PAIR,
        TOP: {
            "x_embedder.proj": "pos_embed.proj",
            "style_embedder": "time_extra_emb.style_embedder",
            "final_layer.linear": "proj_out",
            "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
        },
    },
    exchanged=("norm2", "norm3"),
)
