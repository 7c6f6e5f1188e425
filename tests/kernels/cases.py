"""Real quantized linears, terms with their dense matrices written out, and a way to put them on a route."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
from sdnq import SDNQConfig, apply_sdnq_to_module

from loragraft.deltas import Delta, Diagonal, Hadamard, Kronecker, LowRank, Relative, Term
from loragraft.layers.discovery import Model
from loragraft.routes.stack import Stack
from loragraft.routes.strengths import Strengths
from tests.support.layers import float_linear

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@dataclass
class Change:
    term: Term
    matrix: torch.Tensor
    strength: float = 1.0


class LayerCase:
    """A model of one layer. Factors are drawn in its dtype, so that the float64 reference holds the same numbers."""

    def __init__(self, model, dtype, base=None):
        self.model, self.dtype = model, dtype
        (self.module,) = model.values()
        (self.layer,) = (layer for layer in Model(roots={"": model}).layers if layer.op == "linear")
        self.size = self.layer.size
        self.generator = torch.Generator(DEVICE).manual_seed(self.size[0] * self.size[1])
        self.base = (self.layer.weight() if base is None else base).to(DEVICE, torch.float64)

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

    def without_own_forward(self):
        """Within it, the layer's own forward raises: a fall back to the branch can't pass for the kernel."""
        return patch.object(type(self.module), "forward", side_effect=AssertionError("the layer's own forward ran"))

    @contextmanager
    def hosting(self, route, changes, bias=None):
        """Yields the strengths."""
        terms = [change.term for change in changes]
        assert not terms or route.cost(self.layer, terms) is not None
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


class Case(LayerCase):
    """An SDNQ linear."""

    def __init__(self, rows, columns, weights_dtype="uint4", dtype=torch.bfloat16, name="to_q", bias=True, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            linear = torch.nn.Linear(columns, rows, bias=bias, device=DEVICE, dtype=dtype).requires_grad_(False)
            options = {"minimum_allowed_numel": 1, "minimum_allowed_channel_size": 1} | options
            config = SDNQConfig(weights_dtype=weights_dtype, **options)
            model, config = apply_sdnq_to_module(torch.nn.ModuleDict({name: linear}), config)
        model.quantization_config = config
        super().__init__(model, dtype)


def other_case(rows, columns, build, dtype):
    """A linear from one of `tests.support.layers`' builders."""
    module, weight = build(float_linear(columns, rows).to(dtype))
    return LayerCase(torch.nn.ModuleDict({"to_q": module}).to(DEVICE), dtype, weight.detach())


def gguf_case(rows, columns, name, dtype):
    """Random blocks, since the gguf package can't quantize to most formats. It does decode them, for the reference."""
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows, columns // block, size), dtype=np.uint8)
    two_scales = name in ("Q2_K", "Q4_K", "Q5_K", "Q4_1", "Q5_1")
    first = {"Q2_K": 40, "Q3_K": 54, "Q6_K": 104}.get(name, 0)
    scales = blocks.view(np.float16)[..., first : first + 1 + two_scales]
    scales[:] = random.normal(0, 1e-3, scales.shape)
    codes = blocks.reshape(rows, -1)
    module = GGUFLinear(columns, rows, compute_dtype=dtype)
    module.weight = GGUFParameter(torch.from_numpy(codes).to(DEVICE), quant_type=kind)
    return LayerCase(torch.nn.ModuleDict({"to_q": module}), dtype, torch.from_numpy(gguf.dequantize(codes, kind)))


def product(term):
    return term.up.double() @ term.down.double()
