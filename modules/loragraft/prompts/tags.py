"""From `<lora:...>` tags to uses of adapters. The grammar is the WebUI's: its own parser reads each tag."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from loragraft.errors import AdapterError
from loragraft.prompts.blocks import Blocks, Presets
from loragraft.settings import Use, is_text_encoder

Parser = Callable[[Any, int, int], Sequence[Any]]
"""The WebUI's reading of one tag at one step of so many: lists of names, te and unet strengths, ranks, targets."""

KEYS = ("te", "unet", "in", "mid", "out", "dyn", "module", "lbw")
EXPERTS = {"high": "transformer", "low": "transformer_2"}


@dataclass(frozen=True)
class Context:
    """What a tag's meaning depends on, besides its text."""

    parse: Parser
    steps: int
    components: Collection[str]
    blocks: Blocks
    presets: Presets = field(default_factory=dict)
    has_experts: bool = False
    text_encoders: bool = True


class Tag:
    """One tag, checked. It is `idle` if it changes nothing at any step.

    Raises AdapterError for a value that makes no sense; what is merely ignored goes into `warnings`.
    """

    def __init__(self, params: Any, context: Context) -> None:
        self._params, self._context = params, context
        self.text = f"<lora:{':'.join(params.items)}>"
        self.scheduled = any("@" in item for item in params.items[1:])
        self.warnings: list[str] = []
        steps = range(max(context.steps, 1) if self.scheduled else 1)
        self.peak = max(steps, key=lambda step: sum(map(abs, self._strengths(step, context.steps))))
        self.name: str = params.positional[0]
        names, _, _, ranks, targets = self._read(self.peak, context.steps)[:5]
        self.idle = not names
        self._max_rank = ranks[0] if names else None
        self._component = self._target(targets[0]) if names else None
        self._vector = self._block_weights()
        self._note_the_ignored()

    def use(self, step: int | None = None, steps: int | None = None) -> Use:
        """At one step of a pass; by default at its strongest."""
        context = self._context
        by_side = self._strengths(self.peak if step is None else step, steps or context.steps)[1:]
        # The prompt is encoded before the first step.
        text_encoder = self._strengths(0, context.steps)[0] if context.text_encoders else 0.0
        if self._component is not None and is_text_encoder(self._component):
            return Use(0.0, text_encoder, max_rank=self._max_rank)
        if self._vector is None and len(set(by_side)) == 1:
            return Use(by_side[0], text_encoder, None, self._component, self._max_rank)
        vector = self._vector or [1.0] * (1 + len(context.blocks.sides))
        if context.blocks.is_unet:
            text_encoder *= vector[0]
        return Use(1.0, text_encoder, context.blocks.strengths(by_side, vector), self._component, self._max_rank)

    def _read(self, step: int, steps: int) -> Sequence[Any]:
        try:
            return self._context.parse(self._params, step, max(steps, 3))  # it divides by `steps - 2`
        except (ValueError, IndexError, TypeError) as error:
            raise AdapterError(f"{self.text} cannot be read: {error}") from error

    def _strengths(self, step: int, steps: int) -> list[float]:
        """For the text encoders, then for the denoiser's input, middle and output sides."""
        names, text_encoder, by_side = self._read(step, steps)[:3]
        values = [text_encoder[0], *by_side[0]] if names else [0.0] * 4
        for value in values:
            if isinstance(value, str) or not math.isfinite(value):
                raise AdapterError(f"{self.text}: a strength must be a finite number, not '{value}'")
        return [float(value) for value in values]

    def _target(self, implied: Sequence[str]) -> str | None:
        """`module=` comes first, then `high` or `low`, then what the file's name implies."""
        components = self._context.components
        if (module := self._params.named.get("module", "").lower()) != "":
            if module not in components:
                raise AdapterError(f"{self.text}: the model has no '{module}', only {', '.join(components)}")
            return module
        said = [EXPERTS[word] for word in map(str.lower, self._params.positional[1:]) if word in EXPERTS]
        expert = next(iter([*said, *implied]), None)
        if not self._context.has_experts:  # so that `my_lowpoly` is just a name
            if said:
                self.warnings.append(f"{self.text}: high and low are ignored, as the model has one denoiser")
            return None
        if expert is not None and expert not in components:
            self.idle = True
            self.warnings.append(f"{self.text} is left out: it is for {expert}, which is not loaded")
        return expert or default_expert(components)

    def _block_weights(self) -> list[float] | None:
        text, blocks = self._params.named.get("lbw"), self._context.blocks
        vector = None if text is None else blocks.vector(text, self._context.presets)
        if text is not None and vector is None:
            size = 1 + len(blocks.sides)
            self.warnings.append(f"{self.text}: lbw is ignored; give a preset's name, or 1 or {size} numbers")
        return vector

    def _note_the_ignored(self) -> None:
        named, words = self._params.named, self._params.positional[1:]
        if words and ("@" in words[0] or _is_number(words[0])):
            words = words[1:]
        ignored = [word for word in words if word and word.lower() not in EXPERTS]
        ignored += [f"{key}=" for key in named if key not in KEYS]
        if ignored:
            self.warnings.append(f"{self.text}: ignored {', '.join(ignored)}")
        if self.idle and "te" in named and "unet" not in named and not any(self._strengths(0, self._context.steps)):
            self.warnings.append(f"{self.text} does nothing: te= sets the denoiser too, unless unet= is given")


def default_expert(components: Collection[str]) -> str | None:
    """As in SD.Next, a file goes to the first of two denoisers unless its tag says otherwise."""
    return EXPERTS["high"] if all(name in components for name in EXPERTS.values()) else None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
