"""`loragraft calibrate`: capture a pipeline's activation statistics ahead of time, or merge calibrations."""

from __future__ import annotations

import argparse
import hashlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loragraft.cli import models
from loragraft.errors import printable

if TYPE_CHECKING:
    from loragraft.calibration import Calibration, Calibrator

DEFAULT_COUNT = 16
CHECKPOINT_SECONDS = 30


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="one to a line (default: a built-in list)")
    parser.add_argument(
        "--count",
        type=models.positive,
        help=f"use the first N prompts (default: all of FILE, or {DEFAULT_COUNT} built in)",
    )
    parser.add_argument("--steps", type=models.positive, help="denoising steps (default: the pipeline's)")
    parser.add_argument(
        "--size", type=models.positive, metavar="PIXELS", help="width and height (default: the pipeline's)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first picture; the others count up from it")
    parser.add_argument("--calibration", choices=("covariance", "rms"), default="covariance", help="what to capture")
    parser.add_argument("--add", action="store_true", help="merge into the stored calibration instead of replacing it")
    parser.add_argument(
        "--merge", type=Path, nargs="+", metavar="FILE", help="merge these into the stored one, and generate nothing"
    )
    models.arguments(parser)


def run(args: argparse.Namespace) -> int:
    from loragraft.calibration.file import read

    others = [read(path) for path in args.merge or ()]
    prompts = [] if others else _prompts(args)
    model = models.load(args)
    with models.layers_and_calibrator(model, models.settings(args, capture=False)) as (_, calibrator):
        if others:
            _merge(calibrator, others, args.merge)
        else:
            _capture(calibrator, model, prompts, args)
        status = calibrator.status()
    if status.path is None or status.problem is not None:
        print(f"loragraft: no calibration was stored: {printable(status.problem)}", file=sys.stderr)
        return 1
    print(
        f"Calibration {status.id} ({status.kind}): {status.layers} layers, {status.forwards} forwards, "
        f"{status.bytes / 1e6:.1f} MB\n{printable(status.path)}"
    )
    return 0


def capture_by_default(calibrator: Calibrator, pipeline: Any, args: argparse.Namespace) -> None:
    """For another command that needs a calibration. `args` holds the model's options only."""
    arguments(parser := argparse.ArgumentParser())
    defaults = argparse.Namespace(**vars(parser.parse_args([])) | {"model": args.model})
    _capture(calibrator, pipeline, _prompts(defaults), defaults)


def _capture(calibrator: Calibrator, pipeline: Any, prompts: Sequence[str], args: argparse.Namespace) -> None:
    import torch
    from tqdm import tqdm

    accepted = models.accepted_by(pipeline, args)
    if "prompt" not in accepted and (args.prompts or args.size):
        raise ValueError(f"{args.model!r} is unconditional; leave out --prompts and --size")
    asked = {"num_inference_steps": args.steps, "height": args.size, "width": args.size}
    options = models.sampling(args) | {name: value for name, value in asked.items() if value is not None}
    if "prompt" not in accepted:
        options.setdefault("num_inference_steps", models.UNCONDITIONAL_STEPS)
    pipeline.set_progress_bar_config(disable=True)
    task = hashlib.sha256(ascii((prompts, sorted(options.items()), args.seed)).encode()).hexdigest()[:16]
    with calibrator.calibrating(task, add=args.add) as capture:
        done = capture.position
        for prompt in tqdm(prompts[done:], "Calibrating", len(prompts), initial=done, unit="picture"):
            generator = torch.Generator().manual_seed(args.seed + capture.position)
            conditioning = {"prompt": prompt} if "prompt" in accepted else {}
            pipeline(**conditioning, generator=generator, output_type="latent", **options)
            capture.position += 1
            if time.monotonic() > capture.saved_at + CHECKPOINT_SECONDS:
                calibrator.checkpoint(capture)


def _merge(calibrator: Calibrator, others: Sequence[Calibration], paths: Sequence[Path]) -> None:
    for other, path in zip(others, paths, strict=True):
        if not calibrator.accepts(other):
            raise ValueError(f"{str(path)!r} is the calibration of another checkpoint")
    calibrator.merge(others)


def _prompts(args: argparse.Namespace) -> list[str]:
    from loragraft import demo
    from loragraft.calibration.prompts import PROMPTS, read_prompts

    if args.prompts is not None:
        return read_prompts(args.prompts)[: args.count]
    count = args.count or DEFAULT_COUNT
    if models.is_built_in(args):  # it knows no other words
        names = demo.names()
        return names[:: max(1, len(names) // count)][:count]
    return [PROMPTS[index % len(PROMPTS)] for index in range(count)]
