"""A prompt's tags, joined to the WebUI's files and the loaded model."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.session import pipeline
from loragraft.prompts.blocks import Blocks
from loragraft.prompts.tags import Context, Tag
from loragraft.settings import Use
from modules import shared

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model


class Request:
    """The tags that do something, each with its file. It keeps nothing of the model."""

    def __init__(self, p: Any, params_list: Sequence[Any], model: Model, text_encoders: bool) -> None:
        self.text_encoders = text_encoders
        context = _context(p, model, text_encoders)
        tags = [Tag(params, context) for params in params_list]
        self.warnings = [warning for tag in tags for warning in tag.warnings]
        self.tags = [tag for tag in tags if not tag.idle]
        self.names = [tag.name for tag in self.tags]
        self.files = builtin.files(self.names)
        self.paths: list[str] = []
        for name, file in zip(self.names, self.files, strict=True):
            if file is None:
                raise AdapterError(f"there is no adapter named '{name}' in the Lora folder")
            self.paths.append(_spelled_anew(file.filename, self.paths))

    def uses(self, step: int | None = None, steps: int | None = None) -> dict[str, Use]:
        return {path: tag.use(step, steps) for path, tag in zip(self.paths, self.tags, strict=True)}

    def follow_schedules(self, model: Model, adjust: Callable[[dict[str, Use]], object]) -> list[Any]:
        """Hook the denoisers to set the strengths before each step, which the WebUI doesn't. Returns the handles."""
        if not any(tag.scheduled for tag in self.tags):
            return []

        @torch.compiler.disable
        def before_step(*_: object) -> None:
            adjust(self.uses(shared.state.sampling_step, getattr(pipeline(), "_num_timesteps", None)))

        # On the pipeline's attribute: if the denoiser is compiled, that is the wrapper, whose hooks do run.
        return [getattr(pipeline(), name).register_forward_pre_hook(before_step) for name in model.denoisers]


def _context(p: Any, model: Model, text_encoders: bool) -> Context:
    from modules.merging import merge_presets

    config = getattr(pipeline(), "config", None)
    return Context(
        parse=partial(builtin.parse, p),
        steps=(p.hr_second_pass_steps if getattr(p, "is_hr_pass", False) else 0) or p.steps,
        components=tuple(model.components),
        blocks=Blocks.of(model.components[model.denoisers[0]].sites),
        presets={**merge_presets.BLOCK_WEIGHTS_PRESETS, **merge_presets.SDXL_BLOCK_WEIGHTS_PRESETS},
        has_experts="transformer_2" in model.components or getattr(config, "boundary_ratio", None) is not None,
        text_encoders=text_encoders,
    )


def _spelled_anew(path: str, taken: Sequence[str]) -> str:
    """A request is keyed by path, yet a prompt may name one file twice, as for two experts."""
    while path in taken:
        folder, name = os.path.split(path)
        path = os.sep.join((folder, os.curdir, name))  # noqa: PTH118  (pathlib would drop the dot)
    return path
