"""Reads adapter files: from keys to the model's layers, and from each family to terms.

Only `resolve` and `bundled_embeddings` import torch.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft.adapters.file_contents import EMBEDDING_PREFIX, EMBEDDING_REASON
from loragraft.adapters.peft_config import config_beside
from loragraft.adapters.summary import Summary, describe
from loragraft.files.header import DTYPES, Header, locate, read_header

if TYPE_CHECKING:
    from torch import Tensor

    from loragraft.adapters.adapter import Adapter
    from loragraft.deltas import Component

__all__ = ["EMBEDDING_REASON", "Summary", "bundled_embeddings", "describe", "files_of", "resolve"]


def resolve(
    source: str | os.PathLike[str] | Header, components: Mapping[str, Component], component: str | None = None
) -> Adapter:
    """Matches a file, a PEFT folder or a state dict's header to a model. `component` takes the denoiser's keys.

    Raises AdapterError if nothing fits.
    """
    from loragraft.adapters.adapter import Adapter

    return Adapter(source, components, component)


def files_of(path: str | os.PathLike[str]) -> list[Path]:
    """The files whose change changes the adapter. Nothing is read."""
    weights = locate(path)
    config = config_beside(weights)
    return [weights, config] if config else [weights]


def bundled_embeddings(path: str | os.PathLike[str]) -> dict[str, dict[str, Tensor]]:
    """The textual inversions in a file, by name and part, for a host to load."""
    from loragraft.files.tensors import TensorReader

    header = read_header(path)
    entries = [e for e in header.entries if e.key.startswith(EMBEDDING_PREFIX) and e.dtype in DTYPES and e.size]
    embeddings: dict[str, dict[str, Tensor]] = {}
    for key, tensor in TensorReader(header).read(entries).items():
        name, _, part = key.removeprefix(EMBEDDING_PREFIX).partition(".")
        embeddings.setdefault(name, {})[part] = tensor
    return embeddings
