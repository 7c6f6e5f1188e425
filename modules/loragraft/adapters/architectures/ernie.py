"""ERNIE-Image, which has one naming only."""

from loragraft.adapters.architectures.table import Architecture

ERNIE_IMAGE = Architecture("ERNIE-Image", signs={r"layers_\d+_(self_attention_to_|mlp_linear_fc2 )": "ERNIE-Image"})
