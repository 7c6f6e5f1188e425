"""Resizing and merging adapter files, with a model or without one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from loragraft.adapters import dialects
from loragraft.adapters.architectures.table import flatten
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.keys import KeyGroup
from loragraft.convert.adapter_source import AdapterSource, finish_with_notes
from loragraft.convert.conversion import CalibratedModel, Converter, Output
from loragraft.convert.file_model import components_from, usual_dtype
from loragraft.convert.lora_file import LoraWriter, checked_output
from loragraft.convert.naming import diffusers_paths
from loragraft.convert.readers import LoraReader, SameKeysReader, reader_for
from loragraft.deltas import Component
from loragraft.errors import AdapterError
from loragraft.hosting.request import RequestedAdapter, parse
from loragraft.report import Progress, Report
from loragraft.settings import Settings

_OWN_SPELLINGS = ("kohya", "OneTrainer", "LyCORIS", "ComfyUI")
"""The writers whose keys an output keeps. So it does those in the original code's names."""


def resize(
    adapter: str | os.PathLike[str] | RequestedAdapter,
    output: Output,
    loaded: CalibratedModel | None = None,
    progress: Progress | None = None,
    device: torch.device | None = None,
) -> Report:
    """Write an adapter as a LoRA of `output.rank`, or of the ranks that `output.keep` needs."""
    output.require_size()
    request = [adapter] if isinstance(adapter, RequestedAdapter) else parse({adapter: 1.0})
    return _write("resize", request, output, loaded, progress, device)


def merge(
    request: Sequence[RequestedAdapter],
    output: Output,
    loaded: CalibratedModel | None = None,
    progress: Progress | None = None,
    device: torch.device | None = None,
) -> Report:
    """Write the sum of adapters as one LoRA. Without a rank or a share to keep, it is exact up to the usual rank."""
    if not request:
        raise AdapterError(f"{output.path}: there is nothing to merge")
    if output.rank is None and output.keep is None:
        output = replace(output, rank=Settings.rank)
    return _write("merge", request, output, loaded, progress, device)


def _write(
    kind: str,
    request: Sequence[RequestedAdapter],
    output: Output,
    loaded: CalibratedModel | None,
    progress: Progress | None,
    device: torch.device | None,
) -> Report:
    checked_output(output.path, output.overwrite)
    files = [FileContents(entry.source) for entry in request]
    components = components_from(files) if loaded is None else loaded.model.components
    sources = [AdapterSource(entry, components) for entry in request]
    reader = _reader(output.reader, files, sources, components)
    file = LoraWriter(output.path, kind, components, reader, output.overwrite)
    dtype = output.dtype or usual_dtype([entry for each in files for entry in each.header.entries])
    converter = Converter(file, replace(output, dtype=dtype), loaded, progress, device)
    converter.add(sources)
    return finish_with_notes(converter, file, sources, loaded)


def _reader(
    name: str | None,
    files: Sequence[FileContents],
    sources: Sequence[AdapterSource],
    components: Mapping[str, Component],
) -> LoraReader:
    """Unless one is named, files of one dialect are written in it again, so that what read them reads the output."""
    writers = {parsed.writer for file in files for parsed in file.parsed_names.values()}
    namings = {_is_in_original_naming(file) for file in files if file.recognised}
    if name is not None or len(writers) > 1 or len(namings) > 1:
        return reader_for(name, components)
    groups = (group for file in files for group in file.groups)
    if writers.isdisjoint(_OWN_SPELLINGS) and not (namings == {True} and all(map(_has_plain_roles, groups))):
        return reader_for(None, components)
    peft_roles = any(".lora_A." in entry.key for file in files for entry in file.header.entries)
    return SameKeysReader([target for source in sources for target in source.adapter.targets()], peft_roles)


def _is_in_original_naming(file: FileContents) -> bool:
    assert file.recognised is not None
    paths = (parsed.path for parsed in file.parsed_names.values() if not dialects.is_text(parsed.component))
    return any(flatten(diffusers_paths(file.recognised[0], path)[0]) != flatten(path) for path in paths)


def _has_plain_roles(group: KeyGroup) -> bool:
    """XLabs and DiffSynth spell their factors in ways of their own, by which readers tell what the names mean."""
    return "down" not in group or group.roles["down"].key.endswith((".lora_A.weight", ".lora_down.weight"))
