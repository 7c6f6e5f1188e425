"""`loragraft extract`: write the difference of a fine-tune from its base as a LoRA."""

from __future__ import annotations

import argparse
from functools import partial

from loragraft.cli import conversion
from loragraft.cli.configs import checkpoint_path

_CHECKPOINT = "a diffusers folder, a Hugging Face id, or one .safetensors or .gguf file"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", required=True, metavar="PATH_OR_ID", help=f"what was fine-tuned: {_CHECKPOINT}")
    parser.add_argument("--tuned", required=True, metavar="PATH_OR_ID", help="the fine-tune, likewise")
    conversion.arguments(parser, "comfyui, which takes norms", "(for its calibration; to refine, --base by default)")


def run(args: argparse.Namespace) -> int:
    from loragraft.convert.checkpoint import FOLDERS
    from loragraft.convert.extract import extract

    output = conversion.requested_output(args, needs_size=True)
    difference = partial(extract, checkpoint_path(args.base, FOLDERS), checkpoint_path(args.tuned, FOLDERS))
    if not conversion.wants_model(args):
        return conversion.run_without_model("Extracting", difference, output, args)
    args.model = args.model or args.base
    return conversion.run_with_model("Extracting", difference, output, args)
