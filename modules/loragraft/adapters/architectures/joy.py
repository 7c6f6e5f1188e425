"""JoyAI-Image. diffusers and ComfyUI gather a block's attention layers under `attn`."""

from loragraft.adapters.architectures.table import Architecture

JOY_IMAGE = Architecture(
    "JoyAI-Image",
    r"^JoyImage\w*Transformer",
    signs={r"double_blocks_\d+_(attn_img_attn_|img_mlp_net_)": "JoyAI-Image"},
    scopes={(f"double_blocks.#.{side}_attn", f"double_blocks.#.attn.{side}_attn"): {} for side in ("img", "txt")},
)
