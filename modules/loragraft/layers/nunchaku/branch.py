"""The branch route of Nunchaku's Python layers, which unfuses a layer that a fused kernel would run.

A model reaches such a kernel through one of Nunchaku's functions, which is given the layer and never calls it. While a
layer has a branch, that function's name is redirected in the caller's Python module. A QKV or MLP with a branch then
runs in separate steps, through its layers' `forward`. All others still go to the fused function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional

from loragraft.deltas import Relative
from loragraft.layers.nunchaku import unfused
from loragraft.layers.nunchaku.packed_tensors import GELU_SHIFT
from loragraft.routes.base import Mount
from loragraft.routes.branch import Branch, LinearBranch
from loragraft.routes.intercept import Interceptor, InterceptorMount, Stage, interceptors
from loragraft.routes.stack import Stack, StackLoader

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.linear import W4A4Layer

QKV_FUNCTIONS = ("fused_qkv_norm_rottary", "fused_qkv_norm_rotary")
"""nunchaku's spelling, then that of nunchaku_lite and ComfyUI-nunchaku."""
MLP_FUNCTIONS = ("fused_gelu_mlp",)
FunctionSlot = tuple[dict[str, Any], str]
"""The globals of a Python module, and the name that a fused function has there."""


class KernelBranchRoute(Branch):
    """The branch route of a Nunchaku layer whose `forward` is really called."""

    def build(self, layer: Any, stack: Stack) -> Mount:
        if not any(isinstance(term, Relative) for term in stack.others):
            return super().build(layer, stack)
        branch = _ContiguousLinearBranch(layer, StackLoader(stack, layer.device, layer.dtype), stack)
        branch.base_bias = layer.added_bias()
        return InterceptorMount(layer.module, branch)


class _ContiguousLinearBranch(LinearBranch):
    """The branch for a term that rotates or scales the input, and so calls the layer on a tensor that it has made.

    Nunchaku's kernels ignore strides and dtypes, and return garbage unless it is contiguous and of the layer's dtype.
    """

    def run_relative(self, forward: Callable[[Tensor], Tensor], x: Tensor, held: Any) -> Tensor:
        return super().run_relative(lambda rows: forward(rows.to(x.dtype).contiguous()), x, held)


class UnfusingRoute(KernelBranchRoute):
    """The branch route of a layer that the fused functions in `slots` would run."""

    def __init__(self, slots: Sequence[FunctionSlot]) -> None:
        super().__init__(in_reserve=True)
        self._slots = slots

    def build(self, layer: W4A4Layer, stack: Stack) -> Mount:  # type: ignore[override]
        changes_input = any(isinstance(term, Relative) and term.right is not None for term in stack.others)
        marker = InterceptorMount(layer.module, _UnfusedForward(layer.unsigned, changes_input))
        return _Together([super().build(layer, stack), marker, *map(_RedirectMount, self._slots)])


class ZImageBranchRoute(KernelBranchRoute):
    """The branch route of Z-Image's fused QKV module, which is called, but also normalises and rotates."""

    def build(self, layer: Any, stack: Stack) -> Mount:
        # Of two interceptors at one stage, the first to be installed is the outer.
        return _Together([InterceptorMount(layer.module, _RotateAfterwards()), super().build(layer, stack)])


def fused_function_slots(caller: nn.Module, names: Sequence[str]) -> list[FunctionSlot]:
    """Where the module's forward, or its attention processor, looks up a function of one of these names."""
    functions = [type(caller).forward]
    if hasattr(caller, "processor"):
        functions.append(type(caller.processor).__call__)
    namespaces = [getattr(inspect.unwrap(function), "__globals__", {}) for function in functions]
    return [(namespace, name) for namespace in namespaces for name in names if name in namespace]


class _Together(Mount):
    """Mounts that go on and come off as one."""

    def __init__(self, mounts: Sequence[Mount]) -> None:
        self._mounts = mounts

    def install(self) -> None:
        for mount in self._mounts:
            mount.install()

    def remove(self) -> None:
        for mount in reversed(self._mounts):
            mount.remove()


class _UnfusedForward(Interceptor):
    """What an unfused layer's branch runs around. It also marks the layer for `_Redirect`."""

    stage = Stage.REPLACE

    def __init__(self, unsigned: bool, changes_input: bool) -> None:
        self.unsigned, self.changes_input = unsigned, changes_input

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not self.unsigned:
            return call(x, *args, **kwargs)
        if not self.changes_input:
            return unfused.unsigned_forward(module, x)
        clamped = x.clamp_min(-GELU_SHIFT)  # rotated or scaled, the input goes lower than GELU does
        return unfused.unsigned_forward(module, clamped).add_(unfused.signed_product(module, x - clamped))


class _RotateAfterwards(Interceptor):
    """Calls Z-Image's fused module without a rotation, so that it only projects, and does the rest after the branch."""

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, freqs_cis: Tensor | None = None) -> Any:
        qkv = call(x)
        if freqs_cis is None:
            return qkv
        return unfused.norm_and_rotate(qkv, module.norm_q_weight, module.norm_k_weight, freqs_cis)


class _Redirect:
    """What stands in for a fused function while any `_RedirectMount` is in `mounts`."""

    def __init__(self, fused: Callable[..., Any], name: str) -> None:
        self.fused, self.mounts = fused, set[int]()
        self._run: Callable[..., Any] = _run_mlp if name in MLP_FUNCTIONS else _run_qkv

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(_has_branch(each) for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)):
            return self._run(*args, **kwargs)
        return self.fused(*args, **kwargs)


class _RedirectMount(Mount):
    """One layer's claim on a redirected function. The last to go puts the function back."""

    def __init__(self, slot: FunctionSlot) -> None:
        self._namespace, self._name = slot

    def install(self) -> None:
        if not isinstance(self._namespace[self._name], _Redirect):
            self._namespace[self._name] = _Redirect(self._namespace[self._name], self._name)
        self._namespace[self._name].mounts.add(id(self))

    def remove(self) -> None:
        redirect = self._namespace[self._name]
        if isinstance(redirect, _Redirect):
            redirect.mounts.discard(id(self))
            if not redirect.mounts:
                self._namespace[self._name] = redirect.fused


def _has_branch(module: nn.Module) -> bool:
    return any(isinstance(interceptor, _UnfusedForward) for interceptor in interceptors(module))


def _run_mlp(x: Tensor, fc1: Any, fc2: Any, pad_size: int = 256) -> Tensor:
    hidden = functional.gelu(fc1(x), approximate="tanh")
    return unfused.unsigned_forward(fc2, hidden) if fc2.act_unsigned and not _has_branch(fc2) else fc2(hidden)


def _run_qkv(
    x: Tensor,
    proj: nn.Module,
    norm_q: Any = None,
    norm_k: Any = None,
    rotary_emb: Tensor | None = None,
    output: Tensor | tuple[Tensor, ...] | None = None,
    attn_tokens: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    qkv = proj(x)
    if rotary_emb is not None:
        # ComfyUI-nunchaku passes the norms' weights, and the others pass the norms.
        weight_q, weight_k = (norm if isinstance(norm, Tensor) else norm.weight for norm in (norm_q, norm_k))
        qkv = unfused.norm_and_rotate(qkv, weight_q, weight_k, rotary_emb)
    if isinstance(output, tuple):
        unfused.write_for_attention(qkv, output)
        return output
    return qkv if output is None else output.view(qkv.shape).copy_(qkv)
