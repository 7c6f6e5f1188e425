"""Deprecated: import from `routes.layer` and `layers.subclasses`."""

from loragraft.layers.subclasses import class_names
from loragraft.routes.layer import Layer, Location, Part

__all__ = ["Layer", "Location", "Part", "class_names"]
