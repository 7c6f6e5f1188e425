"""`loragraft export`: write any adapter or stack as one plain LoRA."""

from __future__ import annotations

import argparse
from pathlib import Path

import loragraft
from loragraft.cli import models, output


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapters", nargs="+", metavar="ADAPTER[:STRENGTH]", help="a file or a PEFT folder")
    output.arguments(parser, loragraft.Settings.rank)
    parser.add_argument("--component", metavar="NAME", help="takes the denoiser's keys, such as transformer_2")
    models.arguments(parser)


def run(args: argparse.Namespace) -> int:
    import torch

    from loragraft.adapters import files_of
    from loragraft.convert.export import export
    from loragraft.convert.lora_file import checked_output
    from loragraft.hosting.request import parse

    strengths: dict[str, float] = {}
    for path, strength in map(_path_and_strength, args.adapters):
        strengths[path] = strengths.get(path, 0.0) + strength
    request = parse({path: loragraft.Use(value, component=args.component) for path, value in strengths.items()})
    settings = models.settings(args, capture=False)
    # A model takes minutes to load, so mistakes are found first.
    checked_output(args.out, args.overwrite)
    for entry in request:
        files_of(entry.path)

    loaded = models.load(args)  # kept in a variable: the model below holds it weakly
    with (
        models.layers_and_calibrator(loaded, settings) as (model, calibrator),
        torch.no_grad(),
        output.progress_bar("Exporting") as progress,
    ):
        calibration = calibrator.current()
        report = export(model, request, calibration, settings, args.out, overwrite=args.overwrite, progress=progress)
    output.print_report(report)
    return 0


def _path_and_strength(word: str) -> tuple[str, float]:
    """A colon may also be part of the path, as after a drive letter."""
    path, _, number = word.rpartition(":")
    try:
        return (path, float(number)) if path and not Path(word).exists() else (word, 1.0)
    except ValueError:
        return word, 1.0
