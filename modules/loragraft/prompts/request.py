"""From a prompt's tags to a request for one model, at each sampling step."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from loragraft.errors import AdapterError
from loragraft.host import EXPERTS, is_text_encoder
from loragraft.prompts.blocks import Blocks, Presets
from loragraft.prompts.tags import EXPERT_WORDS, SYNTAX, Tag
from loragraft.settings import Use

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model


@dataclass(frozen=True)
class TagContext:
    """What a tag's meaning depends on besides its text. The shell fills it in.

    steps: how many sampling steps the pass has.
    components: the names of the loaded components.
    blocks: the denoiser's blocks.
    presets: the host's named block weights, for `lbw=`.
    experts: the components that `high` and `low` mean, loaded or not. Empty for a model with one denoiser.
    text_encoders: whether tags reach the text encoders.
    """

    steps: int
    components: Collection[str]
    blocks: Blocks
    presets: Presets = field(default_factory=dict)
    experts: Mapping[str, str] = field(default_factory=dict)
    text_encoders: bool = True

    @classmethod
    def of(cls, model: Model, pipeline: Any, steps: int) -> TagContext:
        """With all that the model itself tells. A host replaces `presets` and `text_encoders`."""
        # A pipeline that switches between experts has a boundary, even if only one of them is loaded.
        boundary = getattr(getattr(pipeline, "config", None), "boundary_ratio", None)
        experts = dict(zip(EXPERT_WORDS, EXPERTS, strict=True))
        has_experts = experts["low"] in model.components or boundary is not None
        blocks = Blocks.of(model.components[model.denoisers[0]].sites)
        return cls(steps, tuple(model.components), blocks, experts=experts if has_experts else {})


class ResolvedTag:
    """A tag checked against one model, which gives `TagRequest` the adapter's `Use` at any step.

    It is `idle` if it changes nothing at any step. A value that makes no sense raises AdapterError; what is
    merely ignored goes into `warnings`.
    """

    def __init__(self, tag: Tag, context: TagContext) -> None:
        self.tag, self._context = tag, context
        self.warnings: list[str] = []
        steps = range(max(context.steps, 1) if tag.is_scheduled else 1)
        totals = [sum(map(abs, self._strengths(step, context.steps))) for step in steps]
        self._strongest_step = totals.index(max(totals))
        self.idle = not any(totals)
        if not self.idle and tag.max_rank is not None and tag.max_rank < 1:
            raise AdapterError(f"{tag.text}: dyn= keeps that many ranks, so give 1 or more, or leave it out")
        self._component = None if self.idle else self._target()
        self._vector = self._block_weights()
        if tag.ignored:
            self.warnings.append(f"{tag.text}: ignored {', '.join(tag.ignored)}; {SYNTAX}")
        if not any(totals) and "te" in tag.keys and "unet" not in tag.keys:
            self.warnings.append(f"{tag.text} does nothing: te= sets the denoiser too, unless unet= is given")

    def use(self, step: int | None = None, steps: int | None = None) -> Use:
        """At one step of a pass; by default at its strongest."""
        context, max_rank = self._context, self.tag.max_rank
        by_side = self._strengths(self._strongest_step if step is None else step, steps or context.steps)[1:]
        # The prompt is encoded before the first step.
        text_encoder = self.tag.text_encoder.at(0, context.steps) if context.text_encoders else 0.0
        if self._component is not None and is_text_encoder(self._component):
            return Use(0.0, text_encoder, max_rank=max_rank)
        if self._vector is None and len(set(by_side)) == 1:
            return Use(by_side[0], text_encoder, None, self._component, max_rank)
        vector = self._vector or [1.0] * (1 + len(context.blocks.sides))
        if context.blocks.is_unet:  # a UNet's first block weight, BASE, is also the text encoders'
            text_encoder *= vector[0]
        return Use(1.0, text_encoder, context.blocks.strengths(by_side, vector), self._component, max_rank)

    def _strengths(self, step: int, steps: int) -> list[float]:
        """For the text encoders, then for the denoiser's input, middle and output sides."""
        values = [schedule.at(step, steps) for schedule in (self.tag.text_encoder, *self.tag.sides)]
        for value in values:
            if not math.isfinite(value):
                raise AdapterError(f"{self.tag.text}: a strength must be a finite number, not '{value}'")
        return values

    def _target(self) -> str | None:
        """`module=` comes first, then `high` or `low`, then the file's name, then the first loaded expert."""
        tag, components, experts = self.tag, self._context.components, self._context.experts
        if tag.module is not None:
            if tag.module not in components:
                raise AdapterError(f"{tag.text}: the model has no '{tag.module}', only {', '.join(components)}")
            return tag.module
        if not experts:  # so that `my_lowpoly` is just a name
            if tag.expert is not None:
                self.warnings.append(f"{tag.text}: high and low are ignored, as the model has one denoiser")
            return None
        word = tag.expert or tag.expert_in_name
        if word is None:
            return next((name for name in experts.values() if name in components), None)
        if experts[word] not in components:
            self.idle = True
            self.warnings.append(f"{tag.text} is left out: it is for {experts[word]}, which is not loaded")
        return experts[word]

    def _block_weights(self) -> list[float] | None:
        if self.tag.block_weights is None:
            return None
        blocks = self._context.blocks
        vector = blocks.vector(self.tag.block_weights, self._context.presets)
        if vector is None:
            size = 1 + len(blocks.sides)
            self.warnings.append(f"{self.tag.text}: lbw is ignored; give a preset's name, or 1 or {size} numbers")
        return vector


class TagRequest:
    """A prompt's tags joined to their files: what every shell passes to `Graft.apply`. It keeps nothing of the model.

    `find` gives the files of some names, in their order. It is asked only about tags that do something.
    """

    def __init__(
        self, tags: Sequence[Tag], context: TagContext, find: Callable[[list[str]], Sequence[str | os.PathLike[str]]]
    ) -> None:
        resolved = [ResolvedTag(tag, context) for tag in tags]
        self.warnings = [warning for each in resolved for warning in each.warnings]
        self._active = [each for each in resolved if not each.idle]
        self.is_scheduled = any(each.tag.is_scheduled for each in self._active)
        self.names = [each.tag.name for each in self._active]
        self.paths: list[str] = []
        for path in find(self.names):
            self.paths.append(unique_spelling(os.fspath(path), self.paths))

    def uses(self, step: int | None = None, steps: int | None = None) -> dict[str, Use]:
        """At one step of a pass; by default each tag at its strongest."""
        return {path: each.use(step, steps) for path, each in zip(self.paths, self._active, strict=True)}

    def hook_schedules(
        self,
        denoisers: Iterable[nn.Module],
        progress: Callable[[], tuple[int, int | None]],
        adjust: Callable[[dict[str, Use]], object],
    ) -> list[RemovableHandle]:
        """Pass the step's strengths to `adjust` before each forward. The caller removes the returned hooks.

        `progress` gives the current step, counted from 0, and the number of steps if the sampler knows it.
        """
        if not self.is_scheduled:
            return []

        @torch.compiler.disable
        def before_step(*_: object) -> None:
            adjust(self.uses(*progress()))

        return [denoiser.register_forward_pre_hook(before_step) for denoiser in denoisers]


def unique_spelling(path: str, taken: Sequence[str]) -> str:
    """A request is keyed by path, yet a prompt may name one file twice, as for two experts."""
    while path in taken:
        folder, name = os.path.split(path)
        path = os.sep.join((folder or os.curdir, os.curdir, name))  # noqa: PTH118  (pathlib would drop the dot)
    return path
