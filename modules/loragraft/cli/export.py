"""`loragraft export`: write any adapter or stack as one plain LoRA."""

from __future__ import annotations

import argparse
from functools import partial

from loragraft.cli import conversion


def arguments(parser: argparse.ArgumentParser) -> None:
    conversion.stack_arguments(parser)
    conversion.arguments(parser, "diffusers, ComfyUI and Nunchaku at once")


def run(args: argparse.Namespace) -> int:
    from loragraft.convert.export import export_request

    request, output = conversion.requested_stack(args), conversion.requested_output(args)
    return conversion.run_with_model("Exporting", partial(export_request, request), output, args, request)
