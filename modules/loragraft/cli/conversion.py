"""What `export`, `resize`, `merge` and `extract` share: their options, and running one with a model or without."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from loragraft import Settings, Use, adapters
from loragraft.cli import calibrate, models, output, single_file
from loragraft.errors import printable
from loragraft.host import DiffusersHost
from loragraft.settings import READERS

if TYPE_CHECKING:
    from loragraft.convert.conversion import Conversion, Output
    from loragraft.hosting.request import RequestedAdapter
    from loragraft.report import Report

FOR_WEIGHTS = "(only for DoRA, OFT, IA3 and GLoRA, for its calibration, and to refine)"
_MODEL_OPTIONS = ("refine", "component", "components", "quantize", "quantize_conv", "dtype", "offload", "data_dir")


def arguments(parser: argparse.ArgumentParser, default_reader: str, model_purpose: str | None = None) -> None:
    output.arguments(parser, None)
    parser.add_argument(
        "--keep", type=float, metavar="SHARE", help="give each layer the least rank that keeps this of it, such as 0.9"
    )
    parser.add_argument(
        "--for", dest="reader", choices=READERS, help=f"the program that will load FILE (default: {default_reader})"
    )
    parser.add_argument("--save-dtype", choices=models.DTYPES, help="of FILE (default: its source's)")
    group = parser.add_argument_group("refining")
    group.add_argument("--refine", action="store_true", help="draw pictures with the LoRA on, and compress it again")
    calibrate.picture_arguments(group)
    models.arguments(parser, *filter(None, [model_purpose]))


def stack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapters", nargs="+", metavar="ADAPTER[:STRENGTH]", help="a file or a PEFT folder")
    parser.add_argument("--component", metavar="NAME", help="takes the denoiser's keys, such as transformer_2")


def requested_stack(args: argparse.Namespace) -> list[RequestedAdapter]:
    from loragraft.hosting.request import parse

    strengths: dict[str, float] = {}
    for path, strength in map(_path_and_strength, args.adapters):
        strengths[path] = strengths.get(path, 0.0) + strength
    return parse({path: Use(value, component=args.component) for path, value in strengths.items()})


def requested_output(args: argparse.Namespace, needs_size: bool = False) -> Output:
    """A model takes minutes to load, so mistakes are found here first."""
    import torch

    from loragraft.convert.conversion import Output
    from loragraft.convert.lora_file import checked_output

    if needs_size and args.rank is None and args.keep is None:
        raise ValueError("give --rank, such as 32, or --keep, such as 0.9")
    if not args.refine and (args.prompts or args.count or args.steps or args.size):
        raise ValueError("--prompts, --count, --steps and --size go with --refine")
    checked_output(args.out, args.overwrite)
    dtype = args.save_dtype and getattr(torch, args.save_dtype)
    return Output(args.out, args.rank, args.keep, args.reader, args.overwrite, dtype)


def wants_model(args: argparse.Namespace) -> bool:
    """Whether any option was given that has no meaning without one."""
    return any(getattr(args, name, None) for name in ("model", *_MODEL_OPTIONS))


def run_without_model(title: str, conversion: partial[Report], file: Output, args: argparse.Namespace) -> int:
    from loragraft.convert.naming import NeedsModel

    for name in _MODEL_OPTIONS:
        if getattr(args, name, None):
            raise ValueError(f"--{name.replace('_', '-')} needs --model")
    device = None if args.device is None else models.chosen_device(args)
    try:
        with output.progress_bar(title) as progress:
            report = conversion(file, None, progress, device)
    except NeedsModel as error:
        raise NeedsModel(f"{error} (--model)") from error
    _print(report, args)
    return 0


def run_with_model(
    title: str, conversion: Conversion, file: Output, args: argparse.Namespace, request: Sequence[RequestedAdapter] = ()
) -> int:
    from loragraft.graft import ShellGraft

    if args.refine and args.model and single_file.is_single_file(args.model) and not args.components:
        raise ValueError(f"--refine draws pictures, so {args.model!r} needs --components")
    triggers = [word for entry in request for word in adapters.describe(entry.path).trigger_words]
    prompts = calibrate.chosen_prompts(args) if args.refine else []
    if args.prompts is None:
        prompts = [", ".join([*triggers, prompt]) for prompt in prompts]
    loaded = models.load(args, denoiser_only=not args.refine and not models.adapts_text_encoders(request))
    if args.refine:
        models.accepted_by(loaded, args)
    settings = Settings(calibration=args.calibration, capture=False, data_dir=args.data_dir)
    graft = ShellGraft(DiffusersHost(loaded), settings)
    try:
        with output.progress_bar(title) as progress:
            refine = partial(calibrate.draw_all, loaded, prompts, args) if args.refine else None
            report = graft.convert(conversion, file, progress, refine)
    finally:
        graft.detach()
    _print(report, args)
    if report.calibration is None and args.calibration != "off" and not all(layer.exact for layer in report.layers):
        print("loragraft: the model is not calibrated, so this is a plain SVD; add --refine", file=sys.stderr)
    return 0


def _print(report: Report, args: argparse.Namespace) -> None:
    output.print_report(report)
    smaller = "a lower --keep" if args.keep else "a lower --rank, or --keep 0.9,"
    print(
        f"Wrote {printable(args.out)}: {args.out.expanduser().stat().st_size / 1e6:.1f} MB; {smaller} makes it smaller"
    )


def _path_and_strength(word: str) -> tuple[str, float]:
    """A colon may also be part of the path, as after a drive letter."""
    path, _, number = word.rpartition(":")
    try:
        return (path, float(number)) if path and not Path(word).exists() else (word, 1.0)
    except ValueError:
        return word, 1.0
