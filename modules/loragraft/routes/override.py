"""The route of a float weight that has no product to add to: a norm's, a loose table's, or one read by its parent.

Each call runs on a shallow copy of the module that holds the weight plus its change. The module itself is never
changed, so other threads, offload hooks and `state_dict` always see the base.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from loragraft.deltas import Relative, Term
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import summed
from loragraft.routes.intercept import Interceptor, Stage, has_foreign_forward, intercept, interceptors, release
from loragraft.routes.stack import Stack, StackLoader

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer


class Override(Route):
    """The route of float weights that a branch can't stand beside. `weight` and `bias` name the layer's parameters."""

    name = "branch"

    def __init__(self, weight: str, bias: str | None) -> None:
        self.weight, self.bias = weight, bias

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        return None if any(isinstance(term, Relative) for term in terms) else 0.0

    def label(self, layer: Layer, terms: Sequence[Term]) -> str:
        """A norm's change costs no more than a branch. A matrix's is built whole for each call."""
        return self.name if layer.op == "parameter" else "dense"

    def build(self, layer: Layer, stack: Stack) -> Mount:
        loader, holder = StackLoader(stack, layer.device, torch.float32), layer.module
        changes = []
        for caller in layer.callers:
            path = next(path for path, module in caller.named_modules() if module is holder)
            changes.append((caller, _ParameterChange(path, self.weight, self.bias, loader)))
        return OverrideMount(changes)


@dataclass(frozen=True, eq=False)
class _ParameterChange:
    """One layer's stack, for a module that uses its weight. `path` leads from there to the parameters' own module."""

    path: str
    weight: str
    bias: str | None
    loader: StackLoader

    def applied(self, caller: nn.Module) -> dict[str, Tensor]:
        """The changed parameters, by their paths from the caller."""
        parameters: Any = caller.get_submodule(self.path)._parameters
        prefix = f"{self.path}." if self.path else ""
        weight = parameters[self.weight]
        stack = self.loader.on(weight.device, torch.float32)
        changed: dict[str, Tensor] = {}
        if stack.terms or stack.up is not None:
            changed[prefix + self.weight] = (weight + summed(stack).reshape(weight.shape)).to(weight.dtype)
        if self.bias is not None and (change := stack.bias()) is not None:
            bias = parameters[self.bias]
            changed[prefix + self.bias] = change.to(weight.dtype) if bias is None else (bias + change).to(bias.dtype)
        return changed


class OverrideMount(Mount):
    """Adds one layer's change to each module that uses its weight. All changes on a module share one interceptor."""

    def __init__(self, changes: Sequence[tuple[nn.Module, _ParameterChange]]) -> None:
        self._changes = [(weakref.ref(caller), change) for caller, change in changes]

    def install(self) -> None:
        for caller, change in self._loaded():
            forward = _changed_forward_of(caller) or _ChangedForward(has_foreign_forward(caller))
            if change not in forward.changes:
                forward.changes += (change,)
            intercept(caller, forward)

    def remove(self) -> None:
        for caller, change in self._loaded():
            forward = _changed_forward_of(caller)
            if forward is not None:
                forward.changes = tuple(other for other in forward.changes if other is not change)
                if not forward.changes:
                    release(caller, forward)

    def _loaded(self) -> list[tuple[nn.Module, _ParameterChange]]:
        return [(caller, change) for reference, change in self._changes if (caller := reference()) is not None]


class _ChangedForward(Interceptor):
    """Runs a module's forward with changed parameters. `foreign`: that forward is someone else's function."""

    stage = Stage.OVERRIDE

    def __init__(self, foreign: bool) -> None:
        self.foreign = foreign
        self.changes: tuple[_ParameterChange, ...] = ()

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        changed: dict[str, Tensor] = {}
        for change in self.changes:
            changed.update(change.applied(module))
        if torch.compiler.is_compiling():
            return _traced(call, module, changed, args, kwargs)
        if self.foreign:  # it is bound to the module itself, so it can't be given a copy
            with _Substitution(module, changed):
                return call(*args, **kwargs)
        copy = with_parameters(module, changed)
        before = vars(copy).copy()
        result = type(module).forward(copy, *args, **kwargs)
        for name, value in vars(copy).items():  # a forward may keep state, as a step cache does
            if name not in before or before[name] is not value:
                vars(module)[name] = value
        return result


def _changed_forward_of(module: nn.Module) -> _ChangedForward | None:
    return next((each for each in interceptors(module) if isinstance(each, _ChangedForward)), None)


def with_parameters(module: Any, changed: Mapping[str, Tensor]) -> Any:
    """A shallow copy of a module, in which the parameters at these paths are other tensors."""
    parameters, below = dict(module._parameters), dict[str, dict[str, Tensor]]()
    for path, tensor in changed.items():
        child, _, rest = path.partition(".")
        if rest:
            below.setdefault(child, {})[rest] = tensor
        else:
            parameters[path] = tensor
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters=parameters)
    if below:
        children = {child: with_parameters(module._modules[child], inner) for child, inner in below.items()}
        vars(copy)["_modules"] = {**module._modules, **children}
    return copy


class _Substitution(TorchFunctionMode):
    """Hands torch's functions the changed parameters in place of the module's, in this thread only."""

    def __init__(self, module: nn.Module, changed: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._changed = {id(module.get_parameter(path)): tensor for path, tensor in changed.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda value: self._changed.get(id(value), value), (args, kwargs or {}))
        return func(*args, **kwargs)


def _traced(call: Callable[..., Any], module: Any, changed: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
    """`torch.compile` can't trace a copy. It does trace this swap, of which the graph keeps only the sums."""
    swapped = []
    for path, tensor in changed.items():
        holder, _, name = path.rpartition(".")
        parameters = module.get_submodule(holder)._parameters
        swapped.append((parameters, name, parameters[name]))
        parameters[name] = tensor
    try:
        return call(*args, **kwargs)
    finally:
        for parameters, name, original in swapped:
            parameters[name] = original
