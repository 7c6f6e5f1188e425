"""The WebUI's current model and our graft on it. Both are held weakly: the WebUI swaps parts without telling."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loragraft.host import Host, components_of
from loragraft.settings import Settings
from modules import devices, sd_models, shared

if TYPE_CHECKING:
    from loragraft.graft import ShellGraft
    from loragraft.layers.discovery import Model

IGNORED_COMPONENTS = ("controlnet", "adapter", "image_encoder", "safety_checker", "vae")
"""Components that the WebUI adds, swaps and drops between images, and never adapts."""


def pipeline() -> Any:
    """None if nothing is loaded. Merely reading `shared.sd_model` would load the checkpoint."""
    return getattr(shared.sd_model, "pipe", shared.sd_model) if shared.sd_loaded else None


class SDNextHost(Host):
    """The loaded model as the library sees it: the pipeline's lasting components, on the WebUI's device."""

    def __init__(self) -> None:
        super().__init__(components_of(pipeline(), IGNORED_COMPONENTS), devices.device)

    @property
    def pipeline_name(self) -> str:
        """Asked anew each time: the WebUI builds another pipeline around the components whenever the task changes."""
        return type(pipeline()).__name__


class Session:
    """The loaded model's layers and its graft, shared by the `lora` network, the jobs and the status.

    `attach`, `refresh` and `detach` touch the model, so they are called under the WebUI's queue lock.
    """

    def __init__(self) -> None:
        self._model: Model | None = None
        self._graft: weakref.ref[ShellGraft] | None = None

    @property
    def model(self) -> Model | None:
        """As `refresh` last found it, if it is still loaded."""
        model = self._model
        return model if model is not None and shared.sd_loaded and model.denoisers[0] in model.roots else None

    def require_model(self) -> Model:
        model = self.model
        if model is None:
            raise RuntimeError("the model was unloaded meanwhile: load one, and try again")
        return model

    @property
    def graft(self) -> ShellGraft | None:
        return self._graft() if self._graft is not None and self.model is not None else None

    @property
    def quantized(self) -> bool:
        return (model := self.model) is not None and any(layer.quantized for layer in model.layers)

    @property
    def calibration_id(self) -> str | None:
        return None if (graft := self.graft) is None else graft.calibration_status().id

    def layer_counts(self) -> list[dict[str, Any]]:
        layers = model.layers if (model := self.model) is not None else []
        counts = Counter((layer.component, layer.kind) for layer in layers if layer.quantized or len(layer.shape) > 1)
        return [{"component": component, "kind": kind, "count": count} for (component, kind), count in counts.items()]

    def refresh(self) -> None:
        """Notice a model, a denoiser or a text encoder that was replaced."""
        from loragraft.layers.discovery import Model  # late, to keep the WebUI's start short

        try:
            host = SDNextHost()
        except TypeError:  # nothing is loaded, or it is not made of torch modules (ONNX, a cloud service)
            self.detach()
            self._model = None
            return
        roots = host.components()
        if self._model is None or not self._model.describes(roots):
            self.detach()
            self._model = Model(roots, host)

    def attach(self, settings: Settings) -> ShellGraft:
        """The graft on the loaded model, made on first use."""
        from loragraft.graft import ShellGraft

        if (graft := self.graft) is None:
            graft = ShellGraft(SDNextHost(), settings)
            self._graft = weakref.ref(graft)
        graft.settings = settings
        return graft

    @contextmanager
    def temporary_graft(self, settings: Settings) -> Iterator[ShellGraft]:
        """A graft to inspect a file with. One that is made for this captures nothing, and is detached afterwards."""
        attached = self.graft is not None
        try:
            yield self.attach(settings if attached else replace(settings, capture=False))
        finally:
            if not attached:
                self.detach()

    def detach_on_unload(self) -> None:
        """An unloaded pipeline lingers on the `meta` device, and would keep our adapters in GPU memory."""
        unload = sd_models.unload_model_weights

        @functools.wraps(unload)
        def detach_and_unload(op: str = "model", *args: Any, **kwargs: Any) -> Any:
            if op != "refiner":
                self.detach()
            return unload(op, *args, **kwargs)

        sd_models.unload_model_weights = detach_and_unload

    def detach(self) -> None:
        graft = None if self._graft is None else self._graft()
        self._graft = None
        if graft is not None:
            graft.detach()
