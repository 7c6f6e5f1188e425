"""AuraFlow."""

from loragraft.adapters.architectures.table import MLP_EMBEDDER, TOP, Architecture, Leaves, swapped

_MLP: Leaves = {"c_fc1": "linear_1", "c_fc2": "linear_2", "c_proj": "out_projection"}
_IMAGE = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0")
_TEXT = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out")


def _attention(stream: int, names: tuple[str, ...]) -> Leaves:
    return {f"attn.w{stream}{letter}": name for letter, name in zip("qkvo", names, strict=True)}


AURAFLOW = Architecture(
    "AuraFlow",
    "^AuraFlowTransformer|^MMDiT$",
    signs={r"(double_layers|single_layers|joint_transformer_blocks)_\d+_": "AuraFlow"},
    scopes={
        ("double_layers.#.mlpX", "joint_transformer_blocks.#.ff"): _MLP,
        ("double_layers.#.mlpC", "joint_transformer_blocks.#.ff_context"): _MLP,
        ("double_layers.#", "joint_transformer_blocks.#"): {
            **_attention(1, _TEXT),
            **_attention(2, _IMAGE),
            "modX.1": "norm1.linear",
            "modC.1": "norm1_context.linear",
        },
        ("single_layers.#.mlp", "single_transformer_blocks.#.ff"): _MLP,
        ("single_layers.#", "single_transformer_blocks.#"): {**_attention(1, _IMAGE), "modCX.1": "norm1.linear"},
        ("t_embedder", "time_step_proj"): MLP_EMBEDDER,
        TOP: {
            "cond_seq_linear": "context_embedder",
            "init_x_linear": "pos_embed.proj",
            "positional_encoding": "pos_embed.pos_embed",
            "final_linear": "proj_out",
            "modF.1": swapped("norm_out.linear"),
        },
    },
)
