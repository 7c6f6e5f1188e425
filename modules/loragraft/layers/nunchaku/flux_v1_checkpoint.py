"""FLUX v1's checkpoint file: the only place where Python can read that model's codes and their scales."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy
import torch
from torch import Tensor

from loragraft.errors import AdapterError
from loragraft.files.header import Header, read_header, refusal
from loragraft.files.tensors import TensorReader
from loragraft.layers.nunchaku.packed_tensors import PackedTensors

log = logging.getLogger("loragraft")
CPP_TENSORS = {"proj_down": "lora_down", "proj_up": "lora_up", "smooth_factor": "smooth"}
"""The tensors that the file and the C++ side name otherwise than the Python layers do."""
REMEDY = "give its checkpoint file, as in attach(model, checkpoint=path)"


class FluxV1Checkpoint:
    """A file that agrees with a loaded model, from `find_checkpoint`. The model's layers read their codes from it."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._entries = {entry.key: entry for entry in header.entries}

    def read(self, key: str) -> Tensor:
        entry = self._entries[key]
        # The reader widens NVFP4's 8-bit scales, and their layout is told by their dtype.
        return TensorReader(self._header).read([entry])[key].to(getattr(torch, entry.dtype))

    def mapped(self, key: str) -> Tensor:
        """A tensor of which only the parts that are looked at are read. It holds the file open, so don't keep it."""
        entry, path = self._entries[key], self._header.path
        try:
            self._header.check_unchanged()
            raw = numpy.memmap(path, numpy.uint8, "c", entry.start, entry.size)
        except OSError as error:
            raise refusal(path, f"cannot be read ({error.strerror})") from error
        return torch.from_numpy(raw).view(getattr(torch, entry.dtype)).view(entry.shape)

    def first_difference(self, held: Mapping[str, Tensor]) -> str | None:
        """A tensor that the file lacks or has otherwise, of those that the model keeps in Python.

        All shapes and vectors are compared. Of the factors, which are 400 MB, those of each stack's first block are.
        """
        held = {key: tensor for key, tensor in held.items() if tensor.numel()}
        for key, tensor in held.items():
            if key not in self._entries or self._entries[key].shape != tensor.shape:
                return key
        compared = [key for key, tensor in held.items() if tensor.ndim == 1 or (".0." in key and not tensor.is_meta)]
        stored = TensorReader(self._header).read(self._entries[key] for key in compared)
        return next((key for key in compared if not torch.equal(stored[key], held[key].to(stored[key]))), None)


def find_checkpoint(candidates: Iterable[Path], held: Mapping[str, Tensor]) -> FluxV1Checkpoint | str:
    """The first of the files that the model was loaded from, or else what to tell a user who needs it."""
    problems = []
    for path in candidates:
        try:
            checkpoint = FluxV1Checkpoint(read_header(path))
            difference = checkpoint.first_difference(held)
        except AdapterError as error:
            problems.append(str(error))
            continue
        if difference is None:
            return checkpoint
        problems.append(f"{path}: not the file that this model was loaded from, as {difference} differs")
    if problems:
        log.warning("Nunchaku's FLUX goes without its checkpoint file. %s", problems[0])
    return f"{REMEDY} ({problems[0]})" if problems else REMEDY


class FluxV1Tensors(PackedTensors):
    """One FLUX v1 layer's tensors: factors and vectors from the model's Python copy, and the rest from the file.

    It keeps what it has read, so make a new one for each use. `checkpoint` is what `find_checkpoint` gave.
    """

    def __init__(self, name: str, held: Mapping[str, Tensor], checkpoint: FluxV1Checkpoint | str) -> None:
        self._name, self._held, self._checkpoint = name, held, checkpoint
        self._read: dict[str, Tensor] = {}

    def key(self, name: str) -> str:
        return f"{self._name}.{CPP_TENSORS.get(name, name)}"

    def optional(self, name: str) -> Tensor | None:
        if name in ("qweight", "wscales", "wzeros"):
            return self._from_file(name)
        tensor = self._held.get(self.key(name))
        if tensor is None and name == "wcscales":
            # The C++ layer takes these even where the checkpoint has none, and can't drop them: ones stand for none.
            return torch.ones_like(self.get("bias"))
        return tensor

    def _from_file(self, name: str) -> Tensor:
        if isinstance(self._checkpoint, str):
            raise AdapterError(
                f"the weight of {self._name} is needed, as for DoRA, OFT, IA3 and restore, and "
                f"NunchakuFluxTransformer2dModel keeps it where it can't be read; {self._checkpoint}"
            )
        if name not in self._read:
            self._read[name] = self._checkpoint.read(self.key(name))
        return self._read[name]
