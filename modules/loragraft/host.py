"""What the library is told about a model by the program that runs it. Importing this loads no torch.

A component's name gives its role. The names are diffusers', because adapter files, `Use.component` and reports use
them too; a program with other names lists its modules under these. A bare module is one component, named "".
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import nn

DENOISERS = ("transformer", "unet", "transformer_2")
"""The components that run on every step, the main one first."""
EXPERTS = ("transformer", "transformer_2")
"""The denoisers for high and for low noise, in a model that has two, such as Wan 2.2."""
WRAPPER_ATTRIBUTES = ("_orig_mod", "base_layer")
"""Where torch.compile and PEFT keep the module that they wrap. Neither is part of a layer's name."""


def is_text_encoder(component: str) -> bool:
    return component.startswith("text_encoder")


def denoisers_among(components: Collection[str]) -> list[str]:
    """All of them if none is named as a denoiser, as with a bare module."""
    return [name for name in DENOISERS if name in components] or list(components)


def has_two_experts(components: Collection[str]) -> bool:
    return all(name in components for name in EXPERTS)


def default_expert(components: Collection[str]) -> str | None:
    """The denoiser that takes a file which names neither of two; None if there is no choice to make."""
    return EXPERTS[0] if has_two_experts(components) else None


class Host:
    """A model's components by role, and where they run. A shell makes one for its graft, or overrides parts of it.

    It holds the components weakly, so that a model which the program unloads is freed.

    device: where the model runs, for a program that offloads in a way of its own. With None, each layer tells.
    """

    budgets_factors = False
    """True if the program makes room for the factors, so that the library need not ask how much memory is free."""

    def __init__(self, components: Mapping[str, nn.Module], device: torch.device | None = None) -> None:
        self.device = device
        self._remember(components)

    def components(self) -> dict[str, nn.Module]:
        """Those that are loaded now. Every request asks, so that it finds a component that was replaced."""
        modules = {name: reference() for name, reference in self._components.items()}
        return {name: module for name, module in modules.items() if module is not None}

    @property
    def can_replace_components(self) -> bool:
        """Whether another denoiser may follow one that was freed. If not, the graft ends with its denoiser."""
        return False

    @property
    def pipeline_name(self) -> str | None:
        """The class of the diffusers pipeline that calls the denoiser, if one does."""
        return None

    @property
    def checkpoint_name(self) -> str | None:
        """What the user knows the model by. It labels the stored calibration."""
        return None

    @property
    def feeds_control_channels(self) -> bool:
        """Whether the denoiser is given the extra input channels that a control LoRA adds."""
        name = self.pipeline_name
        if name is None:  # whoever calls a bare module chooses its input
            return True
        return "Control" in name.replace("ControlNet", "") or "Fill" in name

    def checkpoint_files(self, component: str) -> Iterable[Path]:
        """Files that the component may have been loaded from, for a model that hides its weights (Nunchaku's FLUX).

        Each is checked against the model, so a host that doesn't know which it was may list several.
        """
        return ()

    def is_resident(self, module: nn.Module) -> bool | None:
        """Whether a layer's weights stay on the device between its calls. With None, the weights and their hooks tell.

        It is asked at each call of a layer whose factors are not there. With True they stay, as far as they fit, until
        the weights leave or the request ends. With False they are copied over for that call.
        """
        return None

    def reserve(self, needs: Mapping[str, int]) -> None:
        """For a program that budgets the device's memory: the bytes that a request's factors add to each component.

        It is called before each request is mounted, also if it is the same again, and replaces the earlier needs.
        """

    def compute_dtype(self, component: str) -> torch.dtype | None:
        """What a component computes in, for a program whose layers cast their own weights. With None, they tell."""
        return None

    def original(self, module: nn.Module, name: str) -> torch.Tensor | None:
        """A parameter as the checkpoint has it, for a program that patches weights and later restores them.

        With None, the module's own is the original. DoRA, restore and the checkpoint's fingerprint read through this.
        """
        return None

    def _remember(self, components: Mapping[str, nn.Module]) -> None:
        self._components = {name: weakref.ref(module) for name, module in components.items()}


class DiffusersHost(Host):
    """The host of `loragraft.attach` and the commands: a diffusers pipeline, or a bare module."""

    def __init__(self, model: Any, checkpoint: str | os.PathLike[str] | None = None) -> None:
        components = components_of(model)
        super().__init__(components)
        self._model = weakref.ref(model)
        self._checkpoints = () if checkpoint is None else (Path(checkpoint).absolute(),)
        self._pipeline_name = None if "" in components else type(model).__name__

    def components(self) -> dict[str, nn.Module]:
        # A pipeline is often dropped for another around the same components, which then keep their adapters.
        model = self._model()
        if model is not None:
            self._remember(components_of(model))
        return super().components()

    @property
    def can_replace_components(self) -> bool:
        return self._model() is not None

    @property
    def pipeline_name(self) -> str | None:
        return self._pipeline_name

    def checkpoint_files(self, component: str) -> Iterable[Path]:
        return self._checkpoints


def components_of(model: Any, ignored: Collection[str] = ()) -> dict[str, nn.Module]:
    """A pipeline's modules by name, or a bare module under ""."""
    from torch import nn

    if isinstance(model, nn.Module):
        return {"": unwrapped(model)}
    attributes = getattr(model, "__dict__", {})  # not `.components`, which raises if a pipeline's config has drifted
    found = {
        name: unwrapped(part)
        for name, part in attributes.items()
        if isinstance(part, nn.Module) and not name.startswith("_") and name not in ignored
    }
    if not found:
        raise TypeError(f"expected a diffusers pipeline or a torch.nn.Module, not {type(model).__name__}")
    return found


def unwrapped(module: Any) -> nn.Module:
    """The module inside any wrappers of torch.compile and PEFT."""
    for name in WRAPPER_ATTRIBUTES:
        if name in module._modules:
            return unwrapped(module._modules[name])
    return module
