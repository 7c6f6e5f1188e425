"""A prompt's tags, joined to the WebUI's files, settings and sampling steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.session import pipeline
from loragraft.prompts.request import TagContext, TagRequest
from loragraft.prompts.tags import parse_tag
from loragraft.settings import Use
from modules import shared

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model


class Request(TagRequest):
    """The tags of one SD.Next pass, for the `lora` network. `files` are the WebUI's records of their adapters."""

    def __init__(self, p: Any, params_list: Sequence[Any], model: Model, text_encoders: bool) -> None:
        from modules.merging import merge_presets

        self.text_encoders = text_encoders
        default_strength = shared.opts.extra_networks_default_multiplier
        tags = [parse_tag(params.items, default_strength) for params in params_list]
        steps = (p.hr_second_pass_steps if getattr(p, "is_hr_pass", False) else 0) or p.steps
        presets = {**merge_presets.BLOCK_WEIGHTS_PRESETS, **merge_presets.SDXL_BLOCK_WEIGHTS_PRESETS}
        context = replace(TagContext.of(model, pipeline(), steps), presets=presets, text_encoders=text_encoders)
        super().__init__(tags, context, self._find)

    def follow_schedules(self, model: Model, adjust: Callable[[dict[str, Use]], object]) -> list[Any]:
        """Hook the denoisers to set the strengths before each step, which the WebUI doesn't. Returns the handles."""
        # The pipeline's attribute: if the denoiser is compiled, that is the wrapper, whose hooks do run.
        denoisers = (getattr(pipeline(), name) for name in model.denoisers)
        return self.hook_schedules(denoisers, _progress, adjust)

    def _find(self, names: list[str]) -> list[str]:
        self.files = builtin.files(names)
        for name, file in zip(names, self.files, strict=True):
            if file is None:
                raise AdapterError(f"there is no adapter named '{name}' in the Lora folder")
        return [file.filename for file in self.files]


def _progress() -> tuple[int, int | None]:
    return shared.state.sampling_step, getattr(pipeline(), "_num_timesteps", None)
