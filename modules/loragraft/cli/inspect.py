"""`loragraft inspect`: what a file is, and with a model, what would be hosted. Only headers are read."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import loragraft
from loragraft import adapters
from loragraft.cli import models
from loragraft.errors import printable
from loragraft.files.hub import local_path
from loragraft.host import EXPERTS, has_two_experts

FORMAT_VERSION = 1
_REASONS_SHOWN = 12
_RANKS_SHOWN = 6


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an adapter file, a PEFT folder or hf://owner/repo[/file]")
    models.source_arguments(parser, "to match it to; no weights are read")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(args: argparse.Namespace) -> int:
    facts = {"version": FORMAT_VERSION, **asdict(adapters.describe(local_path(args.file)))}
    if args.model is not None or args.components is not None:
        facts |= _against_model(args, facts["components"])
    facts["skipped"] = [{"key": key, "reason": reason} for key, reason in facts["skipped"]]
    print(json.dumps(facts, indent=2) if args.json else "\n".join(map(printable, _lines(facts))))
    return 0


def _against_model(args: argparse.Namespace, components: Mapping[str, int]) -> dict[str, Any]:
    model = models.load_without_weights(args.model, args.components)
    graft = loragraft.attach(model, loragraft.Settings(capture=False, calibration="off"))
    # Wan 2.2's two denoisers have the same layers, so the first can stand for both.
    high_noise, low_noise = EXPERTS
    undecided = has_two_experts(vars(model)) and low_noise not in components
    report = graft.inspect(args.file, loragraft.Use(component=high_noise if undecided else None))
    fields = ("component", "name", "route", "exact", "rank", "bytes")
    return {
        "model": args.model,
        "layers": [{field: getattr(layer, field) for field in fields} for layer in report.layers],
        "skipped": [(each.key, each.reason) for each in report.skipped],
        "warnings": report.warnings,
    }


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    declared = f" (its header says {facts['declared_model']})" if facts["declared_model"] else ""
    rows = {
        "file": f"{facts['path']} ({facts['bytes'] / 1e6:.1f} MB, {facts['tensors']} tensors)",
        "base model": (f"probably {facts['base_model']}" if facts["base_model"] else "unknown") + declared,
        "triggers": ", ".join(facts["trigger_words"]),
        "families": _modules(facts["families"]),
        "ranks": _ranks(facts["ranks"]),
        "components": _modules(facts["components"]),
        "keys": ", ".join(facts["dialects"]),
        "stored as": ", ".join(facts["dtypes"]),
        "embeddings": ", ".join(facts["embeddings"]),
        "hosted": _hosted(facts["layers"]) if "layers" in facts else "",
        "skipped": f"{len(facts['skipped'])} keys" if facts["skipped"] or "layers" in facts else "",
    }
    yield from (f"{label:<12}{text}" for label, text in rows.items() if text)
    yield from _reasons(facts["skipped"])
    yield from (f"{'warning':<12}{text}" for text in facts["warnings"])


def _modules(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{name} ({count} module{'s' * (count != 1)})" for name, count in counts.items())


def _ranks(counts: Mapping[int, int]) -> str:
    """A file that was resized to a share has a rank for nearly every layer."""
    return _modules(
        counts if len(counts) <= _RANKS_SHOWN else {f"{min(counts)} to {max(counts)}": sum(counts.values())}
    )


def _hosted(layers: list[dict[str, Any]]) -> str:
    ways = Counter(f"{layer['route']}, {'exact' if layer['exact'] else 'compressed'}" for layer in layers)
    listed = "; ".join(f"{count} {way}" for way, count in ways.most_common())
    return f"{len(layers)} layers ({listed}), {sum(layer['bytes'] for layer in layers) / 1e6:.1f} MB"


def _reasons(skipped: list[dict[str, str]]) -> Iterator[str]:
    counts = Counter(each["reason"] for each in skipped)
    examples = {each["reason"]: each["key"] for each in reversed(skipped)}
    for reason, count in counts.most_common(_REASONS_SHOWN):
        yield f"{count:>10}  {reason}, such as {examples[reason]}"
    if len(counts) > _REASONS_SHOWN:
        yield f"{'':<12}and {len(counts) - _REASONS_SHOWN} more reasons; --json lists them"
