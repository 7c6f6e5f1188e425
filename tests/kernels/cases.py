"""Real SDNQ linears, terms with their dense matrices written out, and a way to put them on a route."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from sdnq import SDNQConfig, apply_sdnq_to_module

from loragraft.deltas import Delta, Diagonal, Hadamard, Kronecker, LowRank, Relative, Term
from loragraft.layers.discovery import Model
from loragraft.routes.stack import Stack
from loragraft.routes.strengths import Strengths

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@dataclass
class Change:
    term: Term
    matrix: torch.Tensor
    strength: float = 1.0


class Case:
    """One layer. Factors are drawn in its dtype, so that the float64 reference holds the same numbers."""

    def __init__(self, rows, columns, weights_dtype="uint4", dtype=torch.bfloat16, name="to_q", bias=True, **options):
        self.size, self.dtype = (rows, columns), dtype
        self.generator = torch.Generator(DEVICE).manual_seed(rows * columns)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            linear = torch.nn.Linear(columns, rows, bias=bias, device=DEVICE, dtype=dtype).requires_grad_(False)
            options = {"minimum_allowed_numel": 1, "minimum_allowed_channel_size": 1} | options
            config = SDNQConfig(weights_dtype=weights_dtype, **options)
            self.model, config = apply_sdnq_to_module(torch.nn.ModuleDict({name: linear}), config)
        self.model.quantization_config = config
        self.module = self.model[name]
        (self.layer,) = (layer for layer in Model(roots={"": self.model}).layers if layer.kind == "sdnq")
        self.base = self.layer.weight().double()

    def noise(self, *shape, size=1.0):
        return (torch.randn(shape, generator=self.generator, device=DEVICE) * size).to(self.dtype)

    def pair(self, rank, size=None, spread=0.1):
        rows, columns = size or self.size
        return LowRank(self.noise(rows, rank, size=spread), self.noise(rank, columns, size=rank**-0.5))

    def low_rank(self, rank, strength=0.7):
        term = self.pair(rank)
        return Change(term.scaled(0.5), 0.5 * product(term), strength)

    def hadamard(self, first, second, strength=-0.6):
        term = Hadamard(self.pair(first), self.pair(second, spread=1.0))
        return Change(term, product(term.first) * product(term.second), strength)

    def kronecker(self, factor, rank=None, size=None, strength=1.3):
        rows, columns = size or self.size
        w1, block = self.noise(*factor), (rows // factor[0], columns // factor[1])
        w2 = self.noise(*block, size=0.05) if rank is None else self.pair(rank, block)
        return Change(
            Kronecker(w1, w2), torch.kron(w1.double(), w2.double() if rank is None else product(w2)), strength
        )

    def gain(self, axis, strength=0.8):
        values = self.noise(self.size[axis], size=0.5)
        side = {("left", "right")[axis]: Diagonal(values, scale=0.5)}
        return Change(Relative(self.size, **side), self.base * 0.5 * values.double().unsqueeze(1 - axis), strength)

    def expected(self, changes):
        return self.base + sum(change.strength * change.matrix for change in changes)

    def expected_output(self, changes, x):
        bias = 0 if self.module.bias is None else self.module.bias.double()
        return x.double() @ self.expected(changes).T + bias

    def without_sdnq(self):
        """Within it, SDNQ's own forward raises: a fall back to the branch can't pass for the kernel."""
        return patch.object(self.module, "forward_func", side_effect=AssertionError("the layer's own forward ran"))

    @contextmanager
    def hosting(self, route, changes, bias=None):
        """Yields the strengths."""
        terms = [change.term for change in changes]
        assert route.cost(self.layer, terms) is not None
        strengths = Strengths()
        deltas = [Delta((term,)) for term in terms] + ([] if bias is None else [Delta(bias=bias)])
        stack = Stack([(delta, slot) for slot, delta in enumerate(deltas)], strengths)
        strengths.set([change.strength for change in changes] + [1.0])
        mount = route.build(self.layer, stack)
        mount.install()
        try:
            yield strengths
        finally:
            mount.remove()


def product(term):
    return term.up.double() @ term.down.double()
