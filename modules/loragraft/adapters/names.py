"""The former name of LayerIndex, until its callers have moved."""

from loragraft.adapters.layer_index import LayerIndex

Names = LayerIndex
