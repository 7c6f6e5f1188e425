"""A patcher's model as the library sees it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import folder_paths
import torch
from torch import Tensor, nn

from loragraft.host import Host, unwrapped
from loragraft.hosts.comfyui.nunchaku import flux_wrapper

CLIPS = ("clip_l", "clip_g")
"""Adapter files number these two first, whatever other text encoders a model has."""


def component_paths(patcher: Any) -> dict[str, str]:
    """The library's name for each component, and its path in the patcher's model."""
    model = patcher.model
    if patcher.is_clip:
        encoders = [name for name, child in model.named_children() if "transformer" in child._modules]
        encoders.sort(key=lambda name: CLIPS.index(name) if name in CLIPS else len(CLIPS))
        names = ["text_encoder", *(f"text_encoder_{number}" for number in range(2, len(encoders) + 1))]
        return {name: f"{encoder}.transformer" for name, encoder in zip(names, encoders, strict=False)}
    if flux_wrapper(patcher) is not None:
        return {"transformer": "diffusion_model.model"}
    return {"unet" if "input_blocks" in unwrapped(model.diffusion_model)._modules else "transformer": "diffusion_model"}


def component_modules(patcher: Any) -> dict[str, nn.Module]:
    return {name: unwrapped(patcher.model.get_submodule(path)) for name, path in component_paths(patcher).items()}


class ComfyHost(Host):
    """The components of some patchers, for a session or for saving a model's and a CLIP's adapters together.

    It keeps no patcher, since that would keep the model alive. All clones of one patcher share the backups.
    """

    budgets_factors = True

    def __init__(self, *patchers: Any) -> None:
        roots = {name: root for patcher in patchers for name, root in component_modules(patcher).items()}
        super().__init__(roots, patchers[0].load_device)
        self.paths = {name: path for patcher in patchers for name, path in component_paths(patcher).items()}
        self._backups: dict[str, tuple[dict[str, Any], ...]] = {}
        self._places: weakref.WeakKeyDictionary[nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()
        self._dtypes: dict[str, torch.dtype] = {}
        for patcher in patchers:
            self.follow(patcher)

    def follow(self, patcher: Any) -> None:
        """Take up what this clone says of the model."""
        dtype = patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()
        for component in component_paths(patcher):
            self._backups[component] = patcher.backup, patcher.hook_backup
            self._dtypes[component] = dtype

    def key(self, component: str, path: str) -> str:
        """What the patcher calls the parameter at this path of a component."""
        return f"{self.paths[component]}.{path}"

    def original(self, module: nn.Module, name: str) -> Tensor | None:
        if module not in self._places:
            for component, root in self.components().items():
                self._places.update({each: (component, path) for path, each in root.named_modules()})
        component, path = self._places[module]
        key = self.key(component, f"{path}.{name}".lstrip("."))
        # Patches are applied first, and hooks on top of them. A backup's first item is the tensor.
        return next((backup[key][0] for backup in self._backups[component] if key in backup), None)

    def compute_dtype(self, component: str) -> torch.dtype:
        return self._dtypes[component]

    def is_resident(self, module: nn.Module) -> bool | None:
        """Under dynamic VRAM a weight always rests on the CPU, and has a signature while a copy of it is on the GPU."""
        state = vars(module)
        return state["_v_signature"] is not None if "_v" in state else None

    def checkpoint_files(self, component: str) -> Iterable[Path]:
        names = folder_paths.get_filename_list("diffusion_models")
        return (Path(folder_paths.get_full_path("diffusion_models", name)) for name in names)
