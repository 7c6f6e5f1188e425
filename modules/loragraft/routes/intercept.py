"""Running our code around a module's forward, in a way that survives offloading and compilation.

`torch.compile` ignores forward hooks added after its trace, so `forward` itself is wrapped. Accelerate and diffusers
wrap it too, before or after us, and put back what they found when they leave. So ours always goes innermost: it
replaces the module's own forward wherever they keep it. There, the weights are on their device and in their dtype.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from enum import IntEnum
from functools import cache, partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from loragraft.routes.base import Mount

Slot = tuple[dict[str, Any], str]
"""A dict that holds a module's forward, and the key."""


class Stage(IntEnum):
    """The order of a module's interceptors, from the outermost in."""

    RESHAPE = -1
    """Changes the input's width. Capture runs further in, since it knows the layer by its own width."""
    OBSERVE = 0
    PREPARE = 1
    """Alters the input or the parameters."""
    ADD = 2
    REPLACE = 3
    """May run in place of the module's forward."""
    OVERRIDE = 4
    """Runs the module's own forward on other parameters."""


class Interceptor:
    """Code that a route or the capture runs around a module's forward.

    It holds no reference to the module, and `torch.compile` must be able to trace it.
    """

    stage = Stage.ADD

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`call(*args, **kwargs)` runs what is further in."""
        raise NotImplementedError

    def leave_copy(self, module: nn.Module, root: nn.Module) -> None:
        """It was deep-copied with the component `root`, and now comes off: undo what else its mount had changed."""


class InterceptorMount(Mount):
    """The mount of most routes: it puts one interceptor on one module."""

    def __init__(self, module: nn.Module, interceptor: Interceptor) -> None:
        self._module = weakref.ref(module)
        self._interceptor = interceptor

    def install(self) -> None:
        if (module := self._module()) is not None:
            intercept(module, self._interceptor)

    def remove(self) -> None:
        if (module := self._module()) is not None:
            release(module, self._interceptor)


class _Wrapper:
    """What stands in for a module's forward and runs its `chain` of interceptors.

    `foreign` is what it wraps, if that is someone else's function and not the module's own forward.
    """

    def __init__(self, module: nn.Module, foreign: Callable[..., Any] | None) -> None:
        self.module, self.foreign = module, foreign
        self.chain: tuple[Interceptor, ...] = ()
        # A compiled graph sets `ran` after it has run, so a wrapper that may be gone by then (a capture's) must not.
        self.watched = self.ran = False

    def __deepcopy__(self, memo: dict[int, Any]) -> _Wrapper:
        """A copy of a model draws as the model does, so it keeps the adapters. It doesn't feed the capture."""
        twin = _Wrapper(deepcopy(self.module, memo), deepcopy(self.foreign, memo))
        kept = [interceptor for interceptor in self.chain if interceptor.stage != Stage.OBSERVE]
        twin.chain = tuple(deepcopy(kept, memo))
        _register(twin)
        _inherited[twin.module] = twin.chain
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds nothing of ours, as a saved one doesn't."""
        forward = partial(type(self.module).forward, self.module) if self.foreign is None else self.foreign
        return SimpleNamespace, (), {"forward": forward}


_wrappers: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[_Wrapper]]] = weakref.WeakKeyDictionary()
"""Every wrapper of a module, to find ours under someone else's. That one can't be taken off, so it is emptied."""
_inherited: weakref.WeakKeyDictionary[nn.Module, tuple[Interceptor, ...]] = weakref.WeakKeyDictionary()
"""What deep copies of modules have taken with them. No mount knows of these."""
_lock = threading.RLock()
"""Some interceptors come off during a forward, and several threads may be in one."""


def intercept(module: nn.Module, interceptor: Interceptor) -> None:
    with _lock:
        wrapper = _reachable_wrapper(module) or _wrap(module)
        others = [other for other in wrapper.chain if other is not interceptor]
        wrapper.chain = tuple(sorted([*others, interceptor], key=lambda each: each.stage))


def release(module: nn.Module, interceptor: Interceptor | None) -> None:
    """Take one interceptor off. After the last, no trace is left."""
    with _lock:
        _release(module, interceptor)


def release_inherited(root: nn.Module) -> bool:
    """Take off what a component has from the one that it is a deep copy of. True if there was an adapter in that."""
    found = False
    for module in root.modules() if _inherited else ():
        if module in _inherited:
            for interceptor in _inherited.pop(module):
                interceptor.leave_copy(module, root)
                release(module, interceptor)
                found = True
            release(module, None)  # a wrapper may have been copied empty
    return found


def _release(module: nn.Module, interceptor: Interceptor | None) -> None:
    wrapper = _outermost_wrapper(module)
    if wrapper is not None and wrapper.foreign is None and wrapper.chain == (interceptor,):
        wrapper.chain = ()  # the usual case, which a capture meets for each layer again and again
        del vars(module)["forward"]
        return
    for wrapper in _all_wrappers(module):
        wrapper.chain = tuple(other for other in wrapper.chain if other is not interceptor)
    for holder, key in _slots_with_wrapper(module):
        wrapper = holder[key].__self__
        if wrapper.chain:
            continue
        if wrapper.foreign is None and holder is vars(module) and key == "forward":
            del holder[key]
        else:
            holder[key] = MethodType(type(module).forward, module) if wrapper.foreign is None else wrapper.foreign


def interceptors(module: nn.Module) -> tuple[Interceptor, ...]:
    return tuple(interceptor for wrapper in _all_wrappers(module) for interceptor in wrapper.chain)


def watch_calls(module: nn.Module, watched: bool) -> bool:
    """Start or stop noting that a module is called. False if it has no interceptor, so that nothing can be noted."""
    wrapper = _reachable_wrapper(module)
    if wrapper is not None:
        wrapper.watched, wrapper.ran = watched, False
    return wrapper is not None


def was_called(module: nn.Module) -> bool | None:
    """Since `watch_calls`; None if it isn't watched."""
    calls = [wrapper.ran for wrapper in _all_wrappers(module) if wrapper.watched]
    return any(calls) if calls else None


def has_foreign_forward(module: nn.Module) -> bool:
    """For a route that would replace the forward: whether it is someone else's, which must still run."""
    return _foreign_forward(module) is not None


@contextmanager
def paused(module: nn.Module) -> Iterator[None]:
    """Within it, no interceptor runs on the module or below it."""
    chains = [(wrapper, wrapper.chain) for each in module.modules() for wrapper in _all_wrappers(each)]
    try:
        for wrapper, _ in chains:
            wrapper.chain = ()
        yield
    finally:
        for wrapper, chain in chains:
            wrapper.chain = chain


def bare_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's forward with no adapter, hook or offload around it."""
    foreign = _foreign_forward(module)
    return type(module).forward(module, *args, **kwargs) if foreign is None else foreign(*args, **kwargs)


@cache
def _forward_like(own: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper's method, with the signature of a module's own forward for those who inspect it.

    A method, because `torch.compile` guards one by its code. A partial it guards by identity: one graph per block.
    """

    def forward(wrapper: _Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        module = wrapper.module
        if wrapper.watched:
            wrapper.ran = True
        # torch.compile can't look `forward` up on a class that is marked `allow_in_graph`, as diffusers' blocks are.
        current = own if torch.compiler.is_compiling() and module._modules else type(module).forward
        call = partial(current, module) if wrapper.foreign is None else wrapper.foreign
        for interceptor in wrapper.chain[::-1]:
            call = partial(interceptor.__call__, call, module)
        if not args and "input" in kwargs:  # torch's layers can be called so; interceptors take the input by position
            args = (kwargs.pop("input"),)
        return call(*args, **kwargs)

    # torch.compile limits the recompiles of each code object, so no two classes may share one.
    forward.__code__ = forward.__code__.replace()
    vars(forward)["__signature__"] = inspect.signature(own)
    return forward


def _wrap(module: nn.Module) -> _Wrapper:
    wrapper = _Wrapper(module, _foreign_forward(module))
    method = MethodType(_forward_like(type(module).forward), wrapper)
    _register(wrapper)
    for holder, key in _slots_with_own_forward(module) or [_outermost_slot(module)]:
        holder[key] = method
    return wrapper


def _register(wrapper: _Wrapper) -> None:
    alive = [each for each in _wrappers.get(wrapper.module, ()) if each() is not None]
    _wrappers[wrapper.module] = [*alive, weakref.ref(wrapper)]


def _slots(module: nn.Module) -> list[Slot]:
    """Every slot that keeps a forward of this module: the module, accelerate, diffusers' hooks."""
    if "forward" not in (state := vars(module)):
        return []
    holders = [state, *(vars(each) for each in getattr(state.get("_diffusers_hook"), "_fn_refs", ()))]
    return [(each, key) for each in holders for key in ("forward", "_old_forward", "original_forward") if key in each]


def _slots_with_own_forward(module: nn.Module) -> list[Slot]:
    own = type(module).forward
    return [(holder, key) for holder, key in _slots(module) if getattr(holder[key], "__func__", None) is own]


def _slots_with_wrapper(module: nn.Module) -> list[Slot]:
    return [(holder, key) for holder, key in _slots(module) if _wrapper_of(holder[key]) is not None]


def _outermost_slot(module: nn.Module) -> Slot:
    return vars(module), "_old_forward" if "_old_forward" in vars(module) else "forward"


def _outermost_wrapper(module: nn.Module) -> _Wrapper | None:
    """Our wrapper, if nobody has wrapped it."""
    return _wrapper_of(vars(module).get("forward"))


def _wrapper_of(forward: object) -> _Wrapper | None:
    owner = getattr(forward, "__self__", None)
    return owner if type(owner) is _Wrapper else None


def _reachable_wrapper(module: nn.Module) -> _Wrapper | None:
    return _outermost_wrapper(module) or next(filter(None, (_wrapper_of(d[key]) for d, key in _slots(module))), None)


def _all_wrappers(module: nn.Module) -> list[_Wrapper]:
    found = [_reachable_wrapper(module), *(reference() for reference in _wrappers.get(module, ()))]
    return [wrapper for wrapper in dict.fromkeys(found) if wrapper is not None]


def _foreign_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Someone else's forward, where one stands in for the module's own."""
    if vars(module).keys().isdisjoint(("forward", "_old_forward")):  # the usual case, which planning meets often
        return None
    if (wrapper := _reachable_wrapper(module)) is not None:
        return wrapper.foreign
    holder, key = _outermost_slot(module)
    return None if _slots_with_own_forward(module) else holder.get(key)
