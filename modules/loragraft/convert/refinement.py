"""Calibrating with a draft of the output on. An adapter changes what layers are fed, and the file should suit that."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path

from loragraft.calibration import Calibrator
from loragraft.convert.conversion import CalibratedModel, Conversion, Output
from loragraft.convert.lora_file import checked_output
from loragraft.errors import AdapterError
from loragraft.host import EXPERTS, has_two_experts
from loragraft.report import Progress
from loragraft.settings import Settings, Use


def refined(
    loaded: CalibratedModel,
    conversion: Conversion,
    output: Output,
    hosting: Callable[[Path, Use], AbstractContextManager[None]],
    run: Callable[[], object],
    progress: Progress | None,
) -> CalibratedModel:
    """`loaded`, with the statistics that `run` gives while `hosting` has the draft on. They are not stored."""
    if loaded.kind == "off":
        raise ValueError('refining is calibrating, so calibration can\'t be "off"')
    checked_output(output.path, output.overwrite)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.safetensors")
        report = conversion(replace(output, path=draft), loaded, progress)
        if all(layer.exact for layer in report.layers):
            return loaded
        experts = [name for name in EXPERTS if name in report.adapters[0].components]
        chooses = has_two_experts(loaded.model.components) and len(experts) == 1
        settings = Settings(calibration=loaded.kind, capture=False, data_dir=folder)
        with (
            hosting(draft, Use(component=experts[0] if chooses else None)),
            closing(Calibrator(loaded.model, settings)) as calibrator,
        ):
            with calibrator.calibrating():
                run()
            found = calibrator.current()
    if found is None:
        raise AdapterError(
            f"{output.path}: the denoiser did not run on any finite input, so there is nothing to refine"
        )
    earlier = {} if loaded.calibration is None else loaded.calibration.statistics  # a cached prompt runs no encoder
    return replace(loaded, calibration=replace(found, statistics={**earlier, **found.statistics}))
