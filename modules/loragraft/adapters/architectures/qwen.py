"""Qwen-Image, its Edit models, and version 2.1."""

from loragraft.adapters.architectures.table import Architecture

QWEN_IMAGE = Architecture(
    "Qwen-Image",
    r"QwenImage(21)?Transformer",
    signs={
        r"transformer_blocks_\d+_img_mlp_(gate_up|gate_layer|proj|out) ": "Qwen-Image 2.1",
        r"transformer_blocks_\d+_(img|txt)_(mlp|mod)_": "Qwen-Image",
        # FLUX.1 has the same attention, but only 19 such blocks.
        r"transformer_blocks_(19|[2-5]\d)_attn_to_[qkv] \d+x3072$": "Qwen-Image",
    },
    scopes={
        ("transformer_blocks.#", "transformer_blocks.#"): {
            "img_mlp.gate_up": ("img_mlp.gate_layer", "img_mlp.proj"),
        },
    },
    shallower={"FLUX.1": (19, 0)},
)
