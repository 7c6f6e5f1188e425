"""FLUX.3."""

from loragraft.adapters.architectures.flux1 import EMBEDDER, QK_NORMS, QKV
from loragraft.adapters.architectures.table import TOP, Architecture, Leaves, swapped

_BLOCK: Leaves = {
    **QK_NORMS,
    "qkv": QKV,
    "q_proj": "attn.to_q",
    "k_proj": "attn.to_k",
    "v_proj": "attn.to_v",
    "attn_out": "attn.to_out.0",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_MODULATIONS: Leaves = {f"{mode}.lin": f"{mode}.linear" for mode in ("image", "image_cond", "txt")}

FLUX3 = Architecture(
    "FLUX.3",
    "Flux3Transformer",
    signs={
        r"(content_|txt_)?mode_blocks_|(early|single)_stream_modulations_": "FLUX.3",
        r"single_blocks_\d+_([qkv]_proj|qkv|attn_out|mlp_in|mlp_out) ": "FLUX.3",
        r"single_transformer_blocks_\d+_ff_linear_": "FLUX.3",
    },
    scopes={
        ("content_mode_blocks.image.#", "mode_blocks.image.#"): _BLOCK,
        ("content_mode_blocks.image_cond.#", "mode_blocks.image_cond.#"): _BLOCK,
        ("txt_mode_blocks.#", "txt_mode_blocks.#"): _BLOCK,
        ("single_blocks.#", "single_transformer_blocks.#"): _BLOCK,
        ("early_stream_modulations", "early_stream_modulations"): _MODULATIONS,
        ("single_stream_modulations", "single_stream_modulations"): _MODULATIONS,
        ("emb_in", "x_embedders"): {},
        ("time_in", "timestep_embedder"): EMBEDDER,
        ("ref_time_in", "target_timestep_embedder"): EMBEDDER,
        TOP: {
            "txt_in": "context_embedder",
            "final_layer.image.linear": "proj_out",
            "final_layer.image.adaLN_modulation.1": swapped("norm_out.linear"),
        },
    },
)
