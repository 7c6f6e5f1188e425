"""The programs that a LoRA can be written for. No one spelling is read by all, so each has a `LoraReader` here."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from loragraft.convert import lora_keys
from loragraft.deltas import Component
from loragraft.host import is_text_encoder
from loragraft.layers.comfy import is_comfy_op
from loragraft.layers.discovery import Model


class LoraReader(Protocol):
    """What `LoraWriter` must know of the program that will load its file.

    components: the prefixes of the components that it reads.
    reads_biases: whether a change of bias, as `tensors` spells it, takes effect there.
    """

    components: Collection[str]
    reads_biases: bool

    def tensors(
        self, component: Component, name: str, down: Tensor, up: Tensor, bias: Tensor | None
    ) -> dict[str, Tensor]:
        """One layer's entries in the file, from its factors at scale 1, in PEFT's shapes."""

    def required_neighbours(
        self, component: Component, names: Collection[str], with_bias: bool
    ) -> Iterable[tuple[str, str]]:
        """Layers that it fails without, each with the layer that calls for it. They are written as zeros."""

    def metadata(
        self, ranks: Mapping[Component, Mapping[str, int]], with_bias: Collection[Component]
    ) -> dict[str, str]:
        """What it reads from the header."""


class CommonReaders:
    """diffusers, ComfyUI and Nunchaku together, which is whom a file is for unless the caller names a reader."""

    components: Collection[str] = lora_keys.WIDELY_READ_COMPONENTS
    reads_biases = False

    def tensors(
        self, component: Component, name: str, down: Tensor, up: Tensor, bias: Tensor | None
    ) -> dict[str, Tensor]:
        entries = zip(lora_keys.keys_of(component, name), (down, up, bias), strict=True)
        return {key: tensor for key, tensor in entries if tensor is not None}

    def required_neighbours(
        self, component: Component, names: Collection[str], with_bias: bool
    ) -> Iterable[tuple[str, str]]:
        return lora_keys.required_neighbours(component, names, with_bias)

    def metadata(
        self, ranks: Mapping[Component, Mapping[str, int]], with_bias: Collection[Component]
    ) -> dict[str, str]:
        return lora_keys.peft_metadata(ranks, with_bias)


class SDNextReader:
    """SD.Next's own loader for SD 1.5, SDXL, SD 3 and FLUX.1 (release of 2026-07-23).

    It takes diffusers' paths in kohya's style, and matches no `lora_A` key of a transformer.
    """

    DENOISERS = re.compile("UNet2DCondition|SD3Transformer|FluxTransformer")
    components: Collection[str] = ("transformer", "unet", "text_encoder", "text_encoder_2")
    reads_biases = True

    def __init__(self, model: Model) -> None:
        first = "te1" if "text_encoder_2" in model.components else "te"
        self._prefixes = {"text_encoder": first, "text_encoder_2": "te2"}

    def tensors(
        self, component: Component, name: str, down: Tensor, up: Tensor, bias: Tensor | None
    ) -> dict[str, Tensor]:
        prefix = lora_keys.prefix_of(component)
        path = lora_keys.path_in_files(component, name)
        stem = f"lora_{self._prefixes.get(prefix, prefix)}_{path.replace('.', '_')}"
        alpha = torch.tensor(float(len(down)))
        entries = {"lora_down.weight": down, "lora_up.weight": up, "alpha": alpha, "diff_b": bias}
        return {f"{stem}.{role}": tensor for role, tensor in entries.items() if tensor is not None}

    def required_neighbours(
        self, component: Component, names: Collection[str], with_bias: bool
    ) -> Iterable[tuple[str, str]]:
        return ()

    def metadata(
        self, ranks: Mapping[Component, Mapping[str, int]], with_bias: Collection[Component]
    ) -> dict[str, str]:
        return {}


class ComfyUIReader:
    """ComfyUI 0.33's own loader, for a model in ComfyUI's classes. It takes any module by its path."""

    components: Collection[str] = ("transformer", "unet", *(f"text_encoder{n}" for n in ("", "_2", "_3", "_4")))
    reads_biases = True

    def tensors(
        self, component: Component, name: str, down: Tensor, up: Tensor, bias: Tensor | None
    ) -> dict[str, Tensor]:
        if not is_text_encoder(component.name):
            prefix = "diffusion_model"
        else:
            prefix = component.name if name.startswith("text_model.") else "text_encoders.transformer"
        entries = {"lora_down.weight": down, "lora_up.weight": up, "diff_b": bias}
        return {f"{prefix}.{name}.{role}": tensor for role, tensor in entries.items() if tensor is not None}

    def required_neighbours(
        self, component: Component, names: Collection[str], with_bias: bool
    ) -> Iterable[tuple[str, str]]:
        return ()

    def metadata(
        self, ranks: Mapping[Component, Mapping[str, int]], with_bias: Collection[Component]
    ) -> dict[str, str]:
        return {}


def _for_sdnext(model: Model) -> LoraReader:
    """Other models go to newer loaders of SD.Next's, or to diffusers', which all read the common spelling."""
    denoiser = model.components[model.denoisers[0]]
    return SDNextReader(model) if SDNextReader.DENOISERS.search(denoiser.class_name) else CommonReaders()


def _for_comfyui(model: Model) -> LoraReader:
    """From a diffusers model, the common spelling is the one that ComfyUI reads."""
    denoiser = (layer for layer in model.layers if layer.component in model.denoisers)
    return ComfyUIReader() if any(is_comfy_op(layer.module) for layer in denoiser) else CommonReaders()


READERS = {"sdnext": _for_sdnext, "comfyui": _for_comfyui}
"""By the name that a caller gives: what makes that program's reader for a model."""


def reader_for(name: str | None, model: Model) -> LoraReader:
    if name is None:
        return CommonReaders()
    if name not in READERS:
        raise ValueError(f"reader must be None or one of {', '.join(READERS)}, not {name!r}")
    return READERS[name](model)
