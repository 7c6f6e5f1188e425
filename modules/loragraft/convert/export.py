"""Any adapter or stack as one plain LoRA, for a loaded model and in its dtype."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from loragraft.calibration import Calibration
from loragraft.convert.adapter_source import AdapterSource, finish_with_notes
from loragraft.convert.conversion import CalibratedModel, Converter, Output
from loragraft.convert.lora_file import LoraWriter, full_name
from loragraft.convert.readers import reader_for
from loragraft.errors import AdapterError
from loragraft.hosting.request import RequestedAdapter
from loragraft.layers.discovery import Model
from loragraft.report import Progress, Report
from loragraft.settings import Settings


def export(
    model: Model,
    request: Sequence[RequestedAdapter],
    calibration: Calibration | None,
    settings: Settings,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    rank: int | None = None,
    progress: Progress | None = None,
    reader: str | None = None,
) -> Report:
    """Write a request as one file, at `rank` or else the settings' rank. It need not be applied to the model."""
    output = Output(path, rank, reader=reader, overwrite=overwrite)
    loaded = CalibratedModel(model, calibration, settings.calibration)
    exactly = settings.mode == "exact" and rank is None
    return export_request(request, replace(output, rank=rank or settings.rank), loaded, progress, exactly)


def export_request(
    request: Sequence[RequestedAdapter],
    output: Output,
    loaded: CalibratedModel | None,
    progress: Progress | None = None,
    exactly: bool = False,
) -> Report:
    """The adapters' files are read anew, so nothing is compressed twice. With `exactly`, nothing is at all."""
    assert loaded is not None
    if not request:
        raise AdapterError(f"{output.path}: there is nothing to export; apply an adapter first")
    if output.rank is None and output.keep is None:
        output = replace(output, rank=Settings.rank)
    components = loaded.model.components
    file = LoraWriter(output.path, "export", components, reader_for(output.reader, components), output.overwrite)

    def advance(done: int, total: int) -> None:
        if exactly and file.layers and not file.layers[-1].exact:
            raise AdapterError(
                f"{file.path}: {full_name(file.layers[-1].site)} needs more than rank {output.rank}, "
                'and mode="exact" never compresses; name a rank to export at'
            )
        if progress is not None:
            progress(done, total)

    sources = [AdapterSource(entry, components) for entry in request]
    converter = Converter(file, output, loaded, advance)
    converter.add(sources)
    return finish_with_notes(converter, file, sources, loaded)
