"""Lumina 2, and the two models that took over its original names: Z-Image and Ideogram 4."""

from loragraft.adapters.architectures.table import TOP, Architecture, Leaves, qkv

_STACKS = ("layers.#", "noise_refiner.#", "context_refiner.#")

_Z_BLOCK: Leaves = {
    "attention.qkv": qkv("attention"),
    "attention.out": "attention.to_out.0",
    "attention.to_out": "attention.to_out.0",
    "attention.wo": "attention.to_out.0",
    "attention.o": "attention.to_out.0",
    "attention.q_norm": "attention.norm_q",
    "attention.k_norm": "attention.norm_k",
}
_LUMINA_BLOCK: Leaves = {
    "attention.qkv": qkv("attn"),
    "attention.out": "attn.to_out.0",
    "attention.q_norm": "attn.norm_q",
    "attention.k_norm": "attn.norm_k",
    "feed_forward.w1": "feed_forward.linear_1",
    "feed_forward.w2": "feed_forward.linear_2",
    "feed_forward.w3": "feed_forward.linear_3",
    "adaLN_modulation.1": "norm1.linear",
    "attention_norm1": "norm1.norm",
    "attention_norm2": "norm2",
}
_LAYER = r"layers_\d+_(attention_(qkv|to_q)|feed_forward_w1)"

Z_IMAGE = Architecture(
    "Z-Image",
    "ZImageTransformer|^NextDiT",
    signs={rf"{_LAYER} \d+x3840$|all_(x_embedder|final_layer)_": "Z-Image"},
    hints={rf"{_LAYER} |(noise|context)_refiner_": "Z-Image"},
    scopes={
        **{(stack, stack): _Z_BLOCK for stack in _STACKS},
        ("x_embedder", "all_x_embedder.2-1"): {},
        ("final_layer", "all_final_layer.2-1"): {},
    },
)
IDEOGRAM4 = Architecture(
    "Ideogram 4",
    "Ideogram46?Transformer",
    signs={rf"{_LAYER} \d+x4608$|llm_cond_proj |layers_\d+_attention_o ": "Ideogram 4"},
    scopes={("layers.#", "layers.#"): _Z_BLOCK},
)
LUMINA2 = Architecture(
    "Lumina 2",
    "Lumina2Transformer|^NextDiT$",
    signs={
        rf"{_LAYER} \d+x2304$|time_caption_embed_|layers_\d+_feed_forward_linear_1 ": "Lumina 2",
        r"layers_\d+_(attn_to_q \d+x2304$|adaln_modulation_1 )": "Lumina 2",
    },
    scopes={
        ("context_refiner.#", "context_refiner.#"): {**_LUMINA_BLOCK, "attention_norm1": "norm1"},
        ("noise_refiner.#", "noise_refiner.#"): _LUMINA_BLOCK,
        ("layers.#", "layers.#"): _LUMINA_BLOCK,
        ("cap_embedder", "time_caption_embed.caption_embedder"): {},
        TOP: {
            "t_embedder.mlp.0": "time_caption_embed.timestep_embedder.linear_1",
            "t_embedder.mlp.2": "time_caption_embed.timestep_embedder.linear_2",
            "final_layer.adaLN_modulation.1": "norm_out.linear_1",
            "final_layer.linear": "norm_out.linear_2",
        },
    },
)
