"""A denoiser in one `.safetensors` or `.gguf` file. diffusers converts its names; this finds its configuration."""

from __future__ import annotations

import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from loragraft.adapters.architectures import recognise
from loragraft.adapters.architectures.table import flatten
from loragraft.cli.configs import Config, class_of, read_config, unquantized
from loragraft.files.header import read_header

SUFFIXES = (".safetensors", ".gguf")
_PREFIX = "model.diffusion_model."
_FP8_SCALES = (".scale_weight", ".weight_scale")
_OTHER_QUANTIZERS = re.compile(r"\.(qweight|weight\.absmax|weight_scale_2|zero_point)$")
_FP8_NOTES = re.compile(r"scaled_fp8$|\.(scale_input|input_scale|comfy_quant)$")
_REMEDY = "give --components, the folder or Hugging Face id of the pipeline that it belongs to"

Shapes = dict[str, tuple[int, ...]]


def is_single_file(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not Path(name).is_dir()


def find_config(path: Path) -> Config:
    """From a config.json beside the file, from FLUX.1's shapes, or from the repository that diffusers knows for it."""
    shapes = read_shapes(path)
    beside = path.with_name("config.json")
    if beside.exists() and "_class_name" in (config := read_config(beside)):
        return config
    layers = {key.removeprefix(_PREFIX).removesuffix(".weight"): shape for key, shape in shapes.items()}
    recognised = recognise((flatten(name), shape) for name, shape in layers.items())
    if recognised is None:
        raise ValueError(f"{str(path)!r} is no denoiser that loragraft knows by its names; {_REMEDY}")
    architecture, model = recognised
    try:
        return _flux_config(layers) if model == "FLUX.1" else _published_config(architecture.classes, shapes)
    except (LookupError, OSError, ValueError) as error:
        raise ValueError(f"{str(path)!r} seems to be {model}, but its configuration can't be had; {_REMEDY}") from error


def read_shapes(path: Path) -> Shapes:
    """From the header alone. It also refuses what `load` could not make sense of."""
    if path.suffix.lower() == ".gguf":
        from gguf import GGUFReader

        try:
            return {each.name: tuple(map(int, reversed(each.shape))) for each in GGUFReader(path).tensors}
        except (LookupError, ValueError) as error:
            raise ValueError(f"{str(path)!r} is cut short, or no GGUF file ({error}); download it again") from error
    entries = read_header(path).entries
    for entry in entries:
        if re.search(r"lora_(down|A)\b|lokr_w1|hada_w1", entry.key):
            raise ValueError(f"{str(path)!r} is an adapter; --model takes the model that it is for")
        if _OTHER_QUANTIZERS.search(entry.key) or (entry.key.endswith(".weight") and "float" not in entry.dtype):
            cause = f"is quantized in a way that diffusers can't load from one file ({entry.key!r})"
            raise ValueError(f"{str(path)!r} {cause}; give a float, fp8 or GGUF file, or a folder")
    return {entry.key: entry.shape for entry in entries}


def load(path: Path, config: Config, dtype: Any) -> Any:
    """GGUF stays quantized, and plain fp8 is stored as fp8. Scaled fp8 becomes `dtype`."""
    from diffusers import GGUFQuantizationConfig
    from diffusers.models.model_loading_utils import load_state_dict

    read_shapes(path)
    model_class = class_of(str(path), config)
    tensors = _without_fp8_scales(load_state_dict(str(path)), dtype)
    stored = Counter(tensor.dtype for tensor in tensors.values() if tensor.dim() > 1).most_common(1)
    quantization = GGUFQuantizationConfig(compute_dtype=dtype) if path.suffix.lower() == ".gguf" else None
    try:
        model = _build(model_class, unquantized(config), tensors, dtype, quantization)
    except (LookupError, RuntimeError, ValueError) as error:
        cause = f"does not fit this {model_class.__name__} ({' '.join(str(error).split())[:200]})"
        raise ValueError(f"{str(path)!r} {cause}; {_REMEDY}") from error
    for storage, _ in stored:
        if storage.is_floating_point and storage.itemsize == 1:
            model.enable_layerwise_casting(storage_dtype=storage, compute_dtype=dtype)
    return model


def _build(model_class: Any, config: Config, tensors: dict[str, Any], dtype: Any, quantization: Any) -> Any:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if model_class.__name__ not in SINGLE_FILE_LOADABLE_CLASSES:  # its files can only have diffusers' own names
        model = model_class.from_config(config)
        model._fix_state_dict_keys_on_load(tensors)
        model.load_state_dict(tensors)
        return model.to(dtype).eval()
    with tempfile.TemporaryDirectory() as folder:  # diffusers takes a configuration only as a folder
        Path(folder, "config.json").write_text(json.dumps(config))
        return model_class.from_single_file(tensors, config=folder, torch_dtype=dtype, quantization_config=quantization)


def _without_fp8_scales(tensors: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """diffusers would drop ComfyUI's scales, and leave every weight at the wrong size."""
    for key in [key for key in tensors if key.endswith(_FP8_SCALES)]:
        weight, scale = f"{key.rpartition('.')[0]}.weight", tensors.pop(key)
        if scale.numel() not in (1, len(tensors[weight])) or not scale.is_floating_point() or scale.itemsize == 1:
            raise ValueError(
                f"{key!r} scales blocks of a weight, which diffusers can't load; give a float or GGUF file"
            )
        rows = tensors[weight].float().flatten(1) * scale.float().reshape(-1, 1)
        tensors[weight] = rows.view(tensors[weight].shape).to(dtype)
    return {key: tensor for key, tensor in tensors.items() if not _FP8_NOTES.search(key)}


def _flux_config(layers: Shapes) -> Config:
    """FLUX.1's repositories ask for a sign-in, and its variants differ in depth, so its shapes tell better."""

    def shape(*names: str) -> tuple[int, ...]:
        return next(filter(None, map(layers.get, names)), ())

    def depth(blocks: str) -> int:
        return len({match[2] for name in layers if (match := re.match(rf"({blocks})\.(\d+)\.", name))})

    width, channels = shape("x_embedder", "img_in")
    norm = "double_blocks.0.img_attn.norm.query_norm"
    (head,) = shape("transformer_blocks.0.attn.norm_q", f"{norm}.scale", norm)
    return {
        "_class_name": "FluxTransformer2DModel",
        "in_channels": channels,
        "out_channels": shape("proj_out", "final_layer.linear")[0],
        "num_layers": depth("transformer_blocks|double_blocks"),
        "num_single_layers": depth("single_transformer_blocks|single_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": shape("context_embedder", "txt_in")[1],
        "pooled_projection_dim": shape("time_text_embed.text_embedder.linear_1", "vector_in.in_layer")[1],
        "guidance_embeds": bool(shape("time_text_embed.guidance_embedder.linear_1", "guidance_in.in_layer")),
    }


def _published_config(classes: str, shapes: Shapes) -> Config:
    import diffusers
    import torch
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    name = [name for name in SINGLE_FILE_LOADABLE_CLASSES if re.search(classes, name)][0]  # noqa: RUF015 (IndexError)
    origin = fetch_diffusers_config({key: torch.empty(shape, device="meta") for key, shape in shapes.items()})
    subfolder = SINGLE_FILE_LOADABLE_CLASSES[name].get("default_subfolder") or origin.get("subfolder")
    return getattr(diffusers, name).load_config(origin["pretrained_model_name_or_path"], subfolder=subfolder)
