"""Showing a module's input to a capture, eagerly or from inside a compiled graph, and changing nothing.

A graph calls one opaque operator with a ticket. Tickets are tensors, so that blocks which share a compiled graph
still do; and the operator claims to write to its ticket, so that it isn't optimised away.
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
from loragraft.routes.intercept import Intercepting, Interceptor

Pick = Callable[[tuple[Any, ...], dict[str, Any]], Any]
See = Callable[[Tensor, bool], None]
"""Takes the input, and whether it comes from a compiled graph."""

_watchers: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("loragraft", "FRAGMENT")
# A replayed CUDA graph runs no Python; torch 2.8 and later can be told to leave an operator out of one.
_TAGS = [getattr(torch.Tag, name) for name in ("cudagraph_unsafe", "flexible_layout") if hasattr(torch.Tag, name)]


def _watch(x: Tensor, ticket: Tensor) -> None:
    if (watcher := _watchers.get(int(ticket))) is not None:
        watcher.see(x, True)


_library.define("watch(Tensor x, Tensor(a!) ticket) -> ()", tags=_TAGS)
_library.impl("watch", _watch, "CompositeExplicitAutograd")
torch.library.register_fake("loragraft::watch", lambda x, ticket: None, lib=_library)


class Watcher(Interceptor):
    depth = 0

    def __init__(self, pick: Pick, see: See) -> None:
        self.pick, self.see = pick, see
        number = next(_numbers)
        with torch.inference_mode(False):
            self.ticket = torch.tensor(number, device="cpu")
        _watchers[number] = self

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = self.pick(args, kwargs)
        if isinstance(x, Tensor):
            if torch.compiler.is_compiling():
                torch.ops.loragraft.watch(x.detach(), self.ticket)
            else:
                self.see(x, False)
        return call(*args, **kwargs)


def input_watch(module: nn.Module, pick: Pick, see: See) -> Mount:
    return Intercepting(module, Watcher(pick, see))


def timestep_watch(denoiser: nn.Module, note: Callable[[Tensor], None]) -> Mount | None:
    """None unless its forward takes a `timestep`."""
    names = list(inspect.signature(type(denoiser).forward).parameters)[1:]
    if "timestep" not in names:
        return None
    return input_watch(denoiser, partial(_timestep, names.index("timestep")), lambda timestep, _: note(timestep))


def _timestep(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[index] if index < len(args) else kwargs.get("timestep")
