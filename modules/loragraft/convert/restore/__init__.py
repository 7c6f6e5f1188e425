"""A LoRA that undoes quantization error. `restoration.py` is the place to start reading."""

from loragraft.convert.restore.restoration import Restoration, restore

__all__ = ["Restoration", "restore"]
