"""The WebUI's current model and our graft on it. Both are held weakly: the WebUI swaps parts without telling."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loragraft.host import Host, components_of, denoisers_among
from loragraft.hosts.sdnext import budget, builtin
from loragraft.hosts.sdnext.options import ValidatedOptions
from loragraft.settings import Settings
from modules import call_queue, devices, sd_models, shared

if TYPE_CHECKING:
    from torch import nn

    from loragraft.graft import ShellGraft
    from loragraft.layers.discovery import Model

IGNORED_COMPONENTS = ("controlnet", "adapter", "image_encoder", "safety_checker", "vae")
"""Components that the WebUI adds, swaps and drops between images, and never adapts."""

_numbers: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()


def pipeline() -> Any:
    """None if nothing is loaded. Merely reading `shared.sd_model` would load the checkpoint."""
    model = sd_models.model_data.sd_model
    return getattr(model, "pipe", model)


@dataclass(frozen=True)
class LoadedModel:
    """Which model a result was made with. It keeps none alive, and one that is loaded again is another.

    number: its denoiser's, which no other gets.
    """

    name: str
    number: int

    @property
    def is_loaded(self) -> bool:
        return self == loaded_model()


def loaded_model() -> LoadedModel | None:
    """As the WebUI has it this moment. None too if it is not made of torch modules (ONNX, a cloud service)."""
    try:
        components = components_of(pipeline(), IGNORED_COMPONENTS)
    except TypeError:
        return None
    checkpoint = getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)
    name = shared.opts.sd_model_checkpoint if checkpoint is None else checkpoint.name
    return LoadedModel(name, _number_of(components[denoisers_among(components)[0]]))


def _number_of(denoiser: nn.Module) -> int:
    return _numbers.setdefault(denoiser, next(_counter))


@contextmanager
def queue_if_idle() -> Iterator[bool]:
    """Hold the WebUI's queue if nothing else does, for what must answer at once. Gives whether it is held."""
    idle = call_queue.queue_lock.acquire(blocking=False)
    try:
        yield idle
    finally:
        if idle:
            call_queue.queue_lock.release()


class SDNextHost(Host):
    """The loaded model as the library sees it: the pipeline's lasting components, on the WebUI's device."""

    def __init__(self) -> None:
        super().__init__(components_of(pipeline(), IGNORED_COMPONENTS), devices.device)

    @property
    def pipeline_name(self) -> str:
        """Asked anew each time: the WebUI builds another pipeline around the components whenever the task changes."""
        return type(pipeline()).__name__

    @property
    def checkpoint_name(self) -> str | None:
        model = loaded_model()
        return None if model is None else model.name

    def reserve(self, needs: Mapping[str, int]) -> None:
        budget.reserve(self.components(), needs)

    def checkpoint_files(self, component: str) -> Iterable[Path]:
        """Nunchaku downloads its FLUX into the hub's own cache, whatever folder SD.Next asks for, and keeps no path."""
        from huggingface_hub.constants import HF_HUB_CACHE

        return sorted(Path(HF_HUB_CACHE).glob("models--*nunchaku*/snapshots/*/*.safetensors"))


class Session:
    """The loaded model's layers and its graft, shared by the `lora` network, the jobs and the status.

    Its properties and `layer_counts` only read. The other methods are called under the WebUI's queue lock, except as
    the WebUI's API loads or unloads a model. So those that replace the model or the graft have a lock of their own.
    """

    def __init__(self) -> None:
        self._model: Model | None = None
        self._graft: weakref.ref[ShellGraft] | None = None
        self._lock = threading.RLock()

    @property
    def model(self) -> Model | None:
        """As `refresh` last found it, if it is still loaded."""
        model, loaded = self._model, loaded_model()
        if model is None or loaded is None:
            return None
        denoiser = model.roots.get(model.denoisers[0])
        return model if denoiser is not None and _number_of(denoiser) == loaded.number else None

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
        model = self.model
        return model is not None and any(layer.quantized for layer in model.layers)

    @property
    def denoiser_quantized(self) -> bool:
        """The WebUI can quantize a text encoder alone."""
        model = self.model
        return model is not None and any(each.quantized and each.component in model.denoisers for each in model.layers)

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

        with self._lock:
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

    def adopt_loaded_model(self, choices: ValidatedOptions) -> None:
        """Attach as soon as a model is loaded, so that its first generation already counts towards calibration."""
        self.refresh()
        self.catch_up(choices)

    def catch_up(self, choices: ValidatedOptions) -> None:
        """Follow the settings and a swapped denoiser between generations. A model still loading is left alone."""
        if self._model is not None and self.model is None:
            self.refresh()
        if not choices.enabled:
            return
        if self.graft is not None or (self.denoiser_quantized and not builtin.has_adapters()):
            self.attach(choices.settings).refresh_calibration()

    def attach(self, settings: Settings) -> ShellGraft:
        """The graft on the loaded model, made on first use."""
        from loragraft.graft import ShellGraft

        builtin.own_capture.pause()
        if not self.denoiser_quantized:  # capturing would slow a denoiser that loragraft seldom hosts on
            settings = replace(settings, capture=False)
        with self._lock:
            if (graft := self.graft) is None:
                graft = ShellGraft(SDNextHost(), settings)
                self._graft = weakref.ref(graft)
        graft.settings = settings
        return graft

    @contextmanager
    def temporary_graft(self, settings: Settings) -> Iterator[ShellGraft]:
        """A graft to inspect or convert with. One that is made for this captures nothing, and is detached after."""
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
                self._model = None
            return unload(op, *args, **kwargs)

        sd_models.unload_model_weights = detach_and_unload

    def detach(self) -> None:
        with self._lock:
            graft = None if self._graft is None else self._graft()
            self._graft = None
            if graft is not None:
                graft.detach()
