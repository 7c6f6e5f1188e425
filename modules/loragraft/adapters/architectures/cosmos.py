"""Cosmos 1 and 2, and Anima, which is a Cosmos 2. Anima's `llm_adapter` is a component of its own: see dialects."""

from loragraft.adapters.architectures.table import HEAD_NORMS, TOP, Architecture, Leaves

_ATTENTION: Leaves = {
    "q_proj": "to_q",
    "k_proj": "to_k",
    "v_proj": "to_v",
    "output_proj": "to_out.0",
    **HEAD_NORMS,
}
_MODULATION: Leaves = {"1": "linear_1", "2": "linear_2"}
_MLP: Leaves = {"layer1": "net.0.proj", "layer2": "net.2"}
_FIRST_ATTENTION: Leaves = {
    "to_q.0": "to_q",
    "to_q.1": "norm_q",
    "to_k.0": "to_k",
    "to_k.1": "norm_k",
    "to_v.0": "to_v",
}
_NAME = "Anima or Cosmos"

COSMOS = Architecture(
    _NAME,
    "^CosmosTransformer|^(GeneralDIT|MiniTrainDIT|Anima)$",
    signs={
        r"blocks_\d+_((self|cross)_attn_output_proj|mlp_layer[12]|adaln_modulation_mlp_1) ": _NAME,
        r"transformer_blocks_\d+_norm3_linear_1 |blocks_block\d+_": _NAME,
        r"transformer_blocks_\d+_attn2_to_k (2048|4096|5120)x1024$": _NAME,
    },
    hints={r"blocks_\d+_cross_attn_q_proj ": _NAME},
    scopes={
        ("blocks.#.self_attn", "transformer_blocks.#.attn1"): _ATTENTION,
        ("blocks.#.cross_attn", "transformer_blocks.#.attn2"): _ATTENTION,
        ("blocks.#.adaln_modulation_self_attn", "transformer_blocks.#.norm1"): _MODULATION,
        ("blocks.#.adaln_modulation_cross_attn", "transformer_blocks.#.norm2"): _MODULATION,
        ("blocks.#.adaln_modulation_mlp", "transformer_blocks.#.norm3"): _MODULATION,
        ("blocks.#.mlp", "transformer_blocks.#.ff"): _MLP,
        # Cosmos 1
        ("blocks.block#.blocks.0.block.attn", "transformer_blocks.#.attn1"): _FIRST_ATTENTION,
        ("blocks.block#.blocks.1.block.attn", "transformer_blocks.#.attn2"): _FIRST_ATTENTION,
        ("blocks.block#.blocks.2.block", "transformer_blocks.#.ff"): _MLP,
        **{
            (f"blocks.block#.blocks.{n}.adaLN_modulation", f"transformer_blocks.#.norm{n + 1}"): _MODULATION
            for n in range(3)
        },
        ("extra_pos_embedder", "learnable_pos_embed"): {},
        ("final_layer.adaln_modulation", "norm_out"): _MODULATION,
        ("t_embedder.1", "time_embed.t_embedder"): {},
        TOP: {
            "t_embedding_norm": "time_embed.norm",
            "affline_norm": "time_embed.norm",
            "x_embedder.proj.1": "patch_embed.proj",
            "final_layer.linear": "proj_out",
        },
    },
    # Anima 2.9B's places are those of its expand_manifest.json; 3.8B's were found by comparing its weights to 2.9B's.
    growth={40: (2, 5, 8, 11, 14, 17, 21, 24, 27, 30, 33, 36), 52: tuple(range(3, 48, 4))},
)
