"""The in-place route, for where Triton doesn't run: torch adds the terms to the weight that a layer decodes anyway.

That work is the same for any number of tokens, while a branch's grows with them. So each call takes the cheaper way.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Diagonal, Hadamard, Kronecker, LowRank, Relative, Term
from loragraft.routes.base import Mount
from loragraft.routes.branch import Branch, LinearBranch, writable
from loragraft.routes.intercept import InterceptorMount, has_foreign_forward
from loragraft.routes.stack import DeviceStack, Stack, StackLoader
from loragraft.routes.work import BYTE, expected_tokens

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer

MIN_ELEMENTS = 512 * 512
"""A smaller layer takes too little of a step to gain from this route."""
LAUNCHES = 1 << 30
"""The time that Python takes for a branch's further calls, in multiply-adds: about 40 µs. A CPU does next to none
in that time."""
ELEMENT = 2 * BYTE
"""Reading or writing one 16-bit value, in multiply-adds."""


class DecodedWeight(NamedTuple):
    """What a layer's forward would multiply by, (out, in), and its bias.

    up, down: factors of the layer's own that are still to be added, so that one product adds them and the adapters'.
    """

    weight: Tensor
    bias: Tensor | None
    up: Tensor | None = None
    down: Tensor | None = None


class WeightDecoder(ABC):
    """The first half of a linear's own forward, for `InPlace`. Each format that has a dense weight supplies one."""

    makes_copy = True
    """False if `decode` gives a tensor that the layer keeps, which must not be written."""

    def applies(self, module: Any) -> bool:
        """Whether the layer, as it is set up now, decodes its weight and calls `linear`."""
        return True

    def has_factors(self, module: Any) -> bool:
        """Whether `decode` leaves factors to add."""
        return False

    def is_faster(self, module: Any) -> bool:
        """Whether `decode` beats the layer's own decoding, so that even a call that branches gains from it."""
        return False

    @abstractmethod
    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        """It is called where the forward would be, so offload hooks have brought the module's tensors."""


class InPlace(Branch):
    """The route of a large linear that has a `WeightDecoder`. It carries all terms but rotations.

    It states a branch's cost, and a layer lists it just before `Branch`. So it replaces a branch, never a kernel.
    """

    name = "in-place"

    def __init__(self, decoder: WeightDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    @staticmethod
    def suits(layer: Layer) -> bool:
        return layer.op == "linear" and math.prod(layer.size) >= MIN_ELEMENTS

    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        """None also where a branch around the layer's own forward would be cheaper for the tokens expected there."""
        if not terms:
            return None
        if not self.decoder.makes_copy and all(isinstance(term, LowRank) for term in terms):
            return None  # copying the weight for one thin product would undo the gain
        if not _can_add(terms, layer.size) or not self.decoder.applies(layer.module):
            return None
        branches = expected_tokens(layer.name) < self._least_tokens(layer, terms)
        if (branches and not self.decoder.is_faster(layer.module)) or has_foreign_forward(layer.module):
            return None
        return super().cost(layer, terms)

    def build(self, layer: Layer, stack: Stack) -> Mount:
        loader = StackLoader(stack, layer.device, layer.dtype)
        least_tokens = self._least_tokens(layer, [*stack.low_rank, *stack.others])
        return InterceptorMount(layer.module, InPlaceLinear(layer, loader, stack, self.decoder, least_tokens))

    def _least_tokens(self, layer: Layer, terms: Sequence[Term]) -> float:
        """From this many on, changing the weight is less work than a branch."""
        work = self._weight_work(layer, terms) * math.prod(layer.size)
        launches = 0 if layer.device.type == "cpu" else LAUNCHES
        return (work - launches) / _branch_work(terms, layer.size)

    def _weight_work(self, layer: Layer, terms: Sequence[Term]) -> int:
        """In multiply-adds for each element of the weight."""
        others = [term for term in terms if not isinstance(term, LowRank)]
        work = sum(map(_term_work, others))
        rank = sum(term.rank for term in terms if isinstance(term, LowRank))
        if rank and not self.decoder.has_factors(layer.module):
            work += 2 * ELEMENT
        return work + rank


def _can_add(terms: Sequence[Term], size: tuple[int, int]) -> bool:
    """Every relative term needs the base weight, and one pass has it only for gains that are all on one side."""
    relative = [term for term in terms if isinstance(term, Relative)]
    sides = {(term.left is None, term.right is None) for term in relative}
    one_side = sides in (set(), {(True, False)}, {(False, True)})
    return one_side and all(term.is_gain for term in relative) and all(term.shape == size for term in terms)


def _term_work(term: Term) -> int:
    """Gains and a Kronecker product read and write the weight once. Any other term is first made dense."""
    if isinstance(term, Relative | Kronecker):
        return 2 * ELEMENT
    return 6 * ELEMENT + (term.first.rank + term.second.rank if isinstance(term, Hadamard) else 0)


def _branch_work(terms: Sequence[Term], size: tuple[int, int]) -> int:
    """In multiply-adds for each token. Only the joined low-rank product goes straight into the output."""
    rows, columns = size
    others = sum(not isinstance(term, LowRank) for term in terms)
    moved = others * (columns + 6 * rows) + (columns + 2 * rows if others < len(terms) else 0)
    return sum(term.flops for term in terms) + moved * ELEMENT


class InPlaceLinear(LinearBranch):
    """What `InPlace` runs in place of a layer's forward. With fewer than `least_tokens` it is a branch."""

    def __init__(
        self, layer: Layer, loader: StackLoader, stack: Stack, decoder: WeightDecoder, least_tokens: float
    ) -> None:
        super().__init__(layer, loader, stack)
        self.decoder = decoder
        self.least_inputs = math.ceil(least_tokens * layer.size[1])
        self.strengths = stack.strengths
        factors = [(t.scale, slot) for delta, slot in stack.deltas for t in delta.terms if isinstance(t, LowRank)]
        self.only_factors = factors[0] if len(factors) == 1 else None

    def __call__(self, call: Callable[..., Any], module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        # For a gradient, the graph would keep every dense weight alive.
        if x.requires_grad or args or kwargs or not self.decoder.applies(module):
            return super().__call__(call, module, x, *args, **kwargs)
        if x.numel() < self.least_inputs:
            base = partial(self._base_output, module) if self.decoder.is_faster(module) else call
            return super().__call__(base, module, x)
        with torch.no_grad():
            decoded = self.decoder.decode(module, x)
            stack = self.loader.on(x.device, decoded.weight.dtype)
            weight = _adapted(decoded, stack, self.decoder.makes_copy, self._common_strength(x))
            y = functional.linear(x, weight, decoded.bias)
            bias = stack.bias()
            return y if bias is None else y.add_(bias)

    def _base_output(self, module: Any, x: Tensor) -> Tensor:
        with torch.no_grad():
            weight, bias, up, down = self.decoder.decode(module, x)
            return functional.linear(x, weight if up is None or down is None else weight.addmm_(up, down), bias)

    def _common_strength(self, x: Tensor) -> float | None:
        """That of a single low-rank term, as a number, which saves a launch. A graph would keep it for good."""
        if self.only_factors is None or torch.compiler.is_compiling():
            return None
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        scale, slot = self.only_factors
        return scale * self.strengths.values[slot]


def _adapted(decoded: DecodedWeight, stack: DeviceStack, is_copy: bool, strength: float | None) -> Tensor:
    """The weight plus the stack's terms. If the weight is the layer's own, the first of `stack.terms` copies it.

    strength: what all of `stack.ranks` equal, if that is known.
    """
    weight = writable(decoded.weight) if is_copy else decoded.weight
    up, down = decoded.up, decoded.down
    if stack.terms:
        gains = _summed_gains(stack)
        if gains is not None:  # first, since they multiply the base weight alone
            if up is not None and down is not None:
                up, down = (up.addcmul(up, gains), down) if gains.ndim == 2 else (up, down.addcmul(down, gains))
            weight = weight.addcmul_(weight, gains) if is_copy else weight.addcmul(weight, gains)
            is_copy = True
        for index, term in enumerate(stack.terms):
            if not isinstance(term, Relative):
                shape, first, second = _as_product(term, stack.weights[index], weight.dtype)
                add = weight.reshape(shape).addcmul_ if is_copy else weight.reshape(shape).addcmul
                weight, is_copy = add(first, second).view(weight.shape), True
    if stack.up is not None and stack.down is not None:
        if up is None and strength is not None:
            return weight.addmm_(stack.up, stack.down, alpha=strength)
        scaled = torch.mul(stack.up, stack.ranks, out=torch.empty_like(stack.up))
        up = scaled if up is None else torch.cat([up, scaled], 1)
        down = stack.down if down is None else torch.cat([down, stack.down])
    if up is None or down is None:
        return weight
    return weight.addmm_(up, down)


def _summed_gains(stack: DeviceStack) -> Tensor | None:
    """Their offsets from 1 at their strengths: (out, 1) for rows, or (in,) for columns."""
    total = None
    for index, term in enumerate(stack.terms):
        if isinstance(term, Relative):
            side = term.right if term.left is None else term.left
            assert isinstance(side, Diagonal)
            offsets = side.values * (stack.weights[index] if side.scale == 1 else stack.weights[index] * side.scale)
            offsets = offsets if term.left is None else offsets[:, None]
            total = offsets if total is None else total + offsets
    return total


def _as_product(term: Term, strength: Tensor, dtype: torch.dtype) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """A shape for the weight, and two tensors whose elementwise product in that shape is the term at its strength."""
    if isinstance(term, Kronecker):
        (down, across), (height, width) = term.w1.shape, term.w2.shape
        outer = (term.w1 * strength).view(down, 1, across, 1)
        return (down, height, across, width), outer, term.block.dense(dtype).view(height, 1, width)
    if isinstance(term, Hadamard):
        return term.shape, (term.first.up * strength) @ term.first.down, term.second.matrix(dtype)
    return term.shape, term.matrix(dtype), strength
