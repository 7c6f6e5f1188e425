"""A model of names and shapes alone, made from the adapter files that are to be resized or merged without one."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from loragraft.adapters import dialects
from loragraft.adapters.architectures import recognise
from loragraft.adapters.architectures.table import Architecture, flatten
from loragraft.adapters.families import MAGNITUDES, Misfit, shapes
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.keys import KeyGroup
from loragraft.adapters.layer_index import LayerIndex
from loragraft.adapters.summary import family_names
from loragraft.convert.naming import NeedsModel, diffusers_paths, original_paths
from loragraft.deltas import Component, Site
from loragraft.errors import AdapterError
from loragraft.files.header import TensorInfo

Shape = tuple[int, ...]

_INDEPENDENT_FAMILIES = ("lora", "embedding", "loha", "lokr", "diff")
_CLASSES = {
    "FLUX.1": "FluxTransformer2DModel",
    "SD3": "SD3Transformer2DModel",
    "Stable Diffusion UNet": "UNet2DConditionModel",
}
"""By architecture: those that a reader treats in a way of their own."""
_ENCODERS = {dialects.CLIP_L: "text_encoder", dialects.CLIP_G: "text_encoder_2", dialects.T5: "text_encoder_3"}
_CONV_3X3 = re.compile(r"(conv[12]?|conv_in|conv_out|in_layers_2|out_layers_3|_op|input_blocks_0_0|^out_2)$")
_CONV_1X1 = re.compile(r"(conv_shortcut|skip_connection)$")
_INPUT_LAYER = re.compile("x_embedder|img_in|conv_in|patch_embedding|pos_embed_proj")


class NamedShape(Site):
    """A layer of which only a file's name and shape are known. `is_flat`: that name has underscores for dots."""

    def __init__(self, component: str, name: str, shape: Shape, op: str, is_flat: bool = False) -> None:
        self.component, self.name, self.shape, self.op, self.is_flat = component, name, shape, op, is_flat
        self.takes_bias, self.bias_size = True, shape[0]

    def weight(self) -> Tensor:
        raise NeedsModel(f"the change of {self.name} depends on the model's weights; give the model")

    def bias(self) -> Tensor | None:
        return self.weight()


def components_from(files: Sequence[FileContents]) -> dict[str, Component]:
    """The layers that the files change, each once, though they may name it differently or fuse it with others."""
    for file in files:
        _require_independent(file)
    recognised = _common_architecture(files)
    found: dict[str, list[tuple[NamedShape, Path]]] = {}
    for file in files:
        for site in _sites_of(file, recognised):
            found.setdefault(site.component, []).append((site, file.path))
    if "" in found and len(found) > 1:  # only a model's sole component goes without a name
        for site, path in found.pop(""):
            site.component = "transformer"
            found.setdefault(site.component, []).append((site, path))
    components = {}
    for name, sites in found.items():
        architecture = recognised[0] if recognised and not dialects.is_text(name) else None
        components[name] = _component(name, sites, architecture)
    return components


def class_name_for(component: str, paths: Sequence[str], architecture: Architecture | None) -> str:
    if dialects.is_text(component):
        return "CLIPTextModel" if any("encoder_layers_" in flatten(path) for path in paths) else ""
    return _CLASSES.get(architecture.name, "") if architecture else ""


def denoiser_name(architecture: Architecture | None) -> str:
    if architecture is None:
        return ""
    return "unet" if "UNet" in architecture.classes else "transformer"


def usual_dtype(entries: Sequence[TensorInfo]) -> torch.dtype:
    """Of 16 or 32 bits: the one that most of these tensors' bytes are in, or the nearest to it."""
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[entry.dtype] += math.prod(entry.shape)
    name = max(sizes, key=sizes.__getitem__)
    return {"float16": torch.float16, "float32": torch.float32, "float64": torch.float32}.get(name, torch.bfloat16)


def _require_independent(file: FileContents) -> None:
    for group in file.groups:
        assert group.family is not None
        if group.family.module not in _INDEPENDENT_FAMILIES or any(role in group for role in (*MAGNITUDES, "set_bias")):
            (family,) = family_names([group])
            raise NeedsModel(f"{file.path}: its change ({family}) depends on the model's weights; give the model")


def _common_architecture(files: Sequence[FileContents]) -> tuple[Architecture, str] | None:
    known = [(file.path, file.recognised) for file in files if file.recognised]
    for path, (architecture, name) in known[1:]:
        if architecture.scopes is not known[0][1][0].scopes:
            first = f"{known[0][0].name!r} for {known[0][1][1]}"
            raise NeedsModel(f"{path}: it seems to be for {name}, and {first}; if they are for one model, give that")
    # Together, they may show what none does alone.
    layers = [(flatten(site.name), site.shape) for file in files for site in _sites_of(file, None)]
    return (recognise(layers) if len(known) > 1 else None) or next((each for _, each in known), None)


def _sites_of(file: FileContents, recognised: tuple[Architecture, str] | None) -> Iterator[NamedShape]:
    for group, parsed in file.parsed_names.items():
        try:
            shape = _shape_of(group)
        except (Misfit, LookupError):  # reading the file reports it
            continue
        component = _component_of(parsed, recognised)
        if component == "unet" and len(shape) == 2 and recognised:
            shape = _with_kernel(flatten(parsed.path), shape, recognised[1])
        op = "embedding" if "embedding_down" in group else "linear" if len(shape) == 2 else "conv"
        is_parameter = len(shape) == 1 or ("diff" in group and len(shape) == 3 and shape[0] == 1)
        is_flat = "." not in group.module and parsed.path != group.module
        yield NamedShape(component, parsed.path, shape, "parameter" if is_parameter else op, is_flat)


def _component_of(parsed: dialects.ParsedName, recognised: tuple[Architecture, str] | None) -> str:
    """As a diffusers pipeline would call it."""
    architecture = recognised[0] if recognised else None
    if dialects.is_text(parsed.component):
        name = _ENCODERS.get(parsed.component, parsed.component)
        if name == "text_encoder_3" and architecture and architecture.name == "FLUX.1":
            return "text_encoder_2"
        return "text_encoder" if name == dialects.LANGUAGE_MODEL else name
    if parsed.component == dialects.CONDITIONER:
        return "text_conditioner"
    if parsed.component == "transformer_2":
        return parsed.component
    return denoiser_name(architecture) or {dialects.DENOISER: "transformer"}.get(parsed.component, parsed.component)


def _shape_of(group: KeyGroup) -> Shape:
    """Of the weight that a group was trained on. LyCORIS stores a convolution's kernel within its width."""
    if group.pieces:
        pieces = [_shape_of(part) for part in group.parts()]
        return sum(piece[0] for piece in pieces), *pieces[0][1:]
    if "embedding_down" in group:
        return group.shape("embedding_down")[1], group.shape("embedding_up")[0]
    if "down" in group:
        kernel = group.shape("mid" if "mid" in group else "down")[2:]
        return shapes.matrix(group, "up")[0], group.shape("down")[1], *kernel
    if "hada_w1_a" in group:
        return _product_shape(group, "hada_w1_a", "hada_t1", "hada_w1_b")
    if group.family and group.family.module == "lokr":
        w1, w2 = (
            group.shape(name) if name in group else _product_shape(group, f"{name}_a", core, f"{name}_b")
            for name, core in (("lokr_w1", ""), ("lokr_w2", "lokr_t2"))
        )
        return w1[0] * w2[0], w1[1] * w2[1], *w2[2:]
    return group.shape("diff" if "diff" in group else "diff_b") or (1,)


def _product_shape(group: KeyGroup, left: str, core: str, right: str) -> Shape:
    kernel = group.shape(core if core in group else right)[2:]
    return shapes.factors(group, left, core, right)[0], group.shape(right)[1], *kernel


def _with_kernel(flat: str, shape: Shape, model: str) -> Shape:
    """In a UNet, a layer's name tells that it is a convolution."""
    if _CONV_3X3.search(flat) and shape[1] % 9 == 0:
        return shape[0], shape[1] // 9, 3, 3
    if _CONV_1X1.search(flat) or (model == "SD 1.5" and flat.endswith(("proj_in", "proj_out"))):
        return *shape, 1, 1
    return shape


def _component(name: str, found: list[tuple[NamedShape, Path]], architecture: Architecture | None) -> Component:
    """Fused layers come first, so that another file's split ones are found within them."""
    sites: dict[str, Site] = {}
    owners: dict[str, tuple[NamedShape, Path, int]] = {}
    with_parts = [(site, path, _parts(site, architecture)) for site, path in found]
    for site, path, parts in sorted(with_parts, key=lambda each: (-len(each[2]), -math.prod(each[0].shape))):
        owner = next((owners[part] for part in parts if part in owners), None)
        if owner is None:
            sites[site.name] = site
            owners |= dict.fromkeys(parts, (site, path, len(parts)))
        elif owner[2] == len(parts) and _differ(site, owner[0]):
            raise AdapterError(
                f"{path}: it is for another model than {owner[1].name!r}: "
                f"its {site.name} is {list(site.shape)}, not {list(owner[0].shape)}"
            )
    component = Component(name, class_name_for(name, list(sites), architecture), {}, sites)
    if architecture is not None:
        sites |= {site.name: site for site in _missing_parts(component, architecture)}
    return component


def _parts(site: Site, architecture: Architecture | None) -> list[str]:
    """What a layer is in any naming."""
    paths = diffusers_paths(architecture, site.name) if architecture else [site.name]
    return [dialects.unwrapped(flatten(path)) for path in paths]


def _differ(site: Site, other: Site) -> bool:
    """A bias alone shows no width, and a control LoRA widens the input layer."""
    if len(site.shape) == 1 or _INPUT_LAYER.fullmatch(flatten(site.name)):
        return site.shape[0] != other.shape[0]
    return site.size != other.size


def _missing_parts(component: Component, architecture: Architecture) -> list[NamedShape]:
    """Where the files change only some parts of what the original code fuses, the others, if their heights follow."""
    index, missing = LayerIndex(component), {}
    for site in component.sites.values():
        for original in original_paths(architecture, site.name)[:1]:
            if len(original.parts) not in (3, 4) or site.op != "linear":
                continue
            width, targets = site.size[1], [index.find(part) for part in original.parts]
            key = next((target.shape[0] for target in targets[1:3] if target), None)
            if key is not None:
                for part, target, height in zip(original.parts, targets, (width, key, key, 4 * width), strict=False):
                    if target is None:
                        missing[part] = NamedShape(component.name, part, (height, width), "linear")
    return list(missing.values())
