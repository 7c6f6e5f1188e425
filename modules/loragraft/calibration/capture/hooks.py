"""Showing a module's input to a capture, eagerly or from inside a compiled graph, and changing nothing.

A compiled graph can't call our Python, so it calls one custom operator with the hook's handle. Handles are tensors, so
that blocks which share a graph still do; and the operator claims to write to its handle, so it isn't optimised away.
"""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.routes.base import Mount
from loragraft.routes.graph_fetch import OPERATOR_TAGS
from loragraft.routes.intercept import Interceptor, InterceptorMount, Stage

Pick = Callable[[tuple[Any, ...], dict[str, Any]], Any]
OnInput = Callable[[Tensor, bool], None]
"""Takes the input, and whether it comes from a compiled graph."""

_hooks: weakref.WeakValueDictionary[int, InputHook] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("loragraft", "FRAGMENT")


def _from_graph(x: Tensor, handle: Tensor) -> None:
    hook = _hooks.get(int(handle))
    if hook is not None:
        hook.on_input(x, True)


_library.define("capture_input(Tensor x, Tensor(a!) handle) -> ()", tags=OPERATOR_TAGS)
_library.impl("capture_input", _from_graph, "CompositeExplicitAutograd")
torch.library.register_fake("loragraft::capture_input", lambda x, handle: None, lib=_library)


class InputHook(Interceptor):
    """The interceptor that hands a module's input to a capture, and then runs the module as it is."""

    stage = Stage.OBSERVE

    def __init__(self, pick: Pick, on_input: OnInput) -> None:
        self.pick, self.on_input = pick, on_input
        number = next(_numbers)
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")
        _hooks[number] = self

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = self.pick(args, kwargs)
        if isinstance(x, Tensor):
            if torch.compiler.is_compiling():
                torch.ops.loragraft.capture_input(x.detach(), self.handle)
            else:
                self.on_input(x, False)
        return call(*args, **kwargs)


def input_hook(module: nn.Module, pick: Pick, on_input: OnInput) -> Mount:
    return InterceptorMount(module, InputHook(pick, on_input))


def timestep_hook(denoiser: nn.Module, on_timestep: Callable[[Tensor], None]) -> Mount | None:
    """None unless its forward takes a `timestep`."""
    names = list(inspect.signature(type(denoiser).forward).parameters)[1:]
    if "timestep" not in names:
        return None
    return input_hook(denoiser, partial(_timestep, names.index("timestep")), lambda timestep, _: on_timestep(timestep))


def _timestep(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[index] if index < len(args) else kwargs.get("timestep")
