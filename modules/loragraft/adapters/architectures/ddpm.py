"""diffusers' plain UNet, as in DDPM. Its checkpoints from before diffusers 0.17 have other names for attention."""

from loragraft.adapters.architectures.table import Architecture

_ATTENTIONS = ("down_blocks.#.attentions.#", "mid_block.attentions.#", "up_blocks.#.attentions.#")
_OLDER_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_BLOCK = r"((down|up)_blocks_\d+|mid_block)_"

DDPM = Architecture(
    "DDPM",
    "^UNet2DModel$",
    signs={
        # Stable Diffusion has transformer blocks around its attention, and is at least 320 channels wide.
        rf"{_BLOCK}attentions_\d+_(to_[qkv]|to_out_0|query|key|value|proj_attn) ": "DDPM",
        r"(down_blocks_[01]|up_blocks_[2-5])_resnets_\d+_conv2 128x": "DDPM",
    },
    scopes={(attention, attention): _OLDER_NAMES for attention in _ATTENTIONS},
)
