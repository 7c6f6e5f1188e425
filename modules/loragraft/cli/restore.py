"""`loragraft restore`: write a LoRA that undoes quantization error."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loragraft import demo
from loragraft.cli import calibrate, models, output
from loragraft.cli.configs import checkpoint_path
from loragraft.host import DENOISERS

if TYPE_CHECKING:
    from loragraft.calibration import Calibration, Calibrator

DEFAULT_RANK = 64


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference",
        metavar="PATH_OR_ID",
        help="the float original: a folder, a .safetensors file or a Hugging Face id (default: --model, if --quantize)",
    )
    output.arguments(parser, DEFAULT_RANK)
    parser.add_argument(
        "--layer-rank",
        dest="ranks",
        action="append",
        type=_pattern_and_rank,
        default=[],
        metavar="PATTERN=RANK",
        help="another rank for a module path or glob; the last match wins",
    )
    parser.add_argument(
        "--skip",
        dest="ranks",
        action="append",
        type=_pattern_at_rank_zero,
        metavar="PATTERN",
        help="leave these layers out",
    )
    models.arguments(parser)


def run(args: argparse.Namespace) -> int:
    import torch

    from loragraft.convert.restore import Restoration

    settings, reference = models.settings(args, capture=False), _reference(args)
    ranks: dict[str, int] = {}
    for pattern, rank in args.ranks:
        ranks.pop(pattern, None)  # a repeated pattern counts where it stands last
        ranks[pattern] = rank
    loaded = models.load(args, denoiser_only=not models.has_quantized_encoders(args))
    with models.layers_and_calibrator(loaded, settings) as (model, calibrator), torch.no_grad():
        restoration = Restoration(model, reference, args.out, args.rank, ranks, args.overwrite)
        calibration = None if args.calibration == "off" else _calibration(calibrator, loaded, args)
        with output.progress_bar("Restoring") as progress:
            report = restoration.run(calibration, args.calibration, progress)
    output.print_report(report)
    return 0


def _reference(args: argparse.Namespace) -> Path:
    if args.reference is None and models.is_built_in(args):
        return demo.MODEL
    if args.reference is None and args.quantize in (None, "none"):
        raise ValueError("give --reference, the float checkpoint that the model was quantized from")
    return checkpoint_path(args.reference or args.model, DENOISERS)


def _calibration(calibrator: Calibrator, loaded: Any, args: argparse.Namespace) -> Calibration | None:
    """The stored one. A pipeline that has none is calibrated now."""
    stored = calibrator.current()
    pipeline = None if stored is not None else models.with_other_components(loaded, args)
    if not hasattr(pipeline, "components"):
        return stored
    with models.layers_and_calibrator(pipeline, models.settings(args, capture=False)) as (_, of_pipeline):
        calibrate.capture_by_default(of_pipeline, pipeline, args)
        return of_pipeline.current()


def _pattern_and_rank(text: str) -> tuple[str, int]:
    pattern, _, rank = text.rpartition("=")
    if not pattern or not rank.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=RANK, such as '*.attn.*=32'")
    return pattern, int(rank)


def _pattern_at_rank_zero(pattern: str) -> tuple[str, int]:
    return pattern, 0
