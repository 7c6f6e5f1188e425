"""A checkpoint's denoisers and text encoders, listed from its headers and read a few layers at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from torch import Tensor

from loragraft.adapters.architectures import recognise
from loragraft.adapters.architectures.table import Architecture, flatten
from loragraft.convert.file_model import NamedShape, class_name_for, denoiser_name
from loragraft.deltas import Component
from loragraft.files.gguf import GGUFFile
from loragraft.files.header import TensorInfo, parse_json, read_header, refusal
from loragraft.files.tensors import TensorReader
from loragraft.host import DENOISERS, is_text_encoder

FOLDERS = (*DENOISERS, "text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")
"""The components of a pipeline that an adapter can change."""
_DENOISER, _T5 = "<denoiser>", "<t5>"
_PREFIXES = {
    "model.diffusion_model.": _DENOISER,
    "diffusion_model.": _DENOISER,
    "net.": _DENOISER,
    "cond_stage_model.transformer.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.clip_g.transformer.": "text_encoder_2",
    "text_encoders.t5xxl.transformer.": _T5,
}
"""Where one file holds several components."""
_OTHER_ENCODER = re.compile(r"cond_stage_model\.\w+|conditioner\.embedders\.\d+|text_encoders\.\w+(?=\.transformer)")
_FP8_SCALES = ("scale_weight", "weight_scale")
_NO_WEIGHT = re.compile(r"(scaled_fp8|\.(bias|scale_weight|weight_scale|scale_input|input_scale|comfy_quant))$")
_TABLE = re.compile(r"(embed_tokens|(token|position|word)_embeddings?|shared|relative_attention_bias)$")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    file: TensorReader | GGUFFile
    entry: TensorInfo


class StoredLayer(NamedShape):
    """A layer of a checkpoint, with where its weight, its bias and an fp8 weight's scale are."""

    def __init__(self, component: str, key: str, tensors: Mapping[str, StoredTensor]) -> None:
        name, self.entry = key.removesuffix(".weight"), tensors[key].entry
        shape = self.entry.shape
        if name == key or len(shape) == 1:
            op = "parameter"
        else:
            op = "embedding" if _TABLE.search(name) else "linear" if len(shape) == 2 else "conv"
        super().__init__(component, name, shape, op)
        keys = {"weight": key, "bias": f"{name}.bias"} | {role: f"{name}.{role}" for role in _FP8_SCALES}
        self.tensors = {role: tensors[each] for role, each in keys.items() if each in tensors}


class Checkpoint:
    """A diffusers folder, of a pipeline or of one model, or one `.safetensors` or `.gguf` file.

    components: named as in a pipeline, with `StoredLayer`s. A VAE is not among them.
    unknown: the prefixes of text encoders that are stored under other names than transformers'.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.metadata: dict[str, str] = {}
        self.unknown: list[str] = []
        self._denoiser_class = ""
        parts = self._parts()
        if not any(parts.values()):
            raise refusal(self.path, "it has no .safetensors file of a denoiser")
        architecture = self._architecture(parts)
        is_flux = architecture is not None and architecture.name == "FLUX.1"
        names = {_DENOISER: denoiser_name(architecture), _T5: "text_encoder_2" if is_flux else "text_encoder_3"}
        self.components: dict[str, Component] = {}
        for part, tensors in parts.items():
            name = names.get(part, part) or ("transformer" if len(parts) > 1 else "")
            layers = {layer.name: layer for layer in self._layers(name, tensors)}
            stated = "" if is_text_encoder(name) else self._denoiser_class
            class_name = stated or class_name_for(name, list(layers), architecture)
            self.components[name] = Component(name, class_name, {}, layers)

    def _parts(self) -> dict[str, dict[str, StoredTensor]]:
        path = self.path
        folders = [name for name in FOLDERS if (path / name).is_dir()]
        if folders:
            parts = {name: self._tensors(checkpoint_files(path, name)) for name in folders}
            return {name: tensors for name, tensors in parts.items() if tensors}
        tensors = self._tensors(checkpoint_files(path, "") if path.is_dir() else [path])
        parts = {}
        for prefix, part in _PREFIXES.items():
            if found := {key.removeprefix(prefix): each for key, each in tensors.items() if key.startswith(prefix)}:
                parts.setdefault(part, found)
        if _DENOISER not in parts:
            return {_DENOISER: tensors}
        others = (_OTHER_ENCODER.match(key) for key in tensors if not key.startswith(tuple(_PREFIXES)))
        self.unknown = sorted({match[0] for match in others if match})
        return parts

    def _architecture(self, parts: Mapping[str, Mapping[str, StoredTensor]]) -> Architecture | None:
        """A folder's configuration tells better than the layers' names do."""
        part = next((name for name in (_DENOISER, *DENOISERS) if name in parts), "")
        config = self.path / ("" if part == _DENOISER else part) / "config.json"
        with suppress(OSError, ValueError, LookupError, TypeError):
            self._denoiser_class = str(parse_json(config.read_bytes())["_class_name"])
        shapes = ((flatten(key.removesuffix(".weight")), each.entry.shape) for key, each in parts.get(part, {}).items())
        recognised = recognise(shapes, self._denoiser_class)
        return None if recognised is None else recognised[0]

    def _tensors(self, files: Sequence[Path]) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for path in files:
            file: TensorReader | GGUFFile
            if path.suffix.lower() == ".gguf":
                file = GGUFFile(path)
                entries = file.entries
            else:
                header = read_header(path)
                file, entries = TensorReader(header), header.entries
                self.metadata |= header.metadata
            for entry in entries:
                tensors.setdefault(entry.key, StoredTensor(file, entry))
        return tensors

    def _layers(self, component: str, tensors: Mapping[str, StoredTensor]) -> Iterator[StoredLayer]:
        for key, tensor in tensors.items():
            entry = tensor.entry
            is_float = "float" in entry.dtype or isinstance(tensor.file, GGUFFile)
            if re.search(r"lora_(down|A)\b|lokr_w1|hada_w1", key):
                raise refusal(self.path, "an adapter, not a checkpoint; resize it instead")
            if key.endswith("weight") and not is_float:
                raise refusal(self.path, f"its {key!r} is quantized; give a float, fp8 or GGUF checkpoint")
            if is_float and entry.shape and entry.size and not _NO_WEIGHT.search(key):
                layer = StoredLayer(component, key, tensors)
                for scale in filter(None, map(layer.tensors.get, _FP8_SCALES)):
                    if scale.entry.shape not in ((), (1,), entry.shape[:1], (entry.shape[0], 1)):
                        raise refusal(self.path, f"its {key!r} is scaled by blocks; give a float or GGUF checkpoint")
                yield layer


def read_layers(layers: Sequence[StoredLayer]) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each one's weight, as a matrix, and its bias. The next are read while the caller works on these."""
    tensors = _read([tensor for layer in layers for tensor in layer.tensors.values()])
    for layer in layers:
        values = {role: next(tensors) for role in layer.tensors}
        weight = values.pop("weight").reshape(layer.size)
        for role in values.keys() & _FP8_SCALES:
            weight = weight.float() * values[role].float().reshape(-1, 1)
        yield weight, values.get("bias")


def checkpoint_files(folder: Path, component: str) -> list[Path]:
    """A pipeline's subfolder, or the folder itself. Plain names come before variants such as `.fp16.safetensors`."""
    place = folder / component if (folder / component).is_dir() else folder
    files = [file for file in place.iterdir() if file.suffix.lower() == ".safetensors"]
    return sorted(files, key=lambda file: (file.name.count("."), file.name))


def _read(tensors: Sequence[StoredTensor]) -> Iterator[Tensor]:
    for file, run in groupby(tensors, key=lambda tensor: tensor.file):
        for values in file.read_each([[tensor.entry] for tensor in run]):
            yield from values.values()
