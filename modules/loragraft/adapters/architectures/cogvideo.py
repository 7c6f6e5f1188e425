"""CogVideoX. Its trainers write diffusers' names, and ComfyUI's class has names of its own."""

from loragraft.adapters.architectures.table import Architecture

COGVIDEOX = Architecture(
    "CogVideoX",
    "^CogVideoXTransformer",
    signs={r"blocks_\d+_(attn_out|ff_proj) |transformer_blocks_\d+_attn1_to_q 1920x1920$": "CogVideoX"},
    scopes={
        ("blocks.#", "transformer_blocks.#"): {
            "q": "attn1.to_q",
            "k": "attn1.to_k",
            "v": "attn1.to_v",
            "attn_out": "attn1.to_out.0",
            "norm_q": "attn1.norm_q",
            "norm_k": "attn1.norm_k",
            "ff_proj": "ff.net.0.proj",
            "ff_out": "ff.net.2",
        },
    },
)
