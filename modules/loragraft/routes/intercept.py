"""Running our code around a module's forward, in a way that survives offloading and compilation.

`torch.compile` ignores forward hooks added after its trace, so `forward` itself is wrapped. Accelerate and diffusers
wrap it too, before or after us, and put back what they found when they leave. So ours always goes innermost: it
replaces the module's own forward wherever they keep it. There, the weights are on their device and in their dtype.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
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
    holders = list(_holders(module))
    if any(_is_method(holder[key], _forward) for holder, key in holders):
        return
    own = [(holder, key) for holder, key in holders if _is_method(holder[key], type(module).forward)]
    if holders and not own:  # someone else's forward stands in for the module's own
        own = [(state, "_old_forward" if "_old_forward" in state else "forward")]
        state[_INNER] = state[own[0][1]]
    for holder, key in own or [(state, "forward")]:
        holder[key] = MethodType(_forward, module)


def release(module: nn.Module, interceptor: Interceptor) -> None:
    """Take one interceptor off. After the last, no trace is left."""
    state = vars(module)
    if chain := tuple(other for other in state.get(_CHAIN, ()) if other is not interceptor):
        state[_CHAIN] = chain
        return
    for holder, key in list(_holders(module)):
        if _is_method(holder[key], _forward):
            if holder is state and key == "forward" and _INNER not in state:
                del state[key]
            else:
                holder[key] = state.get(_INNER) or MethodType(type(module).forward, module)
    state.pop(_CHAIN, None)
    state.pop(_INNER, None)


def bare_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's forward with no adapter, hook or offload around it."""
    inner = getattr(module, _INNER, None)
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    call = partial(bare_forward, module)
    for interceptor in getattr(module, _CHAIN, ())[::-1]:
        call = partial(interceptor.__call__, call, module)
    if not args and "input" in kwargs:  # torch's layers can be called so; interceptors take the input by position
        args = (kwargs.pop("input"),)
    return call(*args, **kwargs)


def _holders(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Every place where a forward of this module is kept: by itself, by accelerate, by diffusers' hooks."""
    state = vars(module)
    references = getattr(state.get("_diffusers_hook"), "_fn_refs", ())
    for holder in (state, *map(vars, references)):
        for key in ("forward", "_old_forward", "original_forward"):
            if holder.get(key) is not None:
                yield holder, key


def _is_method(candidate: object, function: object) -> bool:
    return getattr(candidate, "__func__", None) is function
