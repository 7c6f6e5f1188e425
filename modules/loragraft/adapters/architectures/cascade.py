"""Stable Cascade's stages B and C. ComfyUI splits the fused projection, and keeps the level `attn`."""

from loragraft.adapters.architectures.table import TOP, Architecture, Leaves

_ATTENTION: Leaves = {
    **dict.fromkeys(("in_proj", "in_proj_weight"), ("to_q", "to_k", "to_v")),
    "out_proj": "to_out.0",
}

STABLE_CASCADE = Architecture(
    "Stable Cascade",
    "^StableCascadeUNet$|^Stage[BC]$",
    signs={r"(down|up)_blocks_\d+_\d+_(attention|channelwise|kv_mapper)_": "Stable Cascade"},
    scopes={
        ("down_blocks.#.#.attention.attn", "down_blocks.#.#.attention"): _ATTENTION,
        ("up_blocks.#.#.attention.attn", "up_blocks.#.#.attention"): _ATTENTION,
        TOP: {"clip_mapper": "clip_txt_pooled_mapper"},
    },
)
