"""An adapter as a source of a conversion, and what of its header the written file inherits."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence

from loragraft.adapters import resolve
from loragraft.adapters.trigger_words import trigger_words
from loragraft.convert.changes import Order
from loragraft.convert.conversion import CalibratedModel, Converter
from loragraft.convert.lora_file import LoraWriter
from loragraft.deltas import Component, Delta, Site
from loragraft.files.header import read_header
from loragraft.hosting.origin import origin_warnings
from loragraft.hosting.request import RequestedAdapter
from loragraft.report import Report

_INHERITED = (
    *("ss_tag_frequency", "ss_dataset_dirs", "ss_base_model_version", "ss_v2", "ss_clip_skip"),
    *(f"modelspec.{name}" for name in ("title", "author", "description", "license", "tags", "usage_hint", "thumbnail")),
)
"""What WebUIs show of a LoRA, and that stays true of it at another rank."""


class AdapterSource:
    """One adapter of a request, at its strengths: a `ChangeSource`. Its file is read anew."""

    def __init__(self, entry: RequestedAdapter, components: Mapping[str, Component]) -> None:
        self.entry, self.name, self.max_rank = entry, entry.path.name, entry.use.max_rank
        self.adapter = resolve(entry.source, components, entry.use.component)
        names = tuple((component.name, name) for component in components.values() for name in component.sites)
        self._strengths = dict(zip(names, entry.strengths(names), strict=True))

    def site_groups(self) -> Iterator[Collection[Site]]:
        return ([span.site for span in target.spans] for _, target in self.adapter.targets())

    def deltas(self, order: Order) -> Iterator[tuple[Site, Delta]]:
        for site, delta in self.adapter.deltas(self.max_rank, order):
            strength = self._strengths[site.component, site.name]
            if strength:
                bias = None if delta.bias is None else strength * delta.bias.float().cpu()
                yield site, Delta(tuple(term.scaled(strength).to("cpu") for term in delta.terms), bias)


def finish_with_notes(
    converter: Converter, file: LoraWriter, sources: Sequence[AdapterSource], loaded: CalibratedModel | None
) -> Report:
    """Write the file, with what reading the adapters found and what their headers say."""
    for source in sources:
        adapter = source.adapter
        file.skipped += [(key, f"{reason} ({source.name})") for key, reason in adapter.skipped]
        warnings = [*adapter.warnings, *(origin_warnings(adapter.metadata, loaded.model) if loaded else ())]
        file.warnings += [f"{source.name!r}: {warning}" for warning in warnings]
    listed = [{"name": source.name, "strength": float(source.entry.use.strength)} for source in sources]
    size = sum(entry.size for source in sources for entry in read_header(source.entry.source).entries)
    return converter.finish({"sources": json.dumps(listed)}, _inherited(sources), size)


def _inherited(sources: Sequence[AdapterSource]) -> dict[str, str]:
    headers = [source.adapter.metadata for source in sources]
    fields = {name: headers[0][name] for name in _INHERITED if name in headers[0] and len(headers) == 1}
    wanted = (source.adapter.metadata for source in sources if source.entry.use.strength > 0)
    words = list(dict.fromkeys(word for header in wanted for word in trigger_words(header)))
    if words:
        fields["modelspec.trigger_phrase"] = ", ".join(words)
    return fields
