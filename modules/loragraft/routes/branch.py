"""The branch route: the terms' output is added beside the layer. It works on any layer that is really called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Diagonal, Framed, Kronecker, LowRank, Relative, Term
from loragraft.routes.base import Mount, Route
from loragraft.routes.intercept import Interceptor, InterceptorMount
from loragraft.routes.stack import DeviceStack, Stack, StackLoader

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer

PASS_COST = 0.07
"""One more pass over a layer's activations, as a share of its time; measured on FLUX.1-size linears."""
MIX_SIZE = 16
"""Tensor cores take no smaller matrix."""


class Branch(Route):
    """The route that every layer has unless it says otherwise. It needs to know nothing of the layer's codes."""

    name = "branch"
    calls_forward = True

    def __init__(self, in_reserve: bool = False) -> None:
        self.in_reserve = in_reserve

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        relative = [term for term in terms if isinstance(term, Relative)]
        if not all(_can_wrap(layer, term) for term in relative):
            return None
        low_rank = sum(isinstance(term, LowRank) for term in terms)
        passes = len(terms) - low_rank + bool(low_rank)
        whole = layer.size[0] * layer.size[1]
        # A convolution has no product of its own for the other terms: their kernel is built, and run whole.
        flops = sum(t.flops if layer.op == "linear" or isinstance(t, LowRank | Relative) else whole for t in terms)
        return flops / whole + PASS_COST * passes + _extra_forwards(relative)

    def build(self, layer: Layer, stack: Stack) -> Mount:
        kinds = {"linear": LinearBranch, "conv": ConvBranch, "conv_transpose": TransposedConvBranch}
        loader = StackLoader(stack, layer.device, layer.dtype)
        return InterceptorMount(layer.module, kinds.get(layer.op, EmbeddingBranch)(layer, loader, stack))


def _can_wrap(layer: Layer, term: Relative) -> bool:
    """Whether both sides of the term can act on the layer's activations."""
    if layer.op != "conv" or term.right is None:
        return layer.op in ("linear", "conv")
    if not isinstance(term.right, Diagonal) or layer.module.groups != 1:
        return False
    gains = term.right.values.view(layer.shape[1], -1)
    return gains.is_meta or bool((gains == gains[:, :1]).all())


def _extra_forwards(terms: Sequence[Relative]) -> int:
    """Input-side terms ride on the layer's one forward, unless an output-side term needs its result without them."""
    left_only, right_only = any(t.right is None for t in terms), any(t.left is None for t in terms)
    return sum(t.left is not None and t.right is not None for t in terms) + (left_only and right_only)


class LinearBranch(Interceptor):
    """What `Branch` runs around a linear: the layer's own forward, then each term's product added to the result."""

    def __init__(self, layer: Layer, loader: StackLoader, stack: Stack) -> None:
        self.loader = loader
        relative = any(isinstance(term, Relative) for term in stack.others)
        self.base_bias = layer.bias() if relative else None

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        stack = self.loader.on(x.device, x.dtype)
        if any(isinstance(term, Relative) for term in stack.terms):
            y = self.run_relative(lambda rows: call(rows, *args, **kwargs), x, stack)
        else:
            y = writable(call(x, *args, **kwargs))
        y = self.add_terms(module, x, y, stack)
        bias = stack.bias()
        return y if bias is None else self.channels_first(self.channels_last(y).add_(bias))

    def add_terms(self, module: Any, x: Tensor, y: Tensor, stack: DeviceStack) -> Tensor:
        if stack.up is not None and stack.down is not None:
            hidden = functional.linear(x, stack.down).mul_(stack.ranks)
            if _takes_products(y, hidden, stack.up):
                y.view(-1, y.shape[-1]).addmm_(hidden.reshape(-1, hidden.shape[-1]), stack.up.T)
            else:
                y = y.add_(functional.linear(hidden, stack.up))
        for index, term in enumerate(stack.terms):
            kronecker, rows = _as_kronecker(term)
            if kronecker is not None and _takes_products(y, x, kronecker.w1):
                _add_kronecker(y.view(-1, y.shape[-1])[:, rows], x, kronecker, stack.weights[index])
            elif not isinstance(term, Relative):
                y = y.addcmul_(term.product(x), stack.weights[index])
        return y

    def run_relative(self, forward: Callable[[Tensor], Tensor], x: Tensor, stack: DeviceStack) -> Tensor:
        """The layer's output with every left · W · right added."""
        terms = [(term, stack.weights[index]) for index, term in enumerate(stack.terms) if isinstance(term, Relative)]
        shifted = x
        for term, weight in terms:
            if term.left is None and term.right is not None:
                shifted = torch.addcmul(shifted, self.on_input(term.right, x), weight)
        y = self.channels_last(forward(shifted))
        plain = None
        if any(term.right is None for term, _ in terms):
            plain = self.without_bias(y if shifted is x else self.channels_last(forward(x)))
        for term, weight in terms:
            if term.left is not None and term.right is not None:
                turned = self.without_bias(self.channels_last(forward(self.on_input(term.right, x))))
                y = torch.addcmul(y, term.left.apply(turned), weight)
            elif term.left is not None and plain is not None:
                y = torch.addcmul(y, term.left.apply(plain), weight)
        return writable(self.channels_first(y))

    def without_bias(self, y: Tensor) -> Tensor:
        return y if self.base_bias is None else y - self.base_bias.to(y.device, y.dtype)

    def on_input(self, right: Term, x: Tensor) -> Tensor:
        return right.apply(x)

    def channels_last(self, y: Tensor) -> Tensor:
        return y

    def channels_first(self, y: Tensor) -> Tensor:
        return y


def _takes_products(y: Tensor, x: Tensor, factor: Tensor) -> bool:
    """Whether a matrix product of these can be summed straight into the output, which saves two passes over it."""
    return y.dtype == x.dtype == factor.dtype and y.is_contiguous() and not y.requires_grad


def _as_kronecker(term: Term) -> tuple[Kronecker | None, slice]:
    """A Kronecker term whose `w1` doesn't widen the input, and the rows of the layer that it changes."""
    rows = slice(None)
    if isinstance(term, Framed) and term.rows.window is not None and term.cols.is_identity:
        rows = term.rows.window
        term = term.inner
    return (term if isinstance(term, Kronecker) and term.w1.shape[0] <= term.w1.shape[1] else None), rows


def _add_kronecker(y: Tensor, x: Tensor, term: Kronecker, strength: Tensor) -> None:
    """y (tokens, out) += x · (w1 ⊗ w2)ᵀ. With `w1` applied first, the large product can go straight into y."""
    chunks, w2 = x.reshape(len(y), term.w1.shape[1], term.w2.shape[1]), term.w2
    if isinstance(w2, LowRank):
        chunks, w2 = functional.linear(chunks, w2.down), w2.up
    mixed = _mixed(chunks, term.w1 * strength).to(y.dtype)  # autocast may have chosen another dtype
    blocks = y.unflatten(1, (term.w1.shape[0], len(w2)))
    if y.is_contiguous():
        blocks.flatten(0, 1).addmm_(mixed.flatten(0, 1), w2.T)
    else:
        blocks.transpose(0, 1).baddbmm_(mixed.transpose(0, 1), w2.T.expand(term.w1.shape[0], -1, -1))


def _mixed(chunks: Tensor, w1: Tensor) -> Tensor:
    """w1 (a, c) times each token's chunks (tokens, c, width). A small `w1` is repeated to take several at once."""
    tokens, count, width = chunks.shape
    together, rows = MIX_SIZE // count, len(w1)
    if together > 1 and tokens > MIX_SIZE and tokens % together == 0:
        w1 = torch.kron(torch.eye(together, dtype=w1.dtype, device=w1.device), w1)
        chunks = chunks.reshape(-1, together * count, width)
    return torch.bmm(w1.expand(len(chunks), -1, -1), chunks).view(tokens, rows, width)


class ConvBranch(LinearBranch):
    """The branch of a convolution: `down` runs with the layer's stride and padding, and `up` as a 1×1 kernel."""

    def __init__(self, layer: Layer, loader: StackLoader, stack: Stack) -> None:
        super().__init__(layer, loader, stack)
        self.shape = layer.shape
        self.channels = 1 - len(layer.shape)

    def add_terms(self, module: Any, x: Tensor, y: Tensor, stack: DeviceStack) -> Tensor:
        if stack.up is not None and stack.down is not None:
            groups, points = module.groups, (1,) * (len(self.shape) - 2)
            down = stack.down.view(-1, *self.shape[1:])
            hidden = module._conv_forward(x, down if groups == 1 else down.repeat(groups, 1, *points), None)
            hidden = hidden.mul_(stack.ranks.repeat(groups).view(-1, *points))
            convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[len(points) - 1]
            y = y.add_(convolve(hidden, stack.up.view(*stack.up.shape, *points), groups=groups))
        for index, term in enumerate(stack.terms):
            if not isinstance(term, Relative):
                kernel = term.matrix(x.dtype).reshape(self.shape)
                y = y.addcmul_(module._conv_forward(x, kernel, None), stack.weights[index])
        return y

    def on_input(self, right: Term, x: Tensor) -> Tensor:
        gains = right.apply(x.new_ones(right.shape[1])).view(self.shape[1], -1)[:, 0]
        return self.channels_first(self.channels_last(x) * gains)

    def channels_last(self, y: Tensor) -> Tensor:
        return y.movedim(self.channels, -1)

    def channels_first(self, y: Tensor) -> Tensor:
        return y.movedim(-1, self.channels)


class TransposedConvBranch(ConvBranch):
    """The branch of a transposed convolution: all terms are summed into one kernel."""

    def add_terms(self, module: Any, x: Tensor, y: Tensor, stack: DeviceStack) -> Tensor:
        dims = len(self.shape) - 2
        strides = module.stride, module.padding, module.kernel_size, dims, module.dilation
        padding = module._output_padding(x, list(y.shape[-dims:]), *strides)
        convolve = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)[dims - 1]
        kernel = summed(stack).to(x.dtype).reshape(self.shape)
        return y.add_(convolve(x, kernel, None, module.stride, module.padding, padding, module.groups, module.dilation))


class EmbeddingBranch(LinearBranch):
    """The branch of an embedding: only the rows that were looked up are computed."""

    def __call__(self, call: Callable[..., Any], module: Any, ids: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        y = writable(call(ids, *args, **kwargs))
        stack = self.loader.on(y.device, y.dtype)
        scale = getattr(module, "scalar_embed_scale", 1.0)  # SDNQ multiplies the looked-up rows by it
        if stack.up is not None and stack.down is not None:
            y = y.add_(functional.embedding(ids, stack.up).mul_(stack.ranks) @ stack.down, alpha=scale)
        for index, term in enumerate(stack.terms):
            rows = term.select(ids.flatten()).matrix(y.dtype).reshape(y.shape)
            y = y.addcmul_(rows, stack.weights[index], value=scale)
        return y


def summed(stack: DeviceStack) -> Tensor:
    """The whole ΔW in float32, for a stack with at least one term and no relative one."""
    matrices = [term.matrix(torch.float32) * stack.weights[index] for index, term in enumerate(stack.terms)]
    if stack.up is not None and stack.down is not None:
        matrices.append((stack.up * stack.ranks) @ stack.down.float())
    return sum(matrices[1:], matrices[0])


def writable(y: Tensor) -> Tensor:
    """Some quantized layers return an inference tensor, or a view made under `no_grad`.

    Neither can be changed in place outside that mode.
    """
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return y
    return y.clone() if y.is_inference() or (torch.is_grad_enabled() and y._base is not None) else y
