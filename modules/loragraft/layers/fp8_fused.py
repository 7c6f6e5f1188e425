"""The fused route of diffusers' fp8 linears."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loragraft.kernels.codes import FP8_EXPONENTS, CodeReader, StoredWeight, fp8_weight
from loragraft.kernels.route import Fused
from loragraft.routes.base import Mount
from loragraft.routes.intercept import Interceptor, InterceptorMount, Stage
from loragraft.routes.layer import Layer
from loragraft.routes.stack import Stack


def casting_hook(module: Any) -> Any:
    """diffusers' hook that casts the module up before each call and down after it, or None."""
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {}).get("layerwise_casting")


class RowScaledReader(CodeReader):
    """Finds the codes of diffusers' `BFLFP8RLinear`."""

    def decodable(self, module: Any) -> bool:
        return module.weight.dtype in FP8_EXPONENTS

    def read(self, module: Any) -> StoredWeight | None:
        return fp8_weight(module.weight, module.weight_scale)


class CastReader(CodeReader):
    """Finds the weight of a layer under layerwise casting, while `CastFused` keeps it in fp8."""

    def dtype(self, module: Any, x: Tensor) -> torch.dtype:
        return casting_hook(module).compute_dtype

    def decodable(self, module: Any) -> bool:
        return casting_hook(module).storage_dtype in FP8_EXPONENTS

    def read(self, module: Any) -> StoredWeight | None:
        return fp8_weight(module.weight)


class CastFused(Fused):
    """The fused route under layerwise casting. The hook's two casts cost more than the kernel, so it defers them."""

    def __init__(self) -> None:
        super().__init__(CastReader())

    def build(self, layer: Layer, stack: Stack) -> Mount:
        return _DeferredCastMount(layer.module, super().build(layer, stack))


class _DeferredCastMount(Mount):
    """Moves the hook's casts inside the `fused` mount, where only the layer's own forward meets them."""

    def __init__(self, module: torch.nn.Module, fused: Mount) -> None:
        self._module = weakref.ref(module)
        self._mounts = (fused, InterceptorMount(module, _Cast()))
        self._installed = False

    def install(self) -> None:
        if (module := self._module()) is None:
            return
        for mount in self._mounts:
            mount.install()
        calls = casting_hook(module).fn_ref
        calls.pre_forward, calls.post_forward = _same_arguments, _same_output
        self._installed = True

    def remove(self) -> None:
        if self._installed and (module := self._module()) is not None:
            hook = casting_hook(module)
            hook.fn_ref.pre_forward, hook.fn_ref.post_forward = hook.pre_forward, hook.post_forward
        self._installed = False
        for mount in self._mounts:
            mount.remove()


class _Cast(Interceptor):
    """The hook's work. It is installed after the fused forward, and so runs further in."""

    stage = Stage.REPLACE

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook = casting_hook(module)
        args, kwargs = hook.pre_forward(module, *args, **kwargs)
        return hook.post_forward(module, call(*args, **kwargs))


def _same_arguments(module: Any, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, kwargs


def _same_output(module: Any, output: Any) -> Any:
    return output
