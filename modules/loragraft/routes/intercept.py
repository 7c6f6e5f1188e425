"""Running our code around a module's forward, in a way that survives offloading and compilation.

`torch.compile` ignores forward hooks added after its trace, so `forward` itself is wrapped. Accelerate and diffusers
wrap it too, before or after us, and put back what they found when they leave. So ours always goes innermost: it
replaces the module's own forward wherever they keep it. There, the weights are on their device and in their dtype.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from loragraft.routes.base import Mount

_CHAIN, _INNER = "_loragraft_chain", "_loragraft_inner"


class Interceptor:
    """Stands around a module's forward. It holds no reference to the module, and must be traceable."""

    depth = 2
    """Lower runs further out: 0 watches, 1 alters the input or parameters, 2 adds, 3 replaces the forward."""

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`call(*args, **kwargs)` runs what is further in."""
        raise NotImplementedError


class Intercepting(Mount):
    """A mount that is one interceptor."""

    def __init__(self, module: nn.Module, interceptor: Interceptor) -> None:
        self._module = weakref.ref(module)
        self._interceptor = interceptor

    def install(self) -> None:
        if (module := self._module()) is not None:
            intercept(module, self._interceptor)

    def remove(self) -> None:
        if (module := self._module()) is not None:
            release(module, self._interceptor)


def intercept(module: nn.Module, interceptor: Interceptor) -> None:
    state = vars(module)
    others = [other for other in state.get(_CHAIN, ()) if other is not interceptor]
    state[_CHAIN] = tuple(sorted([*others, interceptor], key=lambda each: each.depth))
    if _keeping(module, _forward):
        return
    if (key := _foreign(module)) is not None:
        state[_INNER] = state[key]
    for holder, name in _keeping(module, type(module).forward) or [(state, key or "forward")]:
        holder[name] = MethodType(_forward, module)


def release(module: nn.Module, interceptor: Interceptor) -> None:
    """Take one interceptor off. After the last, no trace is left."""
    state = vars(module)
    if chain := tuple(other for other in state.get(_CHAIN, ()) if other is not interceptor):
        state[_CHAIN] = chain
        return
    for holder, key in _keeping(module, _forward):
        if holder is state and key == "forward" and _INNER not in state:
            del state[key]
        else:
            holder[key] = state.get(_INNER) or MethodType(type(module).forward, module)
    state.pop(_CHAIN, None)
    state.pop(_INNER, None)


@contextmanager
def paused(module: nn.Module) -> Iterator[None]:
    """Within it, no interceptor runs on the module or below it."""
    chains = [(state, state[_CHAIN]) for state in map(vars, module.modules()) if _CHAIN in state]
    try:
        for state, _ in chains:
            state[_CHAIN] = ()
        yield
    finally:
        for state, chain in chains:
            state[_CHAIN] = chain


def bare_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's forward with no adapter, hook or offload around it."""
    key = _foreign(module)
    return _innermost(module, *args, **kwargs) if key is None else vars(module)[key](*args, **kwargs)


def _innermost(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    inner = getattr(module, _INNER, None)
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    call = partial(_innermost, module)
    for interceptor in getattr(module, _CHAIN, ())[::-1]:
        call = partial(interceptor.__call__, call, module)
    if not args and "input" in kwargs:  # torch's layers can be called so; interceptors take the input by position
        args = (kwargs.pop("input"),)
    return call(*args, **kwargs)


def _keeping(module: nn.Module, function: object) -> list[tuple[dict[str, Any], str]]:
    """Every place that keeps this function as the module's forward: the module, accelerate, diffusers' hooks."""
    state = vars(module)
    references = getattr(state.get("_diffusers_hook"), "_fn_refs", ())
    return [
        (holder, key)
        for holder in (state, *map(vars, references))
        for key in ("forward", "_old_forward", "original_forward")
        if getattr(holder.get(key), "__func__", None) is function
    ]


def _foreign(module: nn.Module) -> str | None:
    """The attribute that holds someone else's forward, where one stands in for the module's own."""
    if "forward" not in vars(module) or _keeping(module, type(module).forward) or _keeping(module, _forward):
        return None
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
