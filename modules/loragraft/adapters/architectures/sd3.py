"""Stable Diffusion 3 and 3.5."""

from loragraft.adapters.architectures.flux1 import ADDED_QKV, QKV
from loragraft.adapters.architectures.table import TOP, Architecture, qkv, swapped

SD3 = Architecture(
    "SD3",
    "SD3Transformer|^OpenAISignatureMMDITWrapper$",
    signs={
        r"joint_blocks_\d+_": "SD3 or SD3.5",
        r"transformer_blocks_\d+_attn_to_[qkv] \d+x(1536|2432)$": "SD3 or SD3.5",
    },
    hints={r"pos_embed_proj ": "SD3 or SD3.5"},
    scopes={
        ("joint_blocks.#.x_block", "transformer_blocks.#"): {
            "attn.qkv": QKV,
            "attn.proj": "attn.to_out.0",
            "attn.ln_q": "attn.norm_q",
            "attn.ln_k": "attn.norm_k",
            "attn2.qkv": qkv("attn2"),
            "attn2.proj": "attn2.to_out.0",
            "attn2.ln_q": "attn2.norm_q",
            "attn2.ln_k": "attn2.norm_k",
            "mlp.fc1": "ff.net.0.proj",
            "mlp.fc2": "ff.net.2",
            "adaLN_modulation.1": "norm1.linear",
        },
        ("joint_blocks.#.context_block", "transformer_blocks.#"): {
            "attn.qkv": ADDED_QKV,
            "attn.proj": "attn.to_add_out",
            "attn.ln_q": "attn.norm_added_q",
            "attn.ln_k": "attn.norm_added_k",
            "mlp.fc1": "ff_context.net.0.proj",
            "mlp.fc2": "ff_context.net.2",
            # Only the last block's gives just a shift and a scale.
            "adaLN_modulation.1": swapped("norm1_context.linear", only_pairs=True),
        },
        TOP: {
            "x_embedder.proj": "pos_embed.proj",
            "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
            "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
            "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
            "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
            "final_layer.linear": "proj_out",
            "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
        },
    },
)
