"""Dispatch. Each command is a module with `arguments(parser)` and `run(args)`; only the chosen one is imported."""

from __future__ import annotations

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from loragraft import AdapterError, __version__
from loragraft.errors import printable

COMMANDS = {
    "demo": "compare ways of hosting an adapter on the built-in model",
    "generate": "make an image from a prompt with <lora:name:strength> tags",
    "inspect": "say what an adapter file is, and how it would be hosted",
    "calibrate": "capture a model's activation statistics ahead of time",
    "export": "write any adapter or stack as one plain LoRA",
    "resize": "write an adapter as a LoRA of a lower rank",
    "merge": "write the sum of adapters as one LoRA",
    "extract": "write the difference of a fine-tune from its base as a LoRA",
    "restore": "write a LoRA that undoes quantization error",
}
DEMO_PACKAGES = {"accelerate", "diffusers", "gguf", "PIL", "sdnq", "tqdm", "transformers"}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # redirected on Windows, it has a code page that can't spell all names
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="loragraft", description="Any adapter on any quantized model.")
    parser.add_argument("--version", action="version", version=f"loragraft {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if words[:1] == [name]:
            module = import_module(f"loragraft.cli.{name}")
            module.arguments(command)
    args = parser.parse_args(words)
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        return int(module.run(args))
    except ModuleNotFoundError as error:
        if error.name not in DEMO_PACKAGES:
            raise
        print(f"loragraft: {words[0]} needs {error.name}; install loragraft with its 'demo' extra", file=sys.stderr)
    except (AdapterError, OSError, ValueError) as error:
        print(f"loragraft: {printable(error)}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
