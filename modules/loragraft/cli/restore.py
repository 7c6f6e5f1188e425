"""`loragraft restore`: write a LoRA that undoes quantization error."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loragraft import demo
from loragraft.cli import calibrate, models, output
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
    loaded = models.load(args)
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
    name = args.reference or args.model
    path = Path(name).expanduser()
    if path.exists():
        return path
    if path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or path.suffix.lower() == ".safetensors":
        raise FileNotFoundError(f"{name!r}: no such file or folder")
    from huggingface_hub import snapshot_download

    # A pipeline's repository often repeats its denoiser at the top, as a single file.
    for patterns in ([f"{part}/*.safetensors" for part in DENOISERS], ["*.safetensors"]):
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def _calibration(calibrator: Calibrator, loaded: Any, args: argparse.Namespace) -> Calibration | None:
    """The stored one. A pipeline that has none is calibrated now."""
    if calibrator.current() is None and hasattr(loaded, "components"):
        calibrate.capture_by_default(calibrator, loaded, args)
    return calibrator.current()


def _pattern_and_rank(text: str) -> tuple[str, int]:
    pattern, _, rank = text.rpartition("=")
    if not pattern or not rank.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=RANK, such as '*.attn.*=32'")
    return pattern, int(rank)


def _pattern_at_rank_zero(pattern: str) -> tuple[str, int]:
    return pattern, 0
