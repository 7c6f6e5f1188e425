"""A model's layers as a reader names and groups them: in diffusers' way, or in that of the model's original code."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

from loragraft.adapters.architectures.table import Architecture, Leaves, Translation, flatten
from loragraft.adapters.families import Misfit
from loragraft.adapters.layer_index import LayerIndex
from loragraft.adapters.target_rows import RowSpan, TargetRows
from loragraft.deltas import Component, Delta, Site
from loragraft.errors import AdapterError
from loragraft.host import is_text_encoder
from loragraft.layers.comfy import is_comfy_op
from loragraft.layers.discovery import LayerSite

CHECKED = (
    *("Stable Diffusion UNet", "SD3", "FLUX.1", "FLUX.2", "Chroma", "Qwen-Image", "Z-Image", "Lumina 2", "Wan"),
    *("HunyuanVideo", "AuraFlow", "PixArt", "LTX-Video", "MiniMax H3", "DDPM"),
)
"""The architectures whose tables, read either way, give the very names that diffusers and ComfyUI have."""
_UPSAMPLER = re.compile(r"output_blocks\.(\d+)\.1\.conv")
_DOWNSAMPLER = re.compile(r"input_blocks\.(\d+)\.0\.op")


class NeedsModel(AdapterError):
    """The files alone don't tell enough."""


class OutputLayer(Site):
    """One module of the file that is written: some rows of the model's layers, under the reader's name for them."""

    def __init__(self, name: str, target: TargetRows) -> None:
        first = target.site
        self.component, self.name, self.shape, self.op = first.component, name, target.shape, first.op
        self.takes_bias, self.bias_size = first.takes_bias, sum(span.bias_size for span in target.spans)
        self.target = target

    @classmethod
    def whole(cls, site: Site, name: str | None = None) -> OutputLayer:
        return cls(name or site.name, TargetRows((RowSpan.whole(site),)))

    def weight(self) -> Tensor:
        return self.target.weight()

    def bias(self) -> Tensor | None:
        return self.target.bias()

    def shares_of(self, site: Site, delta: Delta) -> Iterator[Delta]:
        """What a change of one of the model's layers does to this one. Its terms must not refer to the weight."""
        order, top = self.target.order, 0
        width = max((term.shape[1] for term in delta.terms), default=self.size[1])
        for span in self.target.spans:
            rows = slice(top, top + span.height)
            top += span.height
            if span.site is not site:
                continue
            is_all = span.height == site.shape[0]
            share = delta if is_all else delta.select(slice(span.start, span.stop), None, site.weight)
            if order is None and span.height == self.shape[0]:
                yield share
            else:
                yield share.place((self.shape[0], width), rows if order is None else order[rows])


def architecture_of(component: Component) -> tuple[Architecture, str] | None:
    return None if is_text_encoder(component.name) else LayerIndex(component).recognised


def in_diffusers_naming(component: Component, sites: Iterable[Site]) -> list[OutputLayer]:
    """A loaded model that isn't in ComfyUI's classes is taken to have these names."""
    if _loaded_by(component) == "diffusers":
        return [OutputLayer.whole(site) for site in sites]
    return _renamed(component, sites, diffusers_paths)


def in_original_naming(component: Component, sites: Iterable[Site]) -> list[OutputLayer]:
    """As ComfyUI's classes have them."""
    if _loaded_by(component) == "comfyui":
        return [OutputLayer.whole(site) for site in sites]
    index = LayerIndex(component)

    def names(architecture: Architecture, name: str) -> Iterator[str]:
        paths = diffusers_paths(architecture, name)
        if architecture.name not in CHECKED and flatten(paths[0]) != flatten(name):
            yield name  # it is an original name, and the table may not know a better one
            return
        for path in paths:
            yield next((each.path for each in original_paths(architecture, path) if _exists(each.path, index)), path)

    return _renamed(component, sites, names)


def doubts(component: Component, layers: Iterable[Site]) -> Iterator[str]:
    """A warning if any of these was renamed by a table that is not known to give the reader's names."""
    recognised = architecture_of(component)
    if recognised is not None and recognised[0].name not in CHECKED:
        paths = {flatten(name) for name in component.sites}
        if any(flatten(layer.name) not in paths for layer in layers):
            yield f"{recognised[1]}'s layers have several spellings; see whether the reader reports unused keys"


def _loaded_by(component: Component) -> str | None:
    """None for a component that was listed from files."""
    modules = [site.holders[0][0].module for site in component.sites.values() if isinstance(site, LayerSite)]
    if not modules:
        return None
    return "comfyui" if any(map(is_comfy_op, modules)) else "diffusers"


def _renamed(
    component: Component, sites: Iterable[Site], names: Callable[[Architecture, str], Iterable[str]]
) -> list[OutputLayer]:
    """Each new name is looked up as an adapter's key would be, which tells its rows and their order."""
    recognised, index = architecture_of(component), LayerIndex(component)
    if recognised is None:
        return [OutputLayer.whole(site) for site in sites]
    layers: dict[str, OutputLayer] = {}
    for site in sites:
        rows = 0
        for name in dict.fromkeys(names(recognised[0], site.name)):
            try:
                target = index.find(name)
            except Misfit:
                target = None
            if target is not None:
                layers.setdefault(name, OutputLayer(name, target))
                rows += sum(span.height for span in target.spans if span.site is site)
        if rows != site.shape[0]:
            raise NeedsModel(f"this reader's name for {site.name} can't be told; give the model, or another reader")
    return list(layers.values())


class Original(NamedTuple):
    """A layer of the original code, and the diffusers layers that it holds from top to bottom."""

    path: str
    parts: tuple[str, ...]


def diffusers_paths(architecture: Architecture, path: str) -> Sequence[str]:
    """The layers that diffusers has for one in any naming. What the table doesn't list stays as it is spelled."""
    options = []
    for original, diffusers, leaves in _scopes(architecture):
        split = _split(original, path)
        if split is not None:
            indices, leaf = split
            listed = next((target for name, target in leaves.items() if flatten(name) == flatten(leaf)), None)
            names = [_joined(diffusers, indices, name) for name in _names(listed or leaf)]
            options.append(((listed is not None, len(original)), names))
    return max(options, key=lambda option: option[0], default=(None, [path]))[1]


def original_paths(architecture: Architecture, path: str) -> list[Original]:
    """The layers that may hold a diffusers layer in the original code, the likeliest first."""
    options = []
    for original, diffusers, leaves in _scopes(architecture):
        split = _split(diffusers, path)
        if split is None:
            continue
        indices, leaf = split
        for name, target in leaves.items():
            if flatten(leaf) in map(flatten, _names(target)):
                parts = tuple(_joined(diffusers, indices, part) for part in _names(target))
                options.append(((True, 0), Original(_joined(original, indices, name), parts)))
        options.append(((not leaf, len(diffusers)), Original(_joined(original, indices, leaf), (path,))))
    return [option for _, option in sorted(options, key=lambda option: option[0], reverse=True)]


def _exists(path: str, index: LayerIndex) -> bool:
    """Tables list more names than any one model has."""
    # A UNet's sampler is its level's last block, after any attention.
    if down := _DOWNSAMPLER.fullmatch(path):
        return int(down[1]) % 3 == 0
    if up := _UPSAMPLER.fullmatch(path):
        attention = f"up_blocks_{int(up[1]) // 3}_attentions_", f"output_blocks_{up[1]}_1_transformer_"
        return not any(name.startswith(attention) for name in index.flat_names)
    try:
        index.find(path)
    except Misfit:  # it would fuse layers of different widths
        return False
    return True


def _scopes(architecture: Architecture) -> Iterator[tuple[str, str, Leaves]]:
    """Without those that stand the other way round, for the layers that diffusers fuses."""
    scopes = architecture.scopes
    forward = list(scopes)
    for index, (original, diffusers) in enumerate(forward):
        if original == diffusers or (diffusers, original) not in forward[:index]:
            yield original, diffusers, scopes[original, diffusers]


def _names(target: str | tuple[str, ...] | Translation) -> tuple[str, ...]:
    if isinstance(target, Translation):
        return target.names
    return (target,) if isinstance(target, str) else target


def _split(prefix: str, path: str) -> tuple[Sequence[str], str] | None:
    """The blocks' indices and the rest of a path that begins with `prefix`, with dots or with underscores."""
    match = _pattern(prefix).fullmatch(path)
    return None if match is None else (match.groups()[:-1], match.groups("")[-1])


@cache
def _pattern(prefix: str) -> re.Pattern[str]:
    words = (r"(\d+)" if word == "#" else re.escape(word) for word in re.split("[._]", prefix))
    return re.compile("[._]".join(words) + "(?:[._](.+))?" if prefix else "(.+)", re.IGNORECASE)


def _joined(prefix: str, indices: Sequence[str], leaf: str) -> str:
    return f"{prefix.replace('#', '{}').format(*indices)}.{leaf}".strip(".")
