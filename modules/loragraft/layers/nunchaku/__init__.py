"""Nunchaku's 4-bit layers, in diffusers, nunchaku and nunchaku_lite: W4A4 folds, AWQ branches."""

from loragraft.layers.nunchaku.compiled import compiled_blocks
from loragraft.layers.nunchaku.linear import AWQLayer, FusedModuleLayer, W4A4Layer
from loragraft.layers.nunchaku.managed import managed_offload
from loragraft.layers.nunchaku.names import z_image_refiners
from loragraft.layers.nunchaku.norms import fused_norms

NUNCHAKU_KINDS = (W4A4Layer, FusedModuleLayer, AWQLayer)
NUNCHAKU_FLAVOURS = (compiled_blocks, z_image_refiners, fused_norms, managed_offload)

__all__ = ["NUNCHAKU_FLAVOURS", "NUNCHAKU_KINDS"]
