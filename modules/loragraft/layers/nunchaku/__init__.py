"""Nunchaku's 4-bit (SVDQuant) layers, as diffusers, nunchaku and nunchaku_lite load them.

A W4A4 layer's kernel has a low-rank channel, `proj_up @ proj_down`. An adapter is folded by appending its ranks to
those two factors. A W4A16 (AWQ) layer has no such channel in Python, so an adapter runs beside it, as a branch.

`linear` has the Python layers, and `fold` and `branch` their routes. `flux_v1` and `sana` have the models whose blocks
are C++. Unless a comment says otherwise, a quirk is that of nunchaku 1.2.0dev (commit 3a3cc3d) or diffusers 0.43.
"""

from loragraft.layers.nunchaku.diffusers_names import z_image_refiners
from loragraft.layers.nunchaku.flux_v1 import flux_v1_layers
from loragraft.layers.nunchaku.linear import W4A4Layer, W4A16Layer, ZImageQKVLayer
from loragraft.layers.nunchaku.qk_norms import fused_qk_norms
from loragraft.layers.nunchaku.qwen_offload import qwen_offload_layers
from loragraft.layers.nunchaku.sana import sana_layers

NUNCHAKU_KINDS = (W4A4Layer, ZImageQKVLayer, W4A16Layer)
NUNCHAKU_FLAVOURS = (flux_v1_layers, sana_layers, z_image_refiners, fused_qk_norms, qwen_offload_layers)

__all__ = ["NUNCHAKU_FLAVOURS", "NUNCHAKU_KINDS"]
