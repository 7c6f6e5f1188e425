"""The WebUI's current model and our graft on it. Both are held weakly: the WebUI swaps parts without telling."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loragraft.settings import Settings
from modules import devices, sd_models, shared

if TYPE_CHECKING:
    from loragraft.graft import Graft
    from loragraft.layers.discovery import Model

ACCESSORIES = ("controlnet", "adapter", "image_encoder", "safety_checker", "vae")
"""Components that the WebUI adds, swaps and drops between images, and never adapts."""


def pipeline() -> Any:
    """None if nothing is loaded. Merely reading `shared.sd_model` would load the checkpoint."""
    return getattr(shared.sd_model, "pipe", shared.sd_model) if shared.sd_loaded else None


class Components:
    """A pipeline's lasting parts. The pipeline itself is rebuilt whenever the task changes."""

    def __init__(self, pipe: Any) -> None:
        vars(self).update({name: part for name, part in vars(pipe).items() if name not in ACCESSORIES})


class Session:
    """`attach`, `survey` and `release` touch the model, so they are called under the WebUI's queue lock."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._graft: weakref.ref[Graft] | None = None

    @property
    def model(self) -> Model | None:
        """As last surveyed, if it is still loaded."""
        model = self._model
        return model if model is not None and shared.sd_loaded and model.denoisers[0] in model.roots else None

    @property
    def graft(self) -> Graft | None:
        return self._graft() if self._graft is not None and self.model is not None else None

    @property
    def quantized(self) -> bool:
        return (model := self.model) is not None and any(layer.quantized for layer in model.layers)

    @property
    def calibration_id(self) -> str | None:
        return None if (graft := self.graft) is None else graft.calibrator.status().id

    def census(self) -> list[dict[str, Any]]:
        layers = model.layers if (model := self.model) is not None else []
        counts = Counter((layer.component, layer.kind) for layer in layers if layer.quantized or len(layer.shape) > 1)
        return [{"component": component, "kind": kind, "count": count} for (component, kind), count in counts.items()]

    def survey(self) -> None:
        """Notice a model, a denoiser or a text encoder that was replaced."""
        from loragraft.layers.discovery import Model, components_of  # late, to keep the WebUI's start short

        pipe = pipeline()
        try:
            roots = components_of(Components(pipe))
        except TypeError:  # nothing is loaded, or it is not made of torch modules (ONNX, a cloud service)
            self.release()
            self._model = None
            return
        if self._model is None or not self._model.describes(roots):
            self.release()
            self._model = Model(roots, type(pipe).__name__, devices.device)

    def attach(self, settings: Settings) -> Graft:
        """The graft on the surveyed model, made on first use."""
        from loragraft.graft import Graft

        if (graft := self.graft) is None:
            graft = Graft(Components(pipeline()), settings, devices.device)
            self._graft = weakref.ref(graft)
        graft.settings = settings
        graft.model.pipeline = type(pipeline()).__name__
        return graft

    @contextmanager
    def borrowed(self, settings: Settings) -> Iterator[Graft]:
        """A graft to look through, which stays only if it was there before."""
        attached = self.graft is not None
        try:
            yield self.attach(settings if attached else replace(settings, capture=False))
        finally:
            if not attached:
                self.release()

    def release_on_unload(self) -> None:
        """An unloaded pipeline lingers on the `meta` device, and would keep our adapters in GPU memory."""
        unload = sd_models.unload_model_weights

        @functools.wraps(unload)
        def release_and_unload(op: str = "model", *args: Any, **kwargs: Any) -> Any:
            if op != "refiner":
                self.release()
            return unload(op, *args, **kwargs)

        sd_models.unload_model_weights = release_and_unload

    def release(self) -> None:
        graft = None if self._graft is None else self._graft()
        self._graft = None
        if graft is not None:
            graft.detach()
