"""Control LoRAs, which widen an input layer. The base weight has zero columns there, and is never touched."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Delta, Dense, Site, Term
from loragraft.errors import AdapterError
from loragraft.layers.discovery import Model
from loragraft.routes.branch import writable
from loragraft.routes.intercept import Interceptor, InterceptorMount, Stage
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Residence, Stack, StackLoader
from loragraft.routes.strengths import Strengths


def split(delta: Delta, site: Site, model: Model, label: str) -> tuple[Delta, tuple[Term, ...]]:
    """The part of a delta that fits its site, and its columns past the site's input."""
    width = site.size[1]
    wide = [term for term in delta.terms if term.shape[1] > width]
    if not wide:
        return delta, ()
    if site.op != "linear" or not model.host.feeds_control_channels:
        raise AdapterError(
            f"{label}: this control LoRA widens {site.name} from {width} to {wide[0].shape[1]} inputs, "
            f"which {model.host.pipeline_name or 'the model'} doesn't feed; load the model in a control pipeline"
        )
    narrow = tuple(term.select(cols=slice(width)) if term in wide else term for term in delta.terms)
    return Delta(narrow, delta.bias), tuple(term.select(cols=slice(width, None)) for term in wide)


def extra_stack(extras: Sequence[tuple[Term, int]], strengths: Strengths, residence: Residence) -> Stack:
    """The extra columns of all adapters on a layer, each padded to the widest. Input layers are small."""
    width = max(term.shape[1] for term, _ in extras)
    padded = [(Dense(functional.pad(term.dense(), (0, width - term.shape[1]))), slot) for term, slot in extras]
    return Stack([(Delta((term,)), slot) for term, slot in padded], strengths, residence)


class Widening(InterceptorMount):
    """The mount that lets a layer take a control LoRA's wider input. Pipelines see the new width in its config."""

    def __init__(self, layer: Layer, stack: Stack) -> None:
        self.narrow = layer.size[1]
        self.wide = self.narrow + stack.others[0].shape[1]
        loader = StackLoader(stack, layer.device, layer.dtype)
        super().__init__(layer.module, _WideInput(loader, self.narrow, self.wide))
        self._root = weakref.ref(layer.lineage[-1])

    def install(self) -> None:
        super().install()
        _set_width(self._module(), self._root(), self.narrow, self.wide)

    def remove(self) -> None:
        super().remove()
        _set_width(self._module(), self._root(), self.wide, self.narrow)


def _set_width(module: Any, root: Any, old: int, new: int) -> None:
    # Only the config's attribute changes, not its item: a model saved meanwhile has the width of its weights.
    for owner, name in ((module, "in_features"), (getattr(root, "config", None), "in_channels")):
        if getattr(owner, name, None) == old:
            vars(owner)[name] = new


class _WideInput(Interceptor):
    stage = Stage.RESHAPE  # outside capture, which knows the layer by its own width

    def __init__(self, loader: StackLoader, narrow: int, wide: int) -> None:
        self.loader, self.narrow, self.wide = loader, narrow, wide

    def leave_copy(self, module: Any, root: Any) -> None:
        _set_width(module, root, self.wide, self.narrow)

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if x.shape[-1] != self.wide:
            raise ValueError(f"a control LoRA is on, so the input needs {self.wide} channels, not {x.shape[-1]}")
        stack = self.loader.on(x.device, x.dtype)
        y = writable(call(x[..., : self.narrow].contiguous(), *args, **kwargs))
        for index, term in enumerate(stack.terms):
            y = y.addcmul_(term.product(x[..., self.narrow :]), stack.weights[index])
        return y
