"""OmniGen 1, which is built on a language model."""

from loragraft.adapters.architectures.table import MLP_EMBEDDER, TOP, Architecture, qkv

OMNIGEN = Architecture(
    "OmniGen",
    "^OmniGenTransformer",
    signs={r"llm_layers_\d+_": "OmniGen"},
    scopes={
        ("llm.layers.#", "layers.#"): {
            "self_attn.qkv_proj": qkv("self_attn"),
            "self_attn.o_proj": "self_attn.to_out.0",
        },
        ("llm", ""): {},
        ("t_embedder", "t_embedder"): MLP_EMBEDDER,
        ("time_token", "time_token"): MLP_EMBEDDER,
        TOP: {
            "x_embedder.proj": "patch_embedding.output_image_proj",
            "input_x_embedder.proj": "patch_embedding.input_image_proj",
            "final_layer.linear": "proj_out",
            "final_layer.adaLN_modulation.1": "norm_out.linear",
        },
    },
)
