"""The nodes, as ComfyUI lists and calls them. Their ids and inputs are stored in users' workflows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import folder_paths

from loragraft.adapters import files_of
from loragraft.convert.export import export
from loragraft.errors import AdapterError
from loragraft.files.stamp import file_stamp
from loragraft.hosting.request import parse
from loragraft.hosts.comfyui import direct_reads, status
from loragraft.hosts.comfyui.callbacks import put_chain
from loragraft.hosts.comfyui.chain import AdapterChain, Link, default_settings
from loragraft.hosts.comfyui.host import ComfyHost, component_paths
from loragraft.hosts.comfyui.loading import load
from loragraft.hosts.comfyui.session import ComfySession, show_progress
from loragraft.layers.discovery import Model
from loragraft.prompts.blocks import Blocks
from loragraft.prompts.names import find_adapter
from loragraft.prompts.request import TagContext, TagRequest
from loragraft.prompts.tags import split_prompt
from loragraft.settings import CALIBRATIONS, MODES, Settings, Use

MODEL = ("MODEL", {"tooltip": "The diffusion model, in any format."})
CLIP = ("CLIP", {"tooltip": "Optional: the text encoders, for files that change them too."})
HIDDEN = {"node_id": "UNIQUE_ID"}
MOST_STEPS = 200
"""A node runs before the sampler's steps are known. A schedule's strongest point is looked for within so many."""


def _strength(tooltip: str) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": 1.0, "min": -100.0, "max": 100.0, "step": 0.01, "tooltip": tooltip}


def _rank(tooltip: str) -> tuple[str, dict[str, Any]]:
    return "INT", {"default": Settings.rank, "min": 1, "max": 4096, "tooltip": tooltip}


def _path(name: str) -> Path:
    """Of one of the names that ComfyUI lists."""
    path = folder_paths.get_full_path("loras", name)
    if path is None:
        raise AdapterError(f"there is no file {name!r} in ComfyUI's loras folders; press R to refresh the list")
    return Path(path)


def _find(names: list[str]) -> list[Path]:
    """The files that tags name."""
    folder = Path(folder_paths.get_folder_paths("loras")[0])
    listing = {folder: [Path(name) for name in folder_paths.get_filename_list("loras")]}
    return [_path(str(find_adapter(name, listing).relative_to(folder))) for name in names]


def _stamps(paths: list[Path]) -> str:
    """For `IS_CHANGED`: ComfyUI runs a node again when this differs."""
    return ascii([file_stamp(file) for path in paths for file in files_of(path)])


class LoaderNode:
    """Takes the place of ComfyUI's own LoRA loader, whose inputs it shares."""

    DESCRIPTION = "Adds a LoRA, LoKr, LoHa, DoRA or OFT to a model without changing its quantized weights."
    CATEGORY, FUNCTION = "loragraft", "run"
    RETURN_TYPES = ("MODEL", "CLIP")
    SEARCH_ALIASES = ("lora", "load lora", "lokr", "loha", "dora", "lycoris")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": MODEL,
            "lora_name": (folder_paths.get_filename_list("loras"), {"tooltip": "A file in models/loras."}),
            "strength_model": _strength("How strongly it changes the diffusion model."),
            "strength_clip": _strength("How strongly it changes the text encoders."),
        }
        return {"required": required, "optional": {"clip": CLIP}, "hidden": HIDDEN}

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None, **_: Any) -> str:
        """An input that is linked to another node is None here, so any file may be meant."""
        names = folder_paths.get_filename_list("loras") if lora_name is None else [lora_name]
        return _stamps([_path(name) for name in names])

    def run(
        self, model: Any, lora_name: str, strength_model: float, strength_clip: float, node_id: str, clip: Any = None
    ) -> dict[str, Any]:
        if not strength_model and not (strength_clip and clip is not None):
            return status.node_output((model, clip), applied=["Off: the strength is 0."])
        link = Link.constant(node_id, str(_path(lora_name)), Use(strength_model, strength_clip))
        loaded = load(model, clip, [link], node_id)
        return status.node_output((loaded.model, loaded.clip), applied=loaded.applied, notes=loaded.notes)


class TagsNode:
    """Loads the adapters that a prompt's tags name, and passes the prompt on without them."""

    DESCRIPTION = "Loads the <lora:name:0.8> tags of a prompt, with block weights and schedules."
    CATEGORY, FUNCTION = "loragraft", "run"
    RETURN_TYPES = ("MODEL", "CLIP", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "text")
    SEARCH_ALIASES = ("lora tags", "prompt lora", "lora block weight", "lora schedule")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        text = "STRING", {"multiline": True, "tooltip": "A prompt with tags such as <lora:name:0.8>."}
        return {"required": {"model": MODEL, "text": text}, "optional": {"clip": CLIP}, "hidden": HIDDEN}

    @classmethod
    def IS_CHANGED(cls, text: str | None, **_: Any) -> str:
        if text is None:
            return LoaderNode.IS_CHANGED(None)
        return _stamps(_find([tag.name for tag in split_prompt(text)[1]]))

    def run(self, model: Any, text: str, node_id: str, clip: Any = None) -> dict[str, Any]:
        clean, tags = split_prompt(text)
        layers = ComfySession.of(model).prepare({}, AdapterChain.of(model).settings).model
        components = [*layers.components, *(() if clip is None else component_paths(clip.patcher))]
        blocks = Blocks.of(layers.components[layers.denoisers[0]].sites)
        request = TagRequest(tags, TagContext(MOST_STEPS, components, blocks), _find)
        links = [Link(node_id, path, partial(_use_of, request, path), request.is_scheduled) for path in request.paths]
        loaded = load(model, clip, links, node_id, request.warnings)
        applied = loaded.applied if links else ["No adapters."]
        return status.node_output((loaded.model, loaded.clip, clean), applied=applied, notes=loaded.notes)


def _use_of(request: TagRequest, path: str, step: int | None, steps: int | None) -> Use:
    return request.uses(step, steps)[path]


class SettingsNode:
    """Sets how a model's adapters are hosted, those of earlier nodes too."""

    DESCRIPTION = "How loragraft hosts this model's adapters. It can stand before or after the loaders."
    CATEGORY, FUNCTION = "loragraft", "run"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        accelerate = "Decode GGUF and fp8 weights with loragraft's kernels, with or without an adapter. Needs Triton."
        mode = "auto compresses only where little is lost; exact never does; svd compresses all above the rank."
        keep = "The least share of a layer's change that auto must keep to compress it."
        calibration = "The statistics that weight a compression. They are captured while sampling."
        required = {
            "model": MODEL,
            "accelerate": ("BOOLEAN", {"default": Settings.accelerate, "tooltip": accelerate}),
            "mode": (list(MODES), {"tooltip": mode}),
            "keep": ("FLOAT", {"default": Settings.keep, "min": 0.01, "max": 1.0, "step": 0.01, "tooltip": keep}),
            "rank": _rank("The rank that an adapter is compressed to on one layer."),
            "calibration": (list(CALIBRATIONS), {"tooltip": calibration}),
        }
        return {"required": required, "hidden": HIDDEN}

    def run(self, model: Any, node_id: str, **chosen: Any) -> dict[str, Any]:
        chain = replace(
            AdapterChain.of(model), settings=replace(default_settings(), **chosen), settings_node_id=node_id
        )
        model = model.clone()
        prepared = put_chain(model, chain)
        nodes = dict.fromkeys(link.node_id for link in chain.links)
        applied = [line for each in nodes for line in status.applied(prepared, chain, each)]
        run = [status.calibration(ComfySession.of(model).graft.calibration_status())]
        return status.node_output((model,), applied=applied, notes=status.warn(prepared.warnings), run=run)


class SaveNode:
    """Writes a chain, at its strengths, as one plain LoRA under ComfyUI's names."""

    DESCRIPTION = "Saves the adapters of the loragraft nodes before it as one plain LoRA, which any loader reads."
    CATEGORY, FUNCTION = "loragraft", "run"
    RETURN_TYPES = ()
    OUTPUT_NODE = True
    SEARCH_ALIASES = ("merge lora", "export lora", "convert lokr")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        prefix = "In the output folder. ComfyUI's loaders list the files in output/loras."
        required = {
            "model": MODEL,
            "filename_prefix": ("STRING", {"default": "loras/loragraft", "tooltip": prefix}),
            "rank": _rank("The most ranks that a layer gets. What needs more is compressed."),
        }
        return {"required": required, "optional": {"clip": CLIP}}

    def run(self, model: Any, filename_prefix: str, rank: int, clip: Any = None) -> dict[str, Any]:
        chain = AdapterChain.of(model)
        patchers = [model] if clip is None else [model, clip.patcher]
        entries = parse({label: replace(use, text_encoder=0.0) for label, use in chain.request().items()})
        if clip is not None:
            entries += parse(AdapterChain.of(clip.patcher).request())
        if not entries:
            raise AdapterError("there is nothing to save: connect a model that has passed a loragraft loader")
        host = ComfyHost(*patchers)
        calibration = ComfySession.of(model).prepare({}, chain.settings).plan.calibration
        output = Path(folder_paths.get_output_directory())
        folder, name, counter, *_ = folder_paths.get_save_image_path(filename_prefix, str(output))
        path = Path(folder, f"{name}_{counter:05}_.safetensors")
        layers = Model(host.components(), host)
        report = export(
            layers, entries, calibration, chain.settings, path, rank=rank, progress=show_progress, reader="comfyui"
        )
        warnings = list(report.warnings)
        if chain.is_scheduled:
            warnings.append("a file has no schedule: each adapter is saved at its highest strength")
        return status.node_output((), applied=[report.summary(), f"Saved as {path}"], notes=status.warn(warnings))


NODES = {
    "LoragraftLoader": (LoaderNode, "Load LoRA (loragraft)"),
    "LoragraftTags": (TagsNode, "Load LoRA Tags (loragraft)"),
    "LoragraftSettings": (SettingsNode, "Settings (loragraft)"),
    "LoragraftSave": (SaveNode, "Save LoRA (loragraft)"),
}
NODE_CLASS_MAPPINGS = {name: node for name, (node, _) in NODES.items()}
NODE_DISPLAY_NAME_MAPPINGS = {name: title for name, (_, title) in NODES.items()}
WEB_DIRECTORY = str(Path(__file__).parent / "web")

direct_reads.support_flag()
