"""Walking a pipeline or a module for its layers, and the names that files know them by."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.deltas import Component, Site
from loragraft.deltas.axis import put, take
from loragraft.layers.base import Layer, Location, Part
from loragraft.layers.kinds import FLAVOURS, KINDS
from loragraft.layers.plain import ParameterLayer

WRAPPED = ("_orig_mod", "base_layer")
"""Where torch.compile and PEFT keep the module that they stand in for. Neither is part of a name."""
DENOISERS = ("transformer", "unet", "transformer_2")


class LayerSite(Site):
    """A named weight, and the layers that hold it."""

    def __init__(self, name: str, layer: Layer, part: Part) -> None:
        self.component, self.name, self.shape, self.op = layer.component, name, part.shape, layer.op
        self.takes_bias = layer.takes_bias
        self.bias_size = layer.module.out_channels if layer.op == "conv_transpose" else part.shape[0]
        self.holders = [(layer, part)]

    def add(self, layer: Layer, part: Part) -> None:
        self.holders = sorted([*self.holders, (layer, part)], key=lambda held: (held[1].cut or slice(0)).start or 0)

    def weight(self) -> Tensor:
        cuts = [take(layer.weight(), part.rows, 0) for layer, part in self.holders]
        return cuts[0] if len(cuts) == 1 else torch.cat(cuts, 0 if self.holders[0][1].span else 1)

    def bias(self) -> Tensor | None:
        biases = [(bias, part) for layer, part in self.holders if (bias := layer.bias()) is not None]
        found = [put(take(bias, part.rows, 0), part.span, 0, self.shape[0]) for bias, part in biases]
        return sum(found[1:], found[0]) if found else None


class Model:
    """A model's layers as they were found. It holds the model weakly.

    `pipeline` is the pipeline's class name, or None for a bare module.
    """

    def __init__(
        self, roots: Mapping[str, nn.Module], pipeline: str | None = None, device: torch.device | None = None
    ) -> None:
        self.pipeline, self.device = pipeline, device
        self.layers: list[Layer] = []
        self.components: dict[str, Component] = {}
        self._roots = {name: weakref.ref(root) for name, root in roots.items()}
        self._structure = _structure(roots)
        self._samples: list[Layer] = []
        for name, root in roots.items():
            self._add(name, root, device)
        self.names = tuple((part.name, site) for part in self.components.values() for site in part.sites)

    @property
    def roots(self) -> dict[str, nn.Module]:
        """The components that are still loaded."""
        return {name: root for name, reference in self._roots.items() if (root := reference()) is not None}

    @property
    def denoisers(self) -> list[str]:
        """The components that run on every step; all of them if none is known as such."""
        return [name for name in DENOISERS if name in self._roots] or list(self._roots)

    def describes(self, roots: Mapping[str, nn.Module]) -> bool:
        """Whether these are still its components, with no module in them replaced."""
        return list(roots) == list(self._roots) and _structure(roots) == self._structure

    def placement(self) -> tuple[tuple[torch.device, torch.dtype], ...]:
        """Where, and in what, each component runs. Plans depend on it."""
        return tuple((layer.device, layer.dtype) for layer in self._samples)

    def _add(self, component: str, root: nn.Module, device: torch.device | None) -> None:
        top = Location(component, "", (weakref.ref(root),), device)
        aliases: list[tuple[str, str]] = []
        layers = list(_walk(root, top, {}, aliases))
        for flavour in FLAVOURS:
            layers = list(flavour(root, top, layers))
        sites: dict[str, LayerSite] = {}
        for layer in layers:
            for part in layer.parts:
                if part.cut is not None and part.name in sites:
                    sites[part.name].add(layer, part)
                else:
                    sites[part.name] = LayerSite(part.name, layer, part)
        for alias, name in aliases:
            if name in sites:
                sites[alias] = LayerSite(alias, *sites[name].holders[0])
        config = getattr(root, "config", {})
        config = dict(config) if isinstance(config, Mapping) else dict(vars(config))
        self.layers += layers
        self._samples += sorted(layers, key=lambda layer: not layer.quantized)[:1]
        self.components[component] = Component(component, type(root).__name__, config, sites)


def components_of(model: Any) -> dict[str, nn.Module]:
    """A pipeline's modules by name; a bare module under ""."""
    if isinstance(model, nn.Module):
        found = {"": model}
    elif hasattr(model, "__dict__"):  # not `.components`, which raises on a pipeline whose config has drifted
        found = {name: part for name, part in vars(model).items() if isinstance(part, nn.Module) and name[0] != "_"}
    else:
        found = {}
    if not found:
        raise TypeError(f"expected a diffusers pipeline or a torch.nn.Module, not {type(model).__name__}")
    return {name: _unwrapped(module) for name, module in found.items()}


def _unwrapped(module: Any) -> nn.Module:
    while (name := next((name for name in WRAPPED if name in module._modules), None)) is not None:
        module = module._modules[name]
    return module


def _walk(
    module: nn.Module, location: Location, seen: dict[int, str], aliases: list[tuple[str, str]]
) -> Iterator[Layer]:
    """A module that stands under several paths (a tied embedding) is one layer; its other paths are aliases."""
    first = seen.setdefault(id(module), location.name)
    kind = next((kind for kind in KINDS if kind.matches(module)), None)
    if first != location.name:
        aliases.append((location.name, first))
    else:
        yield from ParameterLayer.all_of(location, module) if kind is None else [kind(location)]
    for name, child in module._modules.items():
        if child is not None and weakref.ref(child := _unwrapped(child)) not in location.lineage:
            path = f"{location.name}.{name}" if location.name else name
            yield from _walk(
                child, replace(location, name=path, lineage=(weakref.ref(child), *location.lineage)), seen, aliases
            )


def _structure(roots: Mapping[str, nn.Module]) -> list[object]:
    """Quantizing replaces a module, its class or its weight's class. Every request checks this, so it is kept quick."""
    modules, seen = list(roots.values()), set()
    for module in modules:
        if (children := module._modules) and id(module) not in seen:
            seen.add(id(module))
            modules += [child for child in children.values() if child is not None]
    weights = [type(module._parameters.get("weight")) for module in modules]
    return [*map(weakref.ref, modules), *map(type, modules), *weights]
