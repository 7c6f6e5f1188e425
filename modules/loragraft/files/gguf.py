"""Reads a GGUF file's tensors as float32, through the gguf package."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from loragraft.files.header import TensorInfo, damaged

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class GGUFFile:
    """The list of a file's tensors, and a `TensorReader`'s way to read them. A quantized one's dtype is GGUF's name."""

    def __init__(self, path: Path) -> None:
        from gguf import GGUFReader

        try:
            reader = GGUFReader(path)
        except (LookupError, ValueError) as error:
            raise damaged(path, f"cut short, or no GGUF file ({error})") from error
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.entries = []
        for name, tensor in self._tensors.items():
            # ComfyUI-GGUF's converter reshapes convolutions, so that their rows fill blocks.
            original = reader.get_field(f"comfy.gguf.orig_shape.{name}")
            shape = tuple(map(int, reversed(tensor.shape) if original is None else original.contents()))
            kind = tensor.tensor_type.name
            self.entries.append(TensorInfo(name, _FLOATS.get(kind, kind), shape, size=int(tensor.n_bytes)))

    def read_each(self, groups: Iterable[list[TensorInfo]]) -> Iterator[dict[str, Tensor]]:
        return ({entry.key: self._read(entry) for entry in group} for group in groups)

    def _read(self, entry: TensorInfo) -> Tensor:
        from gguf import dequantize

        stored = self._tensors[entry.key]
        return torch.tensor(dequantize(stored.data, stored.tensor_type)).reshape(entry.shape)
