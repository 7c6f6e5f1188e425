"""A model's configuration in a folder or on the Hugging Face hub, and the classes that it names."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from loragraft.host import DENOISERS

ROOT_CONFIGS = ("model_index.json", "config.json")
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

Config = dict[str, Any]


@dataclass(frozen=True)
class ModelConfigs:
    """The configuration of a diffusers pipeline or of one model, which the user called `name`."""

    name: str
    folder: Path
    root: Config

    @classmethod
    def find(cls, name: str) -> ModelConfigs:
        """Of a Hugging Face repository, nothing but these files is fetched."""
        folder = _folder(name)
        for file in ROOT_CONFIGS:
            if (folder / file).exists():
                return cls(name, folder, read_config(folder / file))
        raise ValueError(f"{name!r} is not a model: it has neither {' nor '.join(ROOT_CONFIGS)}")

    @property
    def is_pipeline(self) -> bool:
        return "Pipeline" in str(self.root.get("_class_name"))

    def subfolder(self, component: str) -> str:
        """Empty for the denoiser of an early pipeline, which lies beside model_index.json."""
        return "" if component in DENOISERS and not (self.folder / component).is_dir() else component

    def components(self) -> dict[str, Config]:
        """Of a pipeline's modules, by name."""
        listed = (name for name, origin in self.root.items() if isinstance(origin, list) and None not in origin)
        files = {name: self.folder / self.subfolder(name) / "config.json" for name in listed}
        return {name: read_config(file) for name, file in files.items() if file.exists()}

    def denoisers(self) -> dict[str, Config]:
        """Of a pipeline, the main one first."""
        components = self.components()
        if not (denoisers := {name: components[name] for name in DENOISERS if name in components}):
            raise ValueError(f"{self.name!r} has neither a transformer nor a UNet")
        return denoisers


def checkpoint_path(name: str, components: Sequence[str]) -> Path:
    """A file or a folder. Of a Hugging Face repository, only the weights of these components are downloaded."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    is_file = path.suffix.lower() in (".safetensors", ".gguf")
    if path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or is_file:
        raise FileNotFoundError(f"{name!r}: no such file or folder")
    from huggingface_hub import snapshot_download

    # A pipeline's repository often repeats its denoiser at the top, as a single file.
    for patterns in ([f"{part}/*.safetensors" for part in components], ["*.safetensors"]):
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def read_config(path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{str(path)!r} is not a JSON object")
    return config


def class_of(name: str, config: Config) -> Any:
    library = "diffusers" if "_class_name" in config else "transformers"
    class_name = config.get("_class_name") or (config.get("architectures") or [None])[0]
    if (found := getattr(import_module(library), str(class_name), None)) is None:
        raise ValueError(f"{name!r}: the installed {library} has no model class {class_name!r}")
    return found


def unquantized(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != "quantization_config"}


def empty_model(name: str, config: Config) -> Any:
    """On the meta device."""
    import torch

    model_class, config = class_of(name, config), unquantized(config)
    with torch.device("meta"):
        if "_class_name" in config:
            return model_class.from_config(config)
        return model_class(model_class.config_class.from_dict(config))


def _folder(name: str) -> Path:
    path = Path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{name!r} is a file; give a diffusers folder, or as --model a .safetensors or .gguf file")
    if not HUB_ID.fullmatch(name):
        raise FileNotFoundError(f"{name!r}: no such folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*ROOT_CONFIGS, "*/config.json"]))
    except (OSError, ValueError) as error:
        raise OSError(f"{name!r} is no folder, and can't be had from Hugging Face: {error}") from error
