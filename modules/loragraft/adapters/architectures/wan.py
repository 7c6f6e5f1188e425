"""Wan 2.1 and 2.2, and the models built on them. The two denoisers of 2.2 have the same names."""

from loragraft.adapters.architectures.table import HEAD_NORMS, TOP, Architecture, Leaves

_ATTENTION: Leaves = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}
_BLOCK: Leaves = {
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
    "before_proj": "proj_in",
    "after_proj": "proj_out",
}
_STACKS = ("blocks.#", "vace_blocks.#")

WAN = Architecture(
    "Wan",
    r"(Wan(VACE|Animate2?)?|SkyReelsV2|ChronoEdit|Helios|AnyFlow\w*)Transformer|Wan\w*Model",
    signs={r"blocks_\d+_((self|cross)_attn_[qkvo] |attn[12]_to_|ffn_(0|2|net))": "Wan 2.x"},
    scopes={
        **{(f"{stack}.self_attn", f"{stack}.attn1"): _ATTENTION for stack in _STACKS},
        **{(f"{stack}.cross_attn", f"{stack}.attn2"): _ATTENTION for stack in _STACKS},
        **{(stack, stack): _BLOCK for stack in _STACKS},
        # Wan-Animate 2 wraps each block.
        ("blocks.#.block.self_attn", "blocks.#.attn1"): _ATTENTION,
        ("blocks.#.block.cross_attn", "blocks.#.attn2"): _ATTENTION,
        ("blocks.#.block", "blocks.#"): _BLOCK,
        ("face_adapter.fuser_blocks.#", "face_adapter.#"): {
            **HEAD_NORMS,
            "linear1_q": "to_q",
            "linear1_kv": ("to_k", "to_v"),
            "linear2": "to_out",
        },
        ("face_encoder", "face_encoder"): {f"{name}.conv": name for name in ("conv1_local", "conv2", "conv3")},
        ("img_emb.proj", "condition_embedder.image_embedder"): {
            "0": "norm1",
            "1": "ff.net.0.proj",
            "3": "ff.net.2",
            "4": "norm2",
        },
        TOP: {
            "head.head": "proj_out",
            "head": "proj_out",
            "head.modulation": "scale_shift_table",
            "time_embedding.0": "condition_embedder.time_embedder.linear_1",
            "time_embedding.2": "condition_embedder.time_embedder.linear_2",
            "text_embedding.0": "condition_embedder.text_embedder.linear_1",
            "text_embedding.2": "condition_embedder.text_embedder.linear_2",
            "time_projection.1": "condition_embedder.time_proj",
        },
    },
)
