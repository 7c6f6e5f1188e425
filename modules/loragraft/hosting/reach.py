"""Noticing a mounted layer that never ran, so that its adapter changed nothing.

An intercepted module notes that it has run. One that has not is a fault only if the block around it did run: a step
cache skips whole blocks, and an expert or a text encoder may not be needed at all. So each block gets a witness, which
takes itself off after its first call.
"""

from __future__ import annotations

import logging
import re
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from loragraft.hosting.plan import LayerPlan
from loragraft.routes.base import Mount
from loragraft.routes.intercept import Interceptor, Stage, intercept, release, was_called, watch_calls
from loragraft.routes.layer import Layer

log = logging.getLogger("loragraft")
SKIPPING_HOOKS = re.compile("cache|broadcast|skip")
"""diffusers' names for the hooks that may answer in place of a part of a block."""


class RunWatch(Mount):
    """Watches the layers of one mounted request, for its graft. Install it after the request's own mounts.

    When a component's first forward ends, it logs what it has found, and adds that to `report_warnings`.
    """

    def __init__(self, plans: Sequence[LayerPlan] = ()) -> None:
        self.report_warnings: list[str] = []
        self.found: list[str] = []
        self._plans = plans
        self._watched: list[tuple[LayerPlan, _Witness]] = []
        self._witnesses: dict[weakref.ref[nn.Module], _Witness] = {}

    def install(self) -> None:
        self._watched = []
        for plan in self._plans:
            layer, lineage = plan.layer, plan.layer.location.lineage
            if plan.stack and lineage[0]() is not None and "expert" not in layer.name:
                watched = [watch_calls(caller, True) for caller in layer.callers]
                if any(watched):  # a fold runs no code of ours
                    self._witness(lineage[-1]).watch = weakref.ref(self)
                    self._watched.append((plan, self._witness(_block_of(layer))))
        for reference, witness in self._witnesses.items():
            if (module := reference()) is not None:
                intercept(module, witness)
                watch_calls(module, True)

    def remove(self) -> None:
        for plan, _ in self._watched:
            for caller in plan.layer.callers if plan.layer.location.lineage[0]() is not None else ():
                watch_calls(caller, False)
        for reference, witness in self._witnesses.items():
            if (module := reference()) is not None:
                watch_calls(module, False)
                release(module, witness)

    def warnings(self) -> list[str]:
        """One for each adapter with a weight that has not been used so far, though its block has run."""
        ran = {witness for witness in self._witnesses.values() if witness.ran}
        idle = [plan for plan, witness in self._watched if witness in ran and _was_passed_by(plan.layer, witness)]
        if not idle:
            return []
        # A weight may be held twice, as after `fuse_qkv_projections`. One holder that runs is enough.
        others = set(self._plans) - set(idle)
        reached = {(plan.layer.component, each.change.name) for plan in others for each in plan.stack}
        missed: dict[str, dict[str, None]] = {}
        for plan in idle:
            for each in plan.stack:
                if (plan.layer.component, each.change.name) not in reached:
                    missed.setdefault(each.adapter, {})[f"{plan.layer.component}.{each.change.name}".lstrip(".")] = None
        return [
            f"{PurePath(adapter).name!r}: the model never called {len(names)} of its layers, such as "
            f"{next(iter(names))!r}, so that part of it had no effect"
            for adapter, names in missed.items()
        ]

    def announce(self) -> None:
        for warning in self.warnings():
            if warning not in self.found:
                self.found.append(warning)
                self.report_warnings.append(warning)
                log.warning("%s", warning)

    def announce_compiled(self) -> None:
        """A compiled component can't announce anything as its forward ends, so its graft asks later."""
        if any(witness.watch and witness.ran and not witness.left for witness in self._witnesses.values()):
            self.announce()

    def _witness(self, module: weakref.ref[nn.Module]) -> _Witness:
        if module not in self._witnesses:
            self._witnesses[module] = _Witness(module)
        return self._witnesses[module]


class _Witness(Interceptor):
    """Learns that a block or a component has run. In a compiled graph it stays on, since leaving would recompile."""

    stage = Stage.OBSERVE

    def __init__(self, module: weakref.ref[nn.Module]) -> None:
        self.module = module
        self.entered = self.left = False
        self.watch: weakref.ref[RunWatch] | None = None  # only a component's has one

    @property
    def ran(self) -> bool:
        """To its end: a forward that was interrupted leaves layers out through no fault."""
        module = self.module()
        return self.left if self.entered or module is None else bool(was_called(module))

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        self.entered = True
        result = call(*args, **kwargs)
        self.left = True
        release(module, self)
        watch = None if self.watch is None else self.watch()
        if watch is not None:
            watch.announce()
        return result


_blocks: weakref.WeakKeyDictionary[Layer, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def _block_of(layer: Layer) -> weakref.ref[nn.Module]:
    """The nearest module around a layer that is one of a list of its like; or else the component."""
    if layer not in _blocks:
        lineage = layer.lineage
        pairs = pairwise(lineage)
        blocks = (module for module, parent in pairs if module._modules and _is_list_of_blocks(parent))
        _blocks[layer] = weakref.ref(next(blocks, lineage[-1]))
    return _blocks[layer]


def _is_list_of_blocks(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and type(module[0]) is type(module[-1])


def _was_passed_by(layer: Layer, witness: _Witness) -> bool:
    if layer.location.lineage[0]() is None:
        return False
    if any(was_called(caller) is not False for caller in layer.callers):
        return False
    lineage = layer.lineage
    inside = lineage[: lineage.index(witness.module())]
    hooks = [name for module in inside for name in getattr(vars(module).get("_diffusers_hook"), "hooks", ())]
    return not any(map(SKIPPING_HOOKS.search, hooks))
