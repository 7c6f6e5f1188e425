"""`loragraft merge`: write the sum of adapters as one LoRA."""

from __future__ import annotations

import argparse
from functools import partial

from loragraft.cli import conversion


def arguments(parser: argparse.ArgumentParser) -> None:
    conversion.stack_arguments(parser)
    conversion.arguments(
        parser, "the adapters' own keys if they are of one dialect, else as export", conversion.FOR_WEIGHTS
    )


def run(args: argparse.Namespace) -> int:
    from loragraft.convert.merge import merge

    request, output = conversion.requested_stack(args), conversion.requested_output(args)
    if args.model is not None:
        return conversion.run_with_model("Merging", partial(merge, request), output, args, request)
    return conversion.run_without_model("Merging", partial(merge, request), output, args)
