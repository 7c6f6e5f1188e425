"""Anima, a Cosmos 2 transformer. Its `llm_adapter` is a component of its own: see dialects."""

from loragraft.adapters.architectures.table import TOP, Architecture, Leaves

_ATTENTION: Leaves = {
    "q_proj": "to_q",
    "k_proj": "to_k",
    "v_proj": "to_v",
    "output_proj": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
_MODULATION: Leaves = {"1": "linear_1", "2": "linear_2"}

ANIMA = Architecture(
    "Anima",
    signs={
        r"blocks_\d+_((self|cross)_attn_output_proj|mlp_layer[12]|adaln_modulation_mlp_1) ": "Anima",
        r"transformer_blocks_\d+_norm3_linear_1 ": "Anima",
    },
    hints={r"blocks_\d+_cross_attn_q_proj ": "Anima"},
    scopes={
        ("blocks.#.self_attn", "transformer_blocks.#.attn1"): _ATTENTION,
        ("blocks.#.cross_attn", "transformer_blocks.#.attn2"): _ATTENTION,
        ("blocks.#.adaln_modulation_self_attn", "transformer_blocks.#.norm1"): _MODULATION,
        ("blocks.#.adaln_modulation_cross_attn", "transformer_blocks.#.norm2"): _MODULATION,
        ("blocks.#.adaln_modulation_mlp", "transformer_blocks.#.norm3"): _MODULATION,
        ("blocks.#.mlp", "transformer_blocks.#.ff"): {"layer1": "net.0.proj", "layer2": "net.2"},
        ("final_layer.adaln_modulation", "norm_out"): _MODULATION,
        ("t_embedder.1", "time_embed.t_embedder"): {},
        TOP: {
            "t_embedding_norm": "time_embed.norm",
            "x_embedder.proj.1": "patch_embed.proj",
            "final_layer.linear": "proj_out",
        },
    },
)
