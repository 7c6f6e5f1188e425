"""The programs that a LoRA can be written for. No one spelling is read by all, so each has a `LoraReader` here."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from loragraft.adapters.architectures.table import flatten
from loragraft.adapters.target_rows import RowSpan, TargetRows
from loragraft.convert import lora_keys
from loragraft.convert.dotted_paths import dotted
from loragraft.convert.file_model import NamedShape
from loragraft.convert.naming import NeedsModel, OutputLayer, architecture_of, in_diffusers_naming, in_original_naming
from loragraft.deltas import Component, Site
from loragraft.host import is_text_encoder
from loragraft.layers.comfy import is_comfy_op
from loragraft.layers.discovery import Model
from loragraft.settings import READERS

OPS = ("linear", "conv")
"""What every loader can put a LoRA on."""
Components = Mapping[str, Component]


class LoraReader(ABC):
    """What a conversion must know of the program that will load its file. The defaults are kohya's and ComfyUI's way.

    ops: the kinds of layer that it can change. With "parameter", it takes a norm's change whole.
    bias_refusal: why a change of bias can't be in the file, if it can't.
    needs_all_biases: if one layer of a component has a change of bias, all must.
    renames: its layers' names come from the architectures' tables.
    """

    ops: Collection[str] = OPS
    bias_refusal: str | None = None
    needs_all_biases = False
    factor_roles = ("lora_down.weight", "lora_up.weight")
    writes_alpha = True
    renames = True

    @abstractmethod
    def layers(self, component: Component, sites: Sequence[Site]) -> list[OutputLayer]:
        """The modules that it knows these layers as, which may be fused, split or named otherwise."""

    @abstractmethod
    def stem(self, component: Component, name: str) -> str:
        """What the keys of a module begin with."""

    def refusal(self, layer: OutputLayer) -> str | None:
        """Why a change of this module can't be in the file."""
        if layer.op in self.ops:
            return None
        kind = "a norm or a loose parameter" if layer.op == "parameter" else f"of the kind {layer.op}"
        return f"{kind}, which a plain LoRA can't change"

    def tensors(
        self, component: Component, name: str, down: Tensor, up: Tensor, bias: Tensor | None
    ) -> dict[str, Tensor]:
        """One module's entries in the file, from its factors at scale 1, in PEFT's shapes."""
        alpha = torch.tensor(float(len(down))) if self.writes_alpha else None
        roles = (*self.factor_roles, "alpha", "diff_b")
        return _entries(self.stem(component, name), roles, (down, up, alpha, bias))

    def differences(
        self, component: Component, name: str, values: Tensor | None, bias: Tensor | None
    ) -> dict[str, Tensor]:
        return _entries(self.stem(component, name), ("diff", "diff_b"), (values, bias))

    def required_neighbours(
        self, component: Component, names: Collection[str], with_bias: bool
    ) -> Iterable[tuple[str, str]]:
        """Layers that it fails without, each with the layer that calls for it. They are written as zeros."""
        return ()

    def metadata(
        self, ranks: Mapping[Component, Mapping[str, int]], with_bias: Collection[Component]
    ) -> dict[str, str]:
        """What it reads from the header."""
        return {}

    def caveats(self, components: Collection[Component], has_biases: bool, is_wider: bool) -> Iterable[str]:
        """What of a file for these components may be ignored. `is_wider`: it is a control LoRA."""
        return ()


class DiffusersReader(LoraReader):
    """`load_lora_weights` of diffusers 0.43."""

    needs_all_biases = True

    def layers(self, component: Component, sites: Sequence[Site]) -> list[OutputLayer]:
        return [OutputLayer(_with_dots(layer), layer.target) for layer in in_diffusers_naming(component, sites)]

    def stem(self, component: Component, name: str) -> str:
        return lora_keys.stem_of(component, name)

    def tensors(
        self, component: Component, name: str, down: Tensor, up: Tensor, bias: Tensor | None
    ) -> dict[str, Tensor]:
        entries = zip(lora_keys.keys_of(component, name), (down, up, bias), strict=True)
        return {key: tensor for key, tensor in entries if tensor is not None}

    def metadata(
        self, ranks: Mapping[Component, Mapping[str, int]], with_bias: Collection[Component]
    ) -> dict[str, str]:
        return lora_keys.peft_metadata(ranks, with_bias)

    def caveats(self, components: Collection[Component], has_biases: bool, is_wider: bool) -> Iterator[str]:
        others = [each.name for each in components if is_text_encoder(each.name) and not lora_keys.is_clip(each)]
        if others:
            yield f"diffusers may ignore its part for {', '.join(others)}"


class CommonReaders(DiffusersReader):
    """diffusers, ComfyUI and Nunchaku together, which is whom a file is for unless the caller names a reader."""

    def required_neighbours(
        self, component: Component, names: Collection[str], with_bias: bool
    ) -> Iterable[tuple[str, str]]:
        return lora_keys.required_neighbours(component, names, with_bias)

    def caveats(self, components: Collection[Component], has_biases: bool, is_wider: bool) -> Iterator[str]:
        if has_biases:
            yield "the file changes biases, which ComfyUI ignores unless the file is written for it"
        if is_wider:
            yield "the file is a control LoRA, whose wider input layer ComfyUI ignores"
        others = {lora_keys.prefix_of(each) for each in components} - lora_keys.WIDELY_READ_COMPONENTS
        if others:
            yield f"other loaders may ignore its part for {', '.join(sorted(others))}"


class SDNextReader(LoraReader):
    """SD.Next's own loader for SD 1.5, SDXL, SD 3 and FLUX.1 (release of 2026-07-23).

    It takes diffusers' paths in kohya's style, and matches no `lora_A` key of a transformer.
    """

    DENOISERS = re.compile("UNet2DCondition|SD3Transformer|FluxTransformer")
    bias_refusal = "a bias, whose change SD.Next's own loader would add to the weight"  # when it fuses, as by default
    ops = (*OPS, "parameter")

    def __init__(self, components: Components) -> None:
        self._prefixes = {"text_encoder": _first_encoder(components), "text_encoder_2": "te2"}
        self._fluxes = {name for name, each in components.items() if "FluxTransformer" in each.class_name}

    def layers(self, component: Component, sites: Sequence[Site]) -> list[OutputLayer]:
        return in_diffusers_naming(component, sites)

    def stem(self, component: Component, name: str) -> str:
        prefix = lora_keys.prefix_of(component)
        return _flat_stem(self._prefixes.get(prefix, prefix), component, name)

    def refusal(self, layer: OutputLayer) -> str | None:
        if layer.op == "parameter" and len(layer.shape) > 1:
            return "a loose parameter, which SD.Next can't change"
        if layer.op == "parameter" and layer.target.site.component in self._fluxes:
            return "a norm of FLUX, which SD.Next's own loader passes over"
        return super().refusal(layer)

    def caveats(self, components: Collection[Component], has_biases: bool, is_wider: bool) -> Iterator[str]:
        others = {lora_keys.prefix_of(each) for each in components} - {"transformer", "unet", *self._prefixes}
        if others:
            yield f"SD.Next may ignore its part for {', '.join(sorted(others))}"


class NewerSDNextReader(CommonReaders):
    """Its loaders for other models, and diffusers' within it, which all read the common spelling."""

    bias_refusal = SDNextReader.bias_refusal


class KohyaReader(LoraReader):
    """The networks of kohya's sd-scripts (February 2026), which have modules only within blocks.

    They use the original code's names, except on SD 1.5 and 2.
    """

    bias_refusal = "a bias, which kohya can't change"
    _IN_BLOCK = re.compile(r"block|layers_\d|refiner_\d")

    def __init__(self, components: Components) -> None:
        self._first_encoder = _first_encoder(components)

    def layers(self, component: Component, sites: Sequence[Site]) -> list[OutputLayer]:
        in_diffusers = _model_of(component) in ("SD 1.5", "SD 2")
        return (in_diffusers_naming if in_diffusers else in_original_naming)(component, sites)

    def stem(self, component: Component, name: str) -> str:
        if not is_text_encoder(component.name):
            return _flat_stem("unet", component, name)
        if _is_t5(name):
            return _flat_stem("te3", component, name)
        return _flat_stem(self._first_encoder if component.name == "text_encoder" else "te2", component, name)

    def refusal(self, layer: OutputLayer) -> str | None:
        path = flatten(layer.name)
        if layer.op in self.ops and (not self._IN_BLOCK.search(path) or path == "input_blocks_0_0"):
            return "outside the blocks, where kohya has no LoRA"
        return super().refusal(layer)


class ComfyUIReader(LoraReader):
    """ComfyUI 0.33's own loader, which takes any weight of any model by its path in the original code."""

    ops = (*OPS, "parameter")
    writes_alpha = False

    def layers(self, component: Component, sites: Sequence[Site]) -> list[OutputLayer]:
        layers = in_original_naming(component, sites)
        if is_text_encoder(component.name):
            return [OutputLayer(_with_dots(layer), layer.target) for layer in layers]
        return layers

    def stem(self, component: Component, name: str) -> str:
        if not is_text_encoder(component.name):
            is_flat = any(isinstance(site, NamedShape) and site.is_flat for site in component.sites.values())
            return _flat_stem("unet", component, name) if is_flat else f"diffusion_model.{name}"
        path = lora_keys.path_in_files(component, name)
        if re.fullmatch(r"text_model\.encoder\.layers\.\d+\.(self_attn|mlp)\.\w+", path):
            return f"{component.name}.{path}"
        if lora_keys.is_clip(component):
            return f"text_encoders.{'clip_l' if component.name == 'text_encoder' else 'clip_g'}.transformer.{path}"
        return f"text_encoders.transformer.{path}"

    def caveats(self, components: Collection[Component], has_biases: bool, is_wider: bool) -> Iterator[str]:
        if is_wider:
            yield "the file is a control LoRA, whose wider input layer ComfyUI ignores"


class SameKeysReader(LoraReader):
    """Whichever program reads the source files. `modules` are their keys' stems, each with the rows that it changes."""

    ops = (*OPS, "parameter")
    renames = False

    def __init__(self, modules: Iterable[tuple[str, TargetRows]], peft_roles: bool) -> None:
        self._modules = sorted(modules, key=lambda module: -module[1].shape[0])
        if peft_roles:
            self.factor_roles, self.writes_alpha = ("lora_A.weight", "lora_B.weight"), False

    def layers(self, component: Component, sites: Sequence[Site]) -> list[OutputLayer]:
        """Of modules for the same rows, the first serves, and a fused one stands before its parts."""
        layers, wanted = [], set(sites)
        taken: dict[Site, list[RowSpan]] = {}
        for name, target in self._modules:
            rivals = (other for span in target.spans for other in taken.get(span.site, ()) if span.overlaps(other))
            if target.site in wanted and next(rivals, None) is None:
                layers.append(OutputLayer(name, target))
                for span in target.spans:
                    taken.setdefault(span.site, []).append(span)
        return layers

    def stem(self, component: Component, name: str) -> str:
        return name


def reader_for(name: str | None, components: Components) -> LoraReader:
    if name is None:
        return CommonReaders()
    if name not in READERS:
        raise ValueError(f"reader must be None or one of {', '.join(READERS)}, not {name!r}")
    if name == "sdnext":
        is_older = any(SDNextReader.DENOISERS.search(component.class_name) for component in components.values())
        return SDNextReader(components) if is_older else NewerSDNextReader()
    if name == "kohya":
        return KohyaReader(components)
    return ComfyUIReader() if name == "comfyui" else DiffusersReader()


def layer_by_layer_reader(name: str | None, model: Model) -> LoraReader:
    """For restore, which writes each of the model's layers under the name that it has there."""
    if name == "kohya":
        raise ValueError("restore can't write for kohya; export its file for that reader")
    if name == "comfyui" and not any(is_comfy_op(layer.module) for layer in model.layers):
        return CommonReaders()
    return reader_for(name, model.components)


def _entries(stem: str, roles: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {f"{stem}.{role}": tensor for role, tensor in zip(roles, tensors, strict=True) if tensor is not None}


def _flat_stem(prefix: str, component: Component, name: str) -> str:
    return f"lora_{prefix}_{lora_keys.path_in_files(component, name).replace('.', '_')}"


def _with_dots(layer: OutputLayer) -> str:
    site = layer.target.site
    path = dotted(layer.name) if isinstance(site, NamedShape) and site.is_flat else layer.name
    if path is None:
        raise NeedsModel(f"this reader's name for {site.name} can't be told; give the model, or another reader")
    return path


def _model_of(component: Component) -> str | None:
    recognised = architecture_of(component)
    return None if recognised is None else recognised[1]


def _first_encoder(components: Components) -> str:
    """kohya numbers it only in a model that has several."""
    has_several = any(_model_of(each) in ("SDXL", "FLUX.1", "SD3 or SD3.5") for each in components.values())
    return "te1" if has_several or "text_encoder_2" in components else "te"


def _is_t5(name: str) -> bool:
    return flatten(name).startswith("encoder_block_")
