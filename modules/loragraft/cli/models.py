"""The options that commands share: which model to load, and how to host adapters on it."""

from __future__ import annotations

import argparse
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loragraft import Settings, demo
from loragraft.host import DENOISERS
from loragraft.settings import CALIBRATIONS, MODES, ROUTES

if TYPE_CHECKING:
    from loragraft.calibration import Calibrator
    from loragraft.layers.discovery import Model

ROOT_CONFIGS = ("model_index.json", "config.json")
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
DTYPES = ("float32", "bfloat16", "float16")


def arguments(parser: argparse.ArgumentParser) -> None:
    """Add what `load` reads."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        metavar="PATH_OR_ID",
        help="folder or Hugging Face id of a diffusers pipeline or of one model (default: the built-in model)",
    )
    group.add_argument(
        "--quantize",
        metavar="TYPE",
        help=f"quantize the denoiser with SDNQ (int8, uint4...) or 'none' (default: {demo.QUANTIZATION} if built in)",
    )
    group.add_argument("--device", help="such as cuda or cpu (default: the GPU, but the CPU for the built-in model)")
    group.add_argument("--dtype", choices=DTYPES, help="default: float32 on the CPU, else bfloat16")
    group.add_argument("--offload", action="store_true", help="keep each component on the CPU until it runs")
    group.add_argument("--data-dir", type=Path, metavar="DIR", help="where calibration is stored")


def hosting_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the rest of what `settings` reads."""
    group = parser.add_argument_group("hosting")
    group.add_argument("--mode", choices=MODES, default=Settings.mode, help="when to compress")
    group.add_argument("--route", choices=ROUTES, default=Settings.route, help="how an adapter reaches a layer")
    group.add_argument("--rank", type=int, default=Settings.rank, help="of a compressed adapter (default: %(default)s)")
    group.add_argument("--calibration", choices=CALIBRATIONS, default=Settings.calibration, help="weights compression")
    group.add_argument(
        "--keep",
        type=float,
        default=Settings.keep,
        metavar="SHARE",
        help="of a layer's change, the least that --mode auto may compress it to (default: %(default)s)",
    )
    group.add_argument("--accelerate", action="store_true", help="use the decoding kernels without an adapter too")


def settings(args: argparse.Namespace, **overrides: Any) -> Settings:
    """From whichever of the options the command has."""
    names = ("mode", "route", "rank", "calibration", "data_dir", "keep", "accelerate")
    return Settings(**{name: getattr(args, name) for name in names if hasattr(args, name)} | overrides)


def is_built_in(args: argparse.Namespace) -> bool:
    return args.model is None or Path(args.model).resolve() == demo.MODEL.resolve()


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """What the pipeline must be called with, besides a prompt."""
    return dict(demo.SAMPLING) if is_built_in(args) else {}


def load(args: argparse.Namespace) -> Any:
    """A pipeline, or a bare module if `--model` names one; quantized, and on its device."""
    import torch

    device = _device(args)
    dtype = getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    if device.type == "cpu":
        os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")  # on a CPU it needs a C++ compiler, and minutes
    if is_built_in(args):
        model = demo.load(None)
        if dtype != torch.float32:
            model.to(dtype=dtype)
    else:
        model = _pretrained(args.model, dtype)
    quantization = args.quantize or (demo.QUANTIZATION if args.model is None else "none")
    if quantization != "none":
        _quantize(model, quantization, device)
    if args.offload and device.type != "cpu":
        if not hasattr(model, "enable_model_cpu_offload"):
            raise ValueError(f"--offload needs a pipeline, and {args.model!r} is a single model")
        model.enable_model_cpu_offload(device=device)
        return model
    return model.to(device)


@contextmanager
def layers_and_calibrator(loaded: Any, settings: Settings) -> Iterator[tuple[Model, Calibrator]]:
    """For the commands that host no adapter, and so need no graft. `loaded` is what `load` returned."""
    from loragraft.calibration import Calibrator
    from loragraft.layers.discovery import discover

    model = discover(loaded)
    with closing(Calibrator(model, settings)) as calibrator:
        yield model, calibrator


def load_without_weights(name: str | None) -> Any:
    """The model on the meta device, from its configuration alone: no weight is read or downloaded."""
    name = str(demo.MODEL) if name is None else name
    folder = _configs(name)
    config = _root_config(name, folder)
    if not _is_pipeline(config):
        return _empty(_class_of(name, config), config)
    # A pipeline's constructor wants tokenizers too, and hosting needs only its modules and its class's name.
    pipeline = type(config["_class_name"], (), {})()
    for component, origin in config.items():
        if isinstance(origin, list) and None not in origin and (file := folder / component / "config.json").exists():
            part = _read_json(file)
            setattr(pipeline, component, _empty(_class_of(name, part), part))
    return pipeline


def _device(args: argparse.Namespace) -> Any:
    import torch

    if args.device is None:
        usable = not is_built_in(args) and torch.accelerator.is_available()
        return torch.accelerator.current_accelerator() if usable else torch.device("cpu")
    try:
        return torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built for the device
        raise ValueError(f"--device {args.device!r} can't be used: {error}") from error


def _pretrained(name: str, dtype: Any) -> Any:
    config = _root_config(name, _configs(name))
    from diffusers import DiffusionPipeline

    import_module("sdnq")  # registers its quantizer, for checkpoints that were saved with it
    loader = DiffusionPipeline if _is_pipeline(config) else _class_of(name, config)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch_dtype")  # diffusers 0.39 does not know `dtype` yet
        return loader.from_pretrained(name, torch_dtype=dtype)


def _quantize(model: Any, quantization: str, device: Any) -> None:
    from sdnq import sdnq_post_load_quant
    from sdnq.common import dtype_dict

    if quantization not in dtype_dict:
        raise ValueError(f"--quantize {quantization!r} is not a type of SDNQ's, such as int8, uint4 or uint3")
    parts = [getattr(model, name, None) for name in DENOISERS] if hasattr(model, "components") else [model]
    if not (denoisers := [part for part in parts if part is not None]):
        raise ValueError(f"--quantize needs a transformer or a UNet, and {type(model).__name__} has neither")
    for denoiser in denoisers:
        if hasattr(denoiser.config, "quantization_config"):
            raise ValueError("the model is quantized already; leave out --quantize")
        sdnq_post_load_quant(denoiser, weights_dtype=quantization, quantization_device=device, return_device="cpu")


def _configs(name: str) -> Path:
    """The folder with a model's configuration. Of a Hugging Face repository, nothing else is fetched."""
    path = Path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{name!r} is a file; --model takes a folder in the diffusers layout, or a Hugging Face id")
    if not HUB_ID.fullmatch(name):
        raise FileNotFoundError(f"{name!r}: no such folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*ROOT_CONFIGS, "*/config.json"]))
    except (OSError, ValueError) as error:
        raise OSError(f"{name!r} is no folder, and can't be had from Hugging Face: {error}") from error


def _root_config(name: str, folder: Path) -> dict[str, Any]:
    for file in ROOT_CONFIGS:
        if (folder / file).exists():
            return _read_json(folder / file)
    raise ValueError(f"{name!r} is not a model: it has neither {' nor '.join(ROOT_CONFIGS)}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{str(path)!r} is not a JSON object")
    return config


def _is_pipeline(config: dict[str, Any]) -> bool:
    return "Pipeline" in str(config.get("_class_name"))


def _class_of(name: str, config: dict[str, Any]) -> Any:
    library = "diffusers" if "_class_name" in config else "transformers"
    class_name = config.get("_class_name") or (config.get("architectures") or [None])[0]
    if (found := getattr(import_module(library), str(class_name), None)) is None:
        raise ValueError(f"{name!r}: the installed {library} has no model class {class_name!r}")
    return found


def _empty(model_class: Any, config: dict[str, Any]) -> Any:
    import torch

    config = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device("meta"):
        if "_class_name" in config:
            return model_class.from_config(config)
        return model_class(model_class.config_class.from_dict(config))


def positive(text: str) -> int:
    """An argument's type."""
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number
