"""`loragraft resize`: write an adapter as a LoRA of a lower rank."""

from __future__ import annotations

import argparse
from functools import partial

from loragraft import Use
from loragraft.cli import conversion


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="a file or a PEFT folder")
    parser.add_argument("--component", metavar="NAME", help="takes the denoiser's keys, such as transformer_2")
    conversion.arguments(parser, "ADAPTER's own keys", conversion.FOR_WEIGHTS)


def run(args: argparse.Namespace) -> int:
    from loragraft.convert.merge import resize
    from loragraft.hosting.request import parse

    request = parse({args.adapter: Use(component=args.component)})
    output = conversion.requested_output(args, needs_size=True)
    if args.model is not None:
        return conversion.run_with_model("Resizing", partial(resize, request[0]), output, args, request)
    return conversion.run_without_model("Resizing", partial(resize, request[0]), output, args)
