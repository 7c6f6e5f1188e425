"""`loragraft generate`: the main job without a WebUI."""

from __future__ import annotations

import argparse
import inspect
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loragraft
from loragraft import Report, Use, demo
from loragraft.cli import images, models
from loragraft.cli.tags import read_prompt
from loragraft.errors import printable
from loragraft.host import components_of, denoisers_among
from loragraft.prompts.tags import Tag, split_prompt

if TYPE_CHECKING:
    from loragraft.graft import Graft
    from loragraft.prompts.request import TagRequest

SAMPLING = {
    "steps": "num_inference_steps",
    "width": "width",
    "height": "height",
    "guidance": "guidance_scale",
    "negative": "negative_prompt",
    "true_cfg": "true_cfg_scale",
}
TRUE_CFG = 4.0
RECORDED_SETTINGS = ("mode", "route", "rank", "calibration", "keep", "accelerate")
ASSUMED_STEPS = 50
"""For a pipeline that declares no default. While it runs, schedules follow its real number of steps."""


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help='such as "a cat <lora:glow:0.8>"; a tag takes a name or a path')
    parser.add_argument("--negative", metavar="PROMPT", help="what the image should not show")
    parser.add_argument("--count", type=models.positive, default=1, help="images, each with the next seed")
    parser.add_argument("--grid", type=_scales, metavar="0,0.5,1", help="one sheet, with all strengths times each")
    parser.add_argument("--lora-dir", type=Path, metavar="DIR", help="where tags' names are looked up, at any depth")
    parser.add_argument("--out", type=Path, metavar="FILE", help="PNG to write (default: the next free image-N.png)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    for name in ("steps", "width", "height"):
        parser.add_argument(f"--{name}", type=models.positive, help="default: the model's")
    parser.add_argument("--guidance", type=float, help="default: the model's")
    parser.add_argument(
        "--true-cfg", type=float, help=f"the weight of --negative on FLUX and Qwen-Image ({TRUE_CFG:g})"
    )
    models.arguments(parser)
    models.hosting_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # All that can be refused without the model is refused before it loads.
    folders = [args.lora_dir] * (args.lora_dir is not None) + [demo.ADAPTERS] * models.is_built_in(args)
    prompt, tags, files = read_prompt(args.prompt, folders)
    settings = models.settings(args)
    _check_options(args, tags)
    if models.is_built_in(args):
        _warn_if_unknown(prompt)

    pipeline = models.load(args)
    options = _options(args, pipeline)
    if "prompt" in models.accepted_by(pipeline, args):
        options["prompt"] = prompt
    elif prompt:
        raise ValueError(f"{args.model!r} is unconditional, so its prompt can hold only tags, not {prompt!r}")
    request = _request(tags, files, pipeline, _steps(pipeline, options))
    graft, rows = loragraft.attach(pipeline, settings), []
    try:
        for seed in range(args.seed, args.seed + args.count):
            row = []
            for scale in args.grid or [1.0]:
                report = graft.apply(_scaled(request.uses(), scale))
                if seed == args.seed:
                    print(f"x{scale:g}: {report.summary()}" if args.grid else report.summary())
                row.append(_draw(pipeline, graft, request, scale, options, seed))
            rows.append(row)
            if not args.grid:
                path = images.numbered(args.out, len(rows)) if args.out and args.count > 1 else args.out
                print(printable(images.save(row[0], path, _parameters(args, seed, row[0], report))))
    finally:
        graft.detach()
    if args.grid:
        sheet = images.grid(rows, [f"x{scale:g}" for scale in args.grid])
        print(printable(images.save(sheet, args.out, _parameters(args, args.seed, rows[0][0], report))))
    return 0


def _parameters(args: argparse.Namespace, seed: int, image: Any, report: Report) -> str:
    fields = {"Seed": seed, "Size": f"{image.width}x{image.height}", "Calibration": report.calibration or "none"}
    fields |= {f"loragraft {name}": getattr(models.settings(args), name) for name in RECORDED_SETTINGS}
    if args.grid:
        fields["Grid"] = " ".join(f"{scale:g}" for scale in args.grid)
    notes = ", ".join(f"{label}: {value}" for label, value in fields.items())
    return "\n".join([args.prompt, *[f"Negative prompt: {args.negative}"] * bool(args.negative), notes])


def _scaled(uses: Mapping[str, Use], scale: float) -> dict[str, Use]:
    return {
        path: replace(use, strength=use.strength * scale, text_encoder=use.text_encoder and use.text_encoder * scale)
        for path, use in uses.items()
    }


def _scales(text: str) -> list[float]:
    """An argument's type."""
    try:
        scales = [float(word) for word in text.split(",")]
    except ValueError:
        scales = [math.nan]
    if not all(map(math.isfinite, scales)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 0,0.5,1")
    return scales


def _check_options(args: argparse.Namespace, tags: list[Tag]) -> None:
    if args.grid and not tags:
        raise ValueError("--grid varies the strengths of the prompt's tags, and it has none")
    if split_prompt(args.negative or "")[1]:
        raise ValueError("--negative takes no tag; put it into the prompt, with a strength below 0")
    if args.out is not None and (args.out.suffix.lower() != ".png" or args.out.is_dir()):
        raise ValueError(f"--out {str(args.out)!r} must name a .png file")
    if not 0 <= args.seed <= 2**64 - args.count:
        raise ValueError(f"--seed must be from 0 to 2**64 - 1, not {args.seed}")
    if models.is_built_in(args) and any(side is not None and side % 16 for side in (args.width, args.height)):
        raise ValueError("--width and --height must be multiples of 16; the built-in model was trained at 64")


def _warn_if_unknown(prompt: str) -> None:
    subjects = {name.split()[-1] for name in demo.names()}
    if subjects.isdisjoint(re.findall(r"[\w-]+", prompt.lower())):
        print(f"loragraft: the built-in model draws only what {demo.FOLDER / 'names.txt'} lists", file=sys.stderr)


def _options(args: argparse.Namespace, pipeline: Any) -> dict[str, Any]:
    accepted, options = models.accepted_by(pipeline, args), models.sampling(args)
    for flag, key in SAMPLING.items():
        if (value := getattr(args, flag)) is not None:
            if key not in accepted:
                raise ValueError(f"a {type(pipeline).__name__} takes no --{flag.replace('_', '-')}; leave it out")
            options[key] = value
    if args.negative is not None:
        if "true_cfg_scale" in accepted:  # FLUX ignores a negative prompt without it
            options.setdefault("true_cfg_scale", TRUE_CFG)
        flag = "true_cfg" if "true_cfg_scale" in accepted else "guidance"
        if options.get(SAMPLING[flag], math.inf) <= 1:
            raise ValueError(f"--negative does nothing unless --{flag.replace('_', '-')} is above 1")
    return options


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


def _draw(pipeline: Any, graft: Graft, request: TagRequest, scale: float, options: dict[str, Any], seed: int) -> Any:
    """One image, with scheduled strengths set anew at each step."""
    import torch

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
    hooks = request.hook_schedules(
        denoisers,
        lambda: (step, getattr(pipeline, "_num_timesteps", None)),
        lambda uses: graft.adjust(_scaled(uses, scale)),
    )
    try:
        # On the CPU, so that a seed means the same noise on every device.
        return pipeline(**options, generator=torch.Generator().manual_seed(seed)).images[0]
    finally:
        for hook in hooks:
            hook.remove()
