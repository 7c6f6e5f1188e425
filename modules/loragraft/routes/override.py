"""The branch of a float weight that has no product to add to: a norm's, a loose table's, or one read by its parent.

For the length of each call the module sees the weight plus its change. The stored parameter is never written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loragraft.deltas import Relative, Term
from loragraft.routes.base import Mount, Route
from loragraft.routes.branch import summed
from loragraft.routes.intercept import Interceptor, InterceptorMount, Stage
from loragraft.routes.stack import Stack, StackLoader

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer


class Override(Route):
    """The route of float weights that a branch can't stand beside.

    `path` leads from the module that is called, `layer.caller`, to the one that holds the named parameters.
    """

    name = "branch"

    def __init__(self, path: str, weight: str, bias: str | None) -> None:
        self.path, self.weight, self.bias = path, weight, bias

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        return None if any(isinstance(term, Relative) for term in terms) else 0.0

    def build(self, layer: Layer, stack: Stack) -> Mount:
        return InterceptorMount(layer.caller, _WeightSwap(self, StackLoader(stack, layer.device, torch.float32)))


class _WeightSwap(Interceptor):
    """Puts changed copies in place of the parameters for one call."""

    stage = Stage.PREPARE

    def __init__(self, route: Override, loader: StackLoader) -> None:
        self.route, self.loader = route, loader

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        parameters = module.get_submodule(self.route.path)._parameters
        weight = parameters[self.route.weight]
        stack = self.loader.on(weight.device, torch.float32)
        changed: dict[str, Tensor] = {}
        if stack.terms or stack.up is not None:
            changed[self.route.weight] = (weight + summed(stack).reshape(weight.shape)).to(weight.dtype)
        if self.route.bias is not None and (change := stack.bias()) is not None:
            bias = parameters[self.route.bias]
            changed[self.route.bias] = change.to(weight.dtype) if bias is None else (bias + change).to(bias.dtype)
        kept = {name: parameters[name] for name in changed}
        try:
            parameters.update(changed)
            return call(*args, **kwargs)
        finally:
            parameters.update(kept)
