"""`loragraft generate`: the main job without a WebUI."""

from __future__ import annotations

import argparse
import inspect
import io
import itertools
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loragraft
from loragraft import demo
from loragraft.cli import models
from loragraft.cli.tags import read_prompt
from loragraft.errors import printable
from loragraft.host import components_of, denoisers_among

if TYPE_CHECKING:
    from loragraft.graft import Graft
    from loragraft.prompts.request import TagRequest
    from loragraft.prompts.tags import Tag

SAMPLING = {"steps": "num_inference_steps", "width": "width", "height": "height", "guidance": "guidance_scale"}
RECORDED_SETTINGS = ("mode", "route", "rank", "calibration", "keep", "accelerate")
ASSUMED_STEPS = 50
"""For a pipeline that declares no default. While it runs, schedules follow its real number of steps."""


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help='such as "a cat <lora:glow:0.8>"; the built-in adapters are glow and gold')
    parser.add_argument("--lora-dir", type=Path, metavar="DIR", help="where tags' names are looked up, at any depth")
    parser.add_argument("--out", type=Path, metavar="FILE", help="PNG to write (default: the next free image-N.png)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    for name in ("steps", "width", "height"):
        parser.add_argument(f"--{name}", type=models.positive, help="default: the model's")
    parser.add_argument("--guidance", type=float, help="default: the model's")
    models.arguments(parser)
    models.hosting_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # All that can be refused without the model is refused before it loads.
    folders = [args.lora_dir] * (args.lora_dir is not None) + [demo.ADAPTERS] * models.is_built_in(args)
    prompt, tags, files = read_prompt(args.prompt, folders)
    settings = models.settings(args)
    _check_options(args)
    if models.is_built_in(args):
        _warn_if_unknown(prompt)

    pipeline = models.load(args)
    options = _options(args, pipeline)
    request = _request(tags, files, pipeline, _steps(pipeline, options))
    graft = loragraft.attach(pipeline, settings)
    try:
        report = graft.apply(request.uses())
        print(report.summary())
        image = _draw(pipeline, graft, request, {"prompt": prompt, **options})
    finally:
        graft.detach()
    fields = {"Seed": args.seed, "Size": f"{image.width}x{image.height}", "Calibration": report.calibration or "none"}
    fields |= {f"loragraft {name}": getattr(settings, name) for name in RECORDED_SETTINGS}
    notes = ", ".join(f"{label}: {value}" for label, value in fields.items())
    print(printable(_save(image, args.out, f"{args.prompt}\n{notes}")))
    return 0


def _check_options(args: argparse.Namespace) -> None:
    if args.out is not None and (args.out.suffix.lower() != ".png" or args.out.is_dir()):
        raise ValueError(f"--out {str(args.out)!r} must name a .png file")
    if not 0 <= args.seed < 2**64:
        raise ValueError(f"--seed must be from 0 to 2**64 - 1, not {args.seed}")
    if models.is_built_in(args) and any(side is not None and side % 16 for side in (args.width, args.height)):
        raise ValueError("--width and --height must be multiples of 16; the built-in model was trained at 64")


def _warn_if_unknown(prompt: str) -> None:
    subjects = {name.split()[-1] for name in demo.names()}
    if subjects.isdisjoint(re.findall(r"[\w-]+", prompt.lower())):
        print(f"loragraft: the built-in model draws only what {demo.FOLDER / 'names.txt'} lists", file=sys.stderr)


def _options(args: argparse.Namespace, pipeline: Any) -> dict[str, Any]:
    import torch

    if not hasattr(pipeline, "components") or "prompt" not in inspect.signature(pipeline.__call__).parameters:
        raise ValueError(f"{args.model!r} is a {type(pipeline).__name__}, not a text-to-image pipeline")
    given = {key: value for flag, key in SAMPLING.items() if (value := getattr(args, flag)) is not None}
    # On the CPU, so that a seed means the same noise on every device.
    return models.sampling(args) | given | {"generator": torch.Generator().manual_seed(args.seed)}


def _steps(pipeline: Any, options: dict[str, Any]) -> int:
    parameter = inspect.signature(pipeline.__call__).parameters.get("num_inference_steps")
    steps = options.get("num_inference_steps", parameter and parameter.default)
    return steps if isinstance(steps, int) else ASSUMED_STEPS


def _request(tags: list[Tag], files: dict[str, Path], pipeline: Any, steps: int) -> TagRequest:
    from loragraft.layers.discovery import discover
    from loragraft.prompts.request import TagContext, TagRequest

    context = TagContext.of(discover(pipeline), pipeline, steps)
    request = TagRequest(tags, context, lambda names: [files[name] for name in names])
    for warning in request.warnings:
        print(f"loragraft: {printable(warning)}", file=sys.stderr)
    return request


def _draw(pipeline: Any, graft: Graft, request: TagRequest, options: dict[str, Any]) -> Any:
    """One image, with scheduled strengths set anew at each step."""
    step = 0

    def count_step(_pipeline: Any, finished: int, _timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        nonlocal step
        step = finished + 1
        return tensors

    if request.is_scheduled:
        if "callback_on_step_end" not in inspect.signature(pipeline.__call__).parameters:
            raise ValueError(f"{type(pipeline).__name__} doesn't report its steps; give a number, not a schedule")
        options = options | {"callback_on_step_end": count_step}
    denoisers = (getattr(pipeline, name) for name in denoisers_among(components_of(pipeline)))
    hooks = request.hook_schedules(denoisers, lambda: (step, getattr(pipeline, "_num_timesteps", None)), graft.adjust)
    try:
        return pipeline(**options).images[0]
    finally:
        for hook in hooks:
            hook.remove()


def _save(image: Any, path: Path | None, parameters: str) -> Path:
    from PIL.PngImagePlugin import PngInfo

    info, encoded = PngInfo(), io.BytesIO()
    info.add_text("parameters", parameters)
    image.save(encoded, "PNG", pnginfo=info)
    numbered = (Path(f"image-{number}.png") for number in itertools.count(1))
    path = path or next(each for each in numbered if not each.exists())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.getvalue())
    return path
