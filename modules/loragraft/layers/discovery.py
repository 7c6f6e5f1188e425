"""Walking a pipeline or a module for its layers, and the names that files know them by."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.deltas import Component, Site
from loragraft.deltas.axis import put, take
from loragraft.host import DiffusersHost, Host, denoisers_among, unwrapped
from loragraft.layers.kinds import KINDS, REVISERS
from loragraft.layers.plain import ParameterLayer
from loragraft.layers.same_weights import fused_parts, tied_embeddings
from loragraft.layers.weight_samples import WeightSamples
from loragraft.routes.layer import Layer, Location, Part


class LayerSite(Site):
    """A named weight, and the layers that hold it: each a cut of it, or each all of it."""

    def __init__(self, name: str, layer: Layer, part: Part, samples: WeightSamples) -> None:
        self._samples = samples
        self.component, self.name, self.shape, self.op = layer.component, name, part.shape, layer.op
        self.takes_bias = layer.takes_bias
        self.bias_size = layer.module.out_channels if layer.op == "conv_transpose" else part.shape[0]
        self.holders = [(layer, part)]

    def add(self, layer: Layer, part: Part) -> None:
        self.holders = sorted([*self.holders, (layer, part)], key=lambda held: (held[1].cut or slice(0)).start or 0)

    def weight(self) -> Tensor:
        cuts = [take(layer.weight(), part.rows, 0) for layer, part in self._read()]
        return cuts[0] if len(cuts) == 1 else torch.cat(cuts, 0 if self.holders[0][1].span else 1)

    def bias(self) -> Tensor | None:
        biases = [(bias, part) for layer, part in self._read() if (bias := layer.bias()) is not None]
        found = [put(take(bias, part.rows, 0), part.span, 0, self.shape[0]) for bias, part in biases]
        return sum(found[1:], found[0]) if found else None

    def _read(self) -> list[tuple[Layer, Part]]:
        """The holders that make up the weight once."""
        holders = self.holders if self.holders[0][1].cut else self.holders[:1]
        for layer, _ in holders:
            self._samples.note_read(layer)
        return holders


class Model:
    """A model's layers and named weights, as hosting, calibration, export and restore see them.

    It holds the modules weakly. `roots` are the host's components at the time; `describes` says if they still are.
    """

    def __init__(self, roots: Mapping[str, nn.Module], host: Host | None = None) -> None:
        self.host = host or Host(roots)
        self.layers: list[Layer] = []
        self.components: dict[str, Component] = {}
        self._roots = {name: weakref.ref(root) for name, root in roots.items()}
        self._structure = _structure(roots)
        self._first_layers: list[Layer] = []
        found = {name: self._discover(name, root) for name, root in roots.items()}
        self.weights = WeightSamples(self.layers)
        for name, root in roots.items():
            self._add_component(name, root, *found[name])
        self.modules = frozenset(layer.location.lineage[0] for layer in self.layers)
        self.names = tuple((part.name, site) for part in self.components.values() for site in part.sites)

    @property
    def roots(self) -> dict[str, nn.Module]:
        """The components that are still loaded."""
        return {name: root for name, reference in self._roots.items() if (root := reference()) is not None}

    @property
    def denoisers(self) -> list[str]:
        """The components that run on every step; all of them if none is known as such."""
        return denoisers_among(self._roots)

    def describes(self, roots: Mapping[str, nn.Module]) -> bool:
        """Whether these are still its components, with no module in them replaced."""
        if list(roots) != list(self._roots):
            return False
        now = _structure(roots)
        # HiDiffusion and ToMe make their subclasses anew for every image, under the same names.
        return now == self._structure or _by_name(now) == _by_name(self._structure)

    def placement(self) -> tuple[tuple[torch.device, torch.dtype], ...]:
        """Where, and in what, each component runs. Plans depend on it."""
        return tuple((layer.device, layer.dtype) for layer in self._first_layers)

    def _discover(self, component: str, root: nn.Module) -> tuple[list[Layer], list[tuple[str, str]]]:
        host = self.host
        files = partial(host.checkpoint_files, component)
        top = Location(
            component, "", (weakref.ref(root),), host.device, files, host.original, host.compute_dtype(component)
        )
        aliases: list[tuple[str, str]] = []
        layers = list(_walk(root, top, {}, aliases))
        for revise in REVISERS:
            layers = list(revise(root, top, layers))
        self.layers += layers
        self._first_layers += sorted(layers, key=lambda layer: not layer.quantized)[:1]
        return layers, aliases

    def _add_component(
        self, component: str, root: nn.Module, layers: list[Layer], aliases: list[tuple[str, str]]
    ) -> None:
        sites: dict[str, LayerSite] = {}
        for layer in layers:
            for part in layer.parts:
                if part.cut is not None and part.name in sites:
                    sites[part.name].add(layer, part)
                else:
                    sites[part.name] = LayerSite(part.name, layer, part, self.weights)
        for fused, parts in fused_parts(layers):
            del sites[fused.name]  # files that name it are split among its parts, as on a model that isn't fused
            for part in parts:
                sites[part.name].holders.insert(0, (fused, part))
        for tied in tied_embeddings(root, layers):
            site = sites[tied[0].name]
            # transformers keeps the table as `shared` too, and never calls that one.
            site.holders = [(layer, layer.parts[0]) for layer in tied if layer.name != "shared"]
            aliases = [*((layer.name, site.name) for layer in tied), *aliases]
        for alias, name in aliases:
            if name in sites:
                sites[alias] = sites[name]  # one site, so that a file which lists both names counts once
        config = getattr(root, "config", {})
        config = dict(config) if isinstance(config, Mapping) else dict(vars(config))
        self.components[component] = Component(component, type(root).__name__, config, sites)


def discover(model: Any) -> Model:
    """The layers of a diffusers pipeline or a bare module, for work that hosts nothing and so needs no graft."""
    host = DiffusersHost(model)
    return Model(host.components(), host)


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
        if child is not None and weakref.ref(child := unwrapped(child)) not in location.lineage:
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


def _by_name(structure: list[object]) -> list[object]:
    return [(each.__module__, each.__qualname__) if isinstance(each, type) else each for each in structure]
