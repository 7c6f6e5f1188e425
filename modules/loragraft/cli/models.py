"""The options that commands share: which model to load, and how to host adapters on it."""

from __future__ import annotations

import argparse
import inspect
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from loragraft import Settings, adapters, demo
from loragraft.cli import single_file
from loragraft.cli.configs import ModelConfigs, class_of, empty_model
from loragraft.host import DENOISERS, components_of
from loragraft.settings import CALIBRATIONS, MODES, ROUTES

if TYPE_CHECKING:
    from loragraft.calibration import Calibrator
    from loragraft.hosting.request import RequestedAdapter
    from loragraft.layers.discovery import Model

DTYPES = ("float32", "bfloat16", "float16")
UNCONDITIONAL_STEPS = 50
"""For calibrating a pipeline such as DDPM's, whose own default is 1,000."""


def arguments(parser: argparse.ArgumentParser, purpose: str = "(default: the built-in model)") -> None:
    """Add what `load` reads."""
    group = parser.add_argument_group("model")
    source_arguments(group, purpose)
    group.add_argument(
        "--quantize",
        metavar="TYPE",
        help=f"quantize the denoiser with SDNQ (int8, uint4...) or 'none' (default: {demo.QUANTIZATION} if built in)",
    )
    group.add_argument("--quantize-conv", action="store_true", help="quantize convolutions too, not only linears")
    group.add_argument("--device", help="such as cuda or cpu (default: the GPU, but the CPU for the built-in model)")
    group.add_argument("--dtype", choices=DTYPES, help="default: float32 on the CPU, else bfloat16")
    group.add_argument("--offload", action="store_true", help="keep each component on the CPU until it runs")
    group.add_argument("--data-dir", type=Path, metavar="DIR", help="where calibration is stored")


def source_arguments(group: argparse._ActionsContainer, purpose: str) -> None:
    """Add what says where the model is."""
    group.add_argument(
        "--model",
        metavar="PATH_OR_ID",
        help=f"a diffusers folder, a Hugging Face id, or a denoiser in one .safetensors or .gguf file {purpose}",
    )
    group.add_argument(
        "--components", metavar="PATH_OR_ID", help="for one file: the pipeline whose other components go with it"
    )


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


def load(args: argparse.Namespace, denoiser_only: bool = False) -> Any:
    """A pipeline, or a bare module if `--model` names one; quantized, and on its device.

    With `denoiser_only`, a pipeline's other components are neither downloaded nor loaded, and it can't generate.
    """
    import torch

    _check_components(args.model, args.components)
    quantization = args.quantize or (demo.QUANTIZATION if args.model is None else "none")
    if args.quantize_conv and quantization == "none":
        raise ValueError("--quantize-conv needs a type, as in --quantize uint4")
    device, dtype = chosen_device(args), _dtype(args)
    if device.type == "cpu":
        os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")  # on a CPU it needs a C++ compiler, and minutes
    if is_built_in(args):
        model = demo.load(None)
        if dtype != torch.float32:
            model.to(dtype=dtype)
    else:
        model = _pretrained(args.model, args.components, dtype, denoiser_only)
    if quantization != "none":
        _quantize(model, quantization, args.quantize_conv, device)
    return _placed(model, args)


def with_other_components(denoisers: Any, args: argparse.Namespace) -> Any:
    """The pipeline around what `load` gave with `denoiser_only`, for a command that finds that it must generate."""
    if not isinstance(denoisers, SimpleNamespace):
        return denoisers
    from diffusers import DiffusionPipeline

    pipeline = _from_pretrained(DiffusionPipeline, args.components or args.model, _dtype(args), **vars(denoisers))
    return _placed(pipeline, args)


def has_quantized_encoders(args: argparse.Namespace) -> bool:
    """Whether any component but the denoisers was saved quantized."""
    name = args.components or args.model
    if name is None or single_file.is_single_file(name):
        return False
    components = ModelConfigs.find(name).components()
    return any("quantization_config" in config for part, config in components.items() if part not in DENOISERS)


def _placed(model: Any, args: argparse.Namespace) -> Any:
    device = chosen_device(args)
    if args.offload and device.type != "cpu":
        if hasattr(model, "enable_model_cpu_offload"):
            model.enable_model_cpu_offload(device=device)
        elif isinstance(model, SimpleNamespace):
            for module in components_of(model).values():
                import_module("accelerate").cpu_offload_with_hook(module, device)
        else:
            raise ValueError(f"--offload needs a pipeline, and {args.model!r} is a single model")
    else:
        for module in components_of(model).values() if isinstance(model, SimpleNamespace) else [model]:
            module.to(device)
    return model


@contextmanager
def layers_and_calibrator(loaded: Any, settings: Settings) -> Iterator[tuple[Model, Calibrator]]:
    """For the commands that host no adapter, and so need no graft. `loaded` is what `load` returned."""
    from loragraft.calibration import Calibrator
    from loragraft.layers.discovery import discover

    model = discover(loaded)
    with closing(Calibrator(model, settings)) as calibrator:
        yield model, calibrator


def load_without_weights(name: str | None, components: str | None = None) -> Any:
    """The model on the meta device, from its configuration alone: no weight is read or downloaded."""
    name = str(demo.MODEL) if name is None else name
    _check_components(name, components)
    if single_file.is_single_file(name):
        if components is None:
            return empty_model(name, single_file.find_config(Path(name)))
        single_file.read_shapes(Path(name))
    configs = ModelConfigs.find(components or name)
    if not configs.is_pipeline:
        return empty_model(configs.name, configs.root)
    return _modules_of(configs, {part: empty_model(name, config) for part, config in configs.components().items()})


def adapts_text_encoders(request: Iterable[RequestedAdapter]) -> bool:
    """If not, a command that generates nothing needs only the denoiser."""
    components = (name for entry in request for name in adapters.describe(entry.path).components)
    targets = (entry.use.component for entry in request if entry.use.component)
    return any(name not in (*DENOISERS, "denoiser") for name in (*components, *targets))


def accepted_by(pipeline: Any, args: argparse.Namespace) -> Collection[str]:
    """The names that the pipeline can be called with. Raises ValueError for a model that generates nothing."""
    if hasattr(pipeline, "components"):
        accepted = inspect.signature(pipeline.__call__).parameters
        if "prompt" in accepted or "batch_size" in accepted:  # unconditional pipelines take a number of images
            return accepted
    remedy = "give --components" if single_file.is_single_file(args.model) else "give a whole pipeline as --model"
    raise ValueError(f"{args.model!r} is a {type(pipeline).__name__}, not a text-to-image pipeline; {remedy}")


def _modules_of(configs: ModelConfigs, modules: Mapping[str, Any]) -> Any:
    """A pipeline's constructor wants tokenizers too, and hosting needs only its modules and its class's name."""
    return type(configs.root["_class_name"], (SimpleNamespace,), {"__hash__": object.__hash__})(**modules)


def _check_components(name: str | None, components: str | None) -> None:
    if components is not None and not (name and single_file.is_single_file(name)):
        raise ValueError("--components goes with a --model that is one .safetensors or .gguf file")


def _dtype(args: argparse.Namespace) -> Any:
    import torch

    return getattr(torch, args.dtype or ("float32" if chosen_device(args).type == "cpu" else "bfloat16"))


def chosen_device(args: argparse.Namespace) -> Any:
    import torch

    if args.device is None:
        usable = not is_built_in(args) and torch.accelerator.is_available()
        return torch.accelerator.current_accelerator() if usable else torch.device("cpu")
    try:
        return torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built for the device
        raise ValueError(f"--device {args.device!r} can't be used: {error}") from error


def _pretrained(name: str, components: str | None, dtype: Any, denoiser_only: bool) -> Any:
    path = Path(name) if single_file.is_single_file(name) else None
    if path is not None and components is None:
        return single_file.load(path, single_file.find_config(path), dtype)
    configs = ModelConfigs.find(components or name)
    if not configs.is_pipeline:
        if path is not None:
            return single_file.load(path, configs.root, dtype)
        return _from_pretrained(class_of(name, configs.root), name, dtype)
    modules: dict[str, Any] = {}
    for part, config in configs.denoisers().items() if path or denoiser_only else ():
        if path is not None and not modules:
            modules[part] = single_file.load(path, config, dtype)
        elif denoiser_only:
            subfolder = configs.subfolder(part) or None
            modules[part] = _from_pretrained(class_of(name, config), configs.name, dtype, subfolder=subfolder)
    if denoiser_only:
        return _modules_of(configs, modules)
    from diffusers import DiffusionPipeline

    return _from_pretrained(DiffusionPipeline, configs.name, dtype, **modules)


def _from_pretrained(loader: Any, name: str, dtype: Any, **options: Any) -> Any:
    import_module("sdnq")  # registers its quantizer, for checkpoints that were saved with it
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch_dtype")  # diffusers 0.39 does not know `dtype` yet
        return loader.from_pretrained(name, torch_dtype=dtype, **options)


def _quantize(model: Any, quantization: str, convolutions: bool, device: Any) -> None:
    from sdnq import sdnq_post_load_quant
    from sdnq.common import dtype_dict

    if quantization not in dtype_dict:
        raise ValueError(f"--quantize {quantization!r} is not a type of SDNQ's, such as int8, uint4 or uint3")
    if not (denoisers := [part for name, part in components_of(model).items() if name in (*DENOISERS, "")]):
        raise ValueError(f"--quantize needs a transformer or a UNet, and {type(model).__name__} has neither")
    for denoiser in denoisers:
        if hasattr(denoiser.config, "quantization_config") or getattr(denoiser, "hf_quantizer", None):
            raise ValueError("the model is quantized already; leave out --quantize")
        places = {"quantization_device": device, "return_device": "cpu"}
        sdnq_post_load_quant(denoiser, weights_dtype=quantization, quant_conv=convolutions, **places)


def positive(text: str) -> int:
    """An argument's type."""
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number
