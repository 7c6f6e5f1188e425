"""Running our code around a module's forward, in a way that survives offloading and compilation.

`torch.compile` ignores forward hooks added after its trace, so `forward` itself is wrapped. Accelerate and diffusers
wrap it too, before or after us, and put back what they found when they leave. So ours always goes innermost: it
replaces the module's own forward wherever they keep it. There, the weights are on their device and in their dtype.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial
from types import MethodType, SimpleNamespace
from typing import Any

from torch import nn

from loragraft.routes.base import Mount

Place = tuple[dict[str, Any], str]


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


class _Link:
    """One wrapping of a forward. `foreign` is what it wraps, if that is not the module's own forward."""

    def __init__(self, module: nn.Module, foreign: Callable[..., Any] | None) -> None:
        self.module, self.foreign = module, foreign
        self.chain: tuple[Interceptor, ...] = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Link:
        """A copy of a model draws as the model does, so it keeps the adapters. It doesn't feed the capture."""
        twin = _Link(deepcopy(self.module, memo), deepcopy(self.foreign, memo))
        twin.chain = tuple(deepcopy(interceptor, memo) for interceptor in self.chain if interceptor.depth != 0)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds nothing of ours, as a saved one doesn't."""
        forward = partial(type(self.module).forward, self.module) if self.foreign is None else self.foreign
        return SimpleNamespace, (), {"forward": forward}


_made: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[_Link]]] = weakref.WeakKeyDictionary()
"""Finds a link again after someone else's wrapper has buried it. Emptied, it only passes calls through."""


def intercept(module: nn.Module, interceptor: Interceptor) -> None:
    link = _link(module) or _wrap(module)
    others = [other for other in link.chain if other is not interceptor]
    link.chain = tuple(sorted([*others, interceptor], key=lambda each: each.depth))


def release(module: nn.Module, interceptor: Interceptor) -> None:
    """Take one interceptor off. After the last, no trace is left."""
    if (link := _outside(module)) is not None and link.foreign is None and link.chain == (interceptor,):
        link.chain = ()  # the usual case, which a capture meets for each layer again and again
        del vars(module)["forward"]
        return
    for link in _links(module):
        link.chain = tuple(other for other in link.chain if other is not interceptor)
    for holder, key in _ours(module):
        link = holder[key].__self__
        if link.chain:
            continue
        if link.foreign is None and holder is vars(module) and key == "forward":
            del holder[key]
        else:
            holder[key] = MethodType(type(module).forward, module) if link.foreign is None else link.foreign


def interceptors(module: nn.Module) -> tuple[Interceptor, ...]:
    return tuple(interceptor for link in _links(module) for interceptor in link.chain)


def has_foreign_forward(module: nn.Module) -> bool:
    """For a route that would replace the forward: whether it is someone else's, which must still run."""
    return _foreign(module) is not None


@contextmanager
def paused(module: nn.Module) -> Iterator[None]:
    """Within it, no interceptor runs on the module or below it."""
    chains = [(link, link.chain) for each in module.modules() for link in _links(each)]
    try:
        for link, _ in chains:
            link.chain = ()
        yield
    finally:
        for link, chain in chains:
            link.chain = chain


def bare_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's forward with no adapter, hook or offload around it."""
    foreign = _foreign(module)
    return type(module).forward(module, *args, **kwargs) if foreign is None else foreign(*args, **kwargs)


@cache
def _forward_like(own: Callable[..., Any]) -> Callable[..., Any]:
    """A link's method, with the signature of a module's own forward for those who inspect it.

    A method, because `torch.compile` guards one by its code. A partial it guards by identity: one graph per block.
    """

    def forward(link: _Link, /, *args: Any, **kwargs: Any) -> Any:
        module = link.module
        call = partial(type(module).forward, module) if link.foreign is None else link.foreign
        for interceptor in link.chain[::-1]:
            call = partial(interceptor.__call__, call, module)
        if not args and "input" in kwargs:  # torch's layers can be called so; interceptors take the input by position
            args = (kwargs.pop("input"),)
        return call(*args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(own)
    return forward


def _wrap(module: nn.Module) -> _Link:
    link = _Link(module, _foreign(module))
    wrapper = MethodType(_forward_like(type(module).forward), link)
    _made[module] = [*(each for each in _made.get(module, ()) if each() is not None), weakref.ref(link)]
    for holder, key in _own(module) or [_outermost(module)]:
        holder[key] = wrapper
    return link


def _places(module: nn.Module) -> list[Place]:
    """Every place that keeps a forward of this module: the module, accelerate, diffusers' hooks."""
    if "forward" not in (state := vars(module)):
        return []
    holders = [state, *(vars(each) for each in getattr(state.get("_diffusers_hook"), "_fn_refs", ()))]
    return [(each, key) for each in holders for key in ("forward", "_old_forward", "original_forward") if key in each]


def _own(module: nn.Module) -> list[Place]:
    own = type(module).forward
    return [(holder, key) for holder, key in _places(module) if getattr(holder[key], "__func__", None) is own]


def _ours(module: nn.Module) -> list[Place]:
    return [(holder, key) for holder, key in _places(module) if type(getattr(holder[key], "__self__", None)) is _Link]


def _outermost(module: nn.Module) -> Place:
    return vars(module), "_old_forward" if "_old_forward" in vars(module) else "forward"


def _outside(module: nn.Module) -> _Link | None:
    """Our link, if nobody has wrapped it."""
    link = getattr(vars(module).get("forward"), "__self__", None)
    return link if type(link) is _Link else None


def _link(module: nn.Module) -> _Link | None:
    return _outside(module) or next((holder[key].__self__ for holder, key in _ours(module)), None)


def _links(module: nn.Module) -> list[_Link]:
    found = [_link(module), *(reference() for reference in _made.get(module, ()))]
    return [link for link in dict.fromkeys(found) if link is not None]


def _foreign(module: nn.Module) -> Callable[..., Any] | None:
    """Someone else's forward, where one stands in for the module's own."""
    if (link := _link(module)) is not None:
        return link.foreign
    holder, key = _outermost(module)
    return None if _own(module) else holder.get(key)
