"""`loragraft calibrate`: capture a pipeline's activation statistics ahead of time, or merge calibrations."""

from __future__ import annotations

import argparse
import hashlib
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loragraft.cli import models
from loragraft.errors import printable

if TYPE_CHECKING:
    from loragraft.calibration import Calibration, Calibrator

DEFAULT_COUNT = 16
CHECKPOINT_SECONDS = 30


def arguments(parser: argparse.ArgumentParser) -> None:
    picture_arguments(parser)
    parser.add_argument("--calibration", choices=("covariance", "rms"), default="covariance", help="what to capture")
    parser.add_argument("--add", action="store_true", help="merge into the stored calibration instead of replacing it")
    parser.add_argument(
        "--merge", type=Path, nargs="+", metavar="FILE", help="merge these into the stored one, and generate nothing"
    )
    models.arguments(parser)


def picture_arguments(parser: argparse._ActionsContainer) -> None:
    """Add what says which pictures are drawn."""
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


def run(args: argparse.Namespace) -> int:
    from loragraft.calibration.file import read

    others = [read(path) for path in args.merge or ()]
    prompts = [] if others else chosen_prompts(args)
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
    _capture(calibrator, pipeline, chosen_prompts(defaults), defaults)


def draw_all(pipeline: Any, prompts: Sequence[str], args: argparse.Namespace) -> None:
    """For a caller that captures by itself."""
    for _ in _pictures(pipeline, prompts, _options(pipeline, args), args, 0):
        pass


def _capture(calibrator: Calibrator, pipeline: Any, prompts: Sequence[str], args: argparse.Namespace) -> None:
    options = _options(pipeline, args)
    task = hashlib.sha256(ascii((prompts, sorted(options.items()), args.seed)).encode()).hexdigest()[:16]
    with calibrator.calibrating(task, add=args.add) as capture:
        for done in _pictures(pipeline, prompts, options, args, capture.position):
            capture.position = done
            if time.monotonic() > capture.saved_at + CHECKPOINT_SECONDS:
                calibrator.checkpoint(capture)


def _options(pipeline: Any, args: argparse.Namespace) -> dict[str, Any]:
    accepted = models.accepted_by(pipeline, args)
    if "prompt" not in accepted and (args.prompts or args.size):
        raise ValueError(f"{args.model!r} is unconditional; leave out --prompts and --size")
    asked = {"num_inference_steps": args.steps, "height": args.size, "width": args.size}
    options = models.sampling(args) | {name: value for name, value in asked.items() if value is not None}
    if "prompt" not in accepted:
        options.setdefault("num_inference_steps", models.UNCONDITIONAL_STEPS)
    return options


def _pictures(
    pipeline: Any, prompts: Sequence[str], options: Mapping[str, Any], args: argparse.Namespace, start: int
) -> Iterator[int]:
    """Draw them from `start` on, and after each yield how many are done."""
    import torch
    from tqdm import tqdm

    is_conditional = "prompt" in models.accepted_by(pipeline, args)
    pipeline.set_progress_bar_config(disable=True)
    for index in tqdm(range(start, len(prompts)), "Calibrating", len(prompts), initial=start, unit="picture"):
        conditioning = {"prompt": prompts[index]} if is_conditional else {}
        generator = torch.Generator().manual_seed(args.seed + index)
        pipeline(**conditioning, generator=generator, output_type="latent", **options)
        yield index + 1


def _merge(calibrator: Calibrator, others: Sequence[Calibration], paths: Sequence[Path]) -> None:
    for other, path in zip(others, paths, strict=True):
        if not calibrator.accepts(other):
            raise ValueError(f"{str(path)!r} is the calibration of another checkpoint")
    calibrator.merge(others)


def chosen_prompts(args: argparse.Namespace) -> list[str]:
    from loragraft import demo
    from loragraft.calibration.prompts import PROMPTS, read_prompts

    if args.prompts is not None:
        return read_prompts(args.prompts)[: args.count]
    count = args.count or DEFAULT_COUNT
    if models.is_built_in(args):  # it knows no other words
        names = demo.names()
        return names[:: max(1, len(names) // count)][:count]
    return [PROMPTS[index % len(PROMPTS)] for index in range(count)]
