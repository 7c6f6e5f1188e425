"""Which of a model's components a key's prefix stands for."""

from collections.abc import Mapping
from pathlib import Path

from loragraft.adapters import dialects
from loragraft.adapters.layer_index import LayerIndex
from loragraft.deltas import Component
from loragraft.files.header import refusal
from loragraft.host import DENOISERS, EXPERTS, has_two_experts

_HIGH_NOISE, _LOW_NOISE = EXPERTS
_CONDITIONERS = ("text_conditioner", "llm_adapter")
_CLIP_LAYER = "encoder_layers_0_"
_T5_LAYER = "encoder_block_0_"


class Components:
    """A model's components, as the reader of one file searches them for each key's layer.

    chosen: the component that takes the denoiser's keys. prefixes: the components that the file's keys name.
    """

    def __init__(self, path: Path, components: Mapping[str, Component], chosen: str | None, prefixes: set[str]) -> None:
        self._path = path
        self.names = {name: LayerIndex(component) for name, component in components.items()}
        self._bare = self.names.get("") if len(self.names) == 1 else None
        if chosen is not None and chosen not in self.names and not self._bare:
            raise refusal(path, f"the model has no component {chosen!r}; it has {', '.join(self.names)}")
        self._chosen = chosen
        self._for_both_denoisers = has_two_experts(prefixes)
        self._known: dict[str, list[LayerIndex]] = {}
        self.prefixes = (*self.names, "transformer")

    @property
    def denoiser(self) -> LayerIndex | None:
        if self._bare:
            return self._bare
        named = [self._chosen, *DENOISERS, *(n for n in self.names if "transformer" in n or "unet" in n), "prior"]
        return next((self.names[name] for name in named if name in self.names), None)

    @property
    def undecided(self) -> bool:
        """Wan 2.2's two denoisers have the same layers, and an adapter is trained for one of them."""
        return self._chosen is None and has_two_experts(self.names)

    def candidates(self, component: str) -> list[LayerIndex]:
        """Where to look for a key with this prefix, best first."""
        if component not in self._known:
            self._known[component] = [names for names in self._search(component) if names]
        return self._known[component]

    def require_choice(self, component: str, found_in: LayerIndex) -> None:
        if self.undecided and component not in self.names and found_in is self.denoiser:
            raise refusal(
                self._path,
                "this model has two denoisers, and the keys do not say which is meant; choose the component "
                f"{_HIGH_NOISE!r} (high noise) or {_LOW_NOISE!r} (low noise)",
            )

    def _search(self, component: str) -> list[LayerIndex | None]:
        if self._bare:
            is_denoiser = dialects.is_text(component) and self._bare.recognised
            return [] if is_denoiser else [self._bare]
        if dialects.is_text(component):
            return [*self._encoders(component)]
        if component == dialects.CONDITIONER:
            return [self.names.get(name) for name in _CONDITIONERS]
        if component == dialects.ANY:
            others = [names for name, names in self.names.items() if name not in DENOISERS]
            return [self.denoiser, *(names for names in others if names is not self.denoiser)]
        if component == dialects.DENOISER:  # LTX-2's connectors are originally a part of its denoiser
            return [self.denoiser, self.names.get("connectors")]
        if component in DENOISERS and self._for_both_denoisers:
            return [self.names.get(component)] if self._chosen in (None, component) else []
        if component in self.names and not (component in DENOISERS and self._chosen):
            return [self.names[component]]
        return [] if component == _LOW_NOISE and not self._chosen else [self.denoiser]

    def _encoders(self, component: str) -> list[LayerIndex]:
        if component in self.names:
            return [self.names[component]]
        encoders = [names for name, names in sorted(self.names.items()) if dialects.is_text(name)]
        clips = [names for names in encoders if names.has_layer_like(_CLIP_LAYER)]
        if component == dialects.CLIP_L:
            return clips[:1]
        if component == dialects.CLIP_G:
            return clips[1:2] or [names for names in clips if names.name != "text_encoder"]
        if component == dialects.LANGUAGE_MODEL:
            return encoders
        if component == "text_encoder":
            return encoders if len(encoders) == 1 else []
        # kohya numbers T5 as the third encoder even where a pipeline has fewer.
        return [names for names in encoders if names.has_layer_like(_T5_LAYER)]
