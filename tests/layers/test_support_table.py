"""Every family over every layer kind and route. What to expect is read from the tables in docs/supported.md.

The files are written by lycoris-lora and PEFT, and the truth is their forward on the layer's dense weight.
"""

import math
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

import loragraft
from loragraft.layers import kinds
from loragraft.layers.discovery import discover
from tests.kernels.conftest import kernels  # noqa: F401 (a fixture)
from tests.support import oracles
from tests.support.layers import KINDS, float_linear

FAMILIES = {  # an oracle's family: its columns in the table
    "locon": ["LoRA"],
    "peft-lora-bias": ["LoRA"],
    "loha": ["LoHa"],
    "lokr": ["LoKr"],
    "lokr-whole": ["LoKr"],
    "dora": ["DoRA"],
    "dora-input": ["DoRA"],
    "dora-lokr": ["DoRA", "LoKr"],
    "oft": ["OFT"],
    "peft-oft": ["OFT"],
    "boft": ["BOFT"],
    "glora": ["GLoRA"],
    "ia3": ["IA3"],
    "ia3-input": ["IA3"],
    "peft-ia3": ["IA3"],
    "full": ["Diff"],
}
LOW_RANK = {"LoRA", "GLoRA", "DoRA", "IA3"}
"""Besides gains, these have no more than RANK ranks, so there is nothing to compress."""
THROUGH_THE_LAYER = {"DoRA", "IA3", "OFT", "BOFT"}
"""These rescale or rotate what the layer computes, its input's quantization noise included."""
CELLS = ("exact", "SVD", "branch")
FUSED = ("sdnq-uint4-bf16", "gguf-q8-bf16", "bnb-fp4-bf16", "fp8-cast-e5m2-bf16", "fp8-row-scales")
"""A layer of each kind that has the fused route."""
RANK, SIZE = 8, 0.25
FLOAT32 = 2e-3
"""Of the change."""
NOISE = {torch.bfloat16: 3.4e-3, torch.float16: 3.4e-3 / 8}
"""Of an output: what SDNQ's own bfloat16 layers with an adapter measure against float64. float16 has 3 more bits."""


def documented(second_column):
    """The rows of the manual's table whose columns start with "Kind" and this one, its header first."""
    text = (Path(__file__).parents[2] / "docs" / "supported.md").read_text(encoding="utf-8")
    found = re.search(rf"^\| Kind \| {second_column} \|.*?\n\n", text, re.MULTILINE | re.DOTALL)
    lines = found[0].strip().splitlines()
    header, _, *rows = ([cell.replace("`", "").strip() for cell in line.strip("|").split("|")] for line in lines)
    return header, *rows


@cache
def table():
    """{(kind, route): {column: cell}}"""
    header, *rows = documented("Route")
    every_kind = [kind for names, _ in documented("Layers")[1:] for kind in names.split(", ")]
    return {
        (kind, route): dict(zip(header[2:], cells, strict=True))
        for name, route, *cells in rows
        for kind in (every_kind if name == "every kind below" else name.split(", "))
    }


@cache
def built(name):
    """A model with that layer, and the same as a float model."""
    kind, linear = KINDS[name], float_linear()
    layer, weight = kind(linear)
    bias = None if kind.kind == "higgs" else linear.bias.to(kind.dtype)
    model = nn.ModuleDict({"layer": layer, "norm": nn.LayerNorm(4, dtype=kind.dtype)})
    return model, oracles.tree({"layer": oracles.linear(weight, bias)})


@cache
def white_rows():
    """Every direction once, so that error energy is what `retained` counts without calibration."""
    return torch.linalg.qr(torch.randn(256, 256, generator=torch.Generator().manual_seed(0)))[0].contiguous() * 16


class Case:
    def __init__(self, name, family, folder):
        self.kind, self.family, self.columns = KINDS[name], family, set(FAMILIES[family])
        self.model, self.twin = built(name)
        self.oracle = oracles.write(family, folder, self.twin)
        self.inputs = [white_rows().view(2, 128, 256).to(self.kind.dtype)]
        if self.kind.noisy and family != "peft-oft":  # one-hot rows come through its quantizer all but unchanged
            self.inputs.append(torch.eye(256, dtype=self.kind.dtype) * 16)
        self.bases = [self.model.layer(x) for x in self.inputs]
        self.strength = float(SIZE * self.bases[0].float().norm() / self.oracle.change("layer", self.inputs[0]).norm())

    def run(self, route, mode):
        settings = loragraft.Settings(mode=mode, route=route, rank=RANK, calibration="off", capture=False)
        graft = loragraft.attach(self.model, settings)
        try:
            report = graft.apply({self.oracle.path: self.strength})
            (row,) = report.layers
            assert not report.skipped
            for x, base in zip(self.inputs, self.bases, strict=True):
                self.check(x, base.float(), row.retained)
        finally:
            graft.detach()
        assert torch.equal(self.model.layer(self.inputs[0]), self.bases[0])
        return row

    def check(self, x, base, retained):
        change = self.strength * self.oracle.change("layer", x)
        of_weight = change - self.strength * self.oracle.change("layer", torch.zeros_like(x))
        output = self.model.layer(x)
        assert output.dtype == x.dtype
        missed = (output.float() - base - change).norm()
        assert abs(missed - math.sqrt(1 - retained) * of_weight.norm()) < self.limit(x, base, change)

    def limit(self, x, base, change):
        """A change is the difference of two outputs, so it carries √2 times their noise."""
        noise = NOISE.get(self.kind.rounds or self.kind.dtype)
        limit = FLOAT32 * change.norm() if noise is None else math.sqrt(2) * noise * base.norm()
        if self.kind.noisy and self.columns & THROUGH_THE_LAYER:  # the adapted layer's noise is a new, larger draw
            limit += math.hypot(1, 1 + SIZE) * (base - self.twin.layer(x.float())).norm()
        return limit

    def follow_the_table(self, route, asked):
        cell = max((table()[self.kind.kind, route][column] for column in self.columns), key=CELLS.index)
        whole, compressed = self.run(asked, "exact"), self.run(asked, "svd")
        assert (whole.route, whole.exact, whole.retained) == (route if cell == "exact" else "branch", True, 1)
        assert compressed.route == ("branch" if cell == "branch" else route)
        assert compressed.exact == (self.columns <= LOW_RANK) == (compressed.retained == 1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_family_on_kind(tmp_path, name, family):
    case = Case(name, family, tmp_path)
    for route in case.kind.routes:
        case.follow_the_table(route, route)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off; tests/kernels runs on the GPU")
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_family_on_the_fused_route(tmp_path, kernels, family):  # noqa: F811
    name = FUSED[list(FAMILIES).index(family) % 4]  # the code that adds terms is the same for all
    Case(name, family, tmp_path).follow_the_table("fused", "auto")


def test_the_table_has_every_kind_route_and_family_and_no_other():
    tested = {(kind.kind, route) for kind in KINDS.values() for route in kind.routes}
    assert set(table()) == tested | {(KINDS[name].kind, "fused") for name in FUSED}
    only_in_comfyui = {"comfy-quantized"}  # tests/comfyui/test_layers.py has every family on it
    assert {kind for kind, _ in tested} | only_in_comfyui == {kind.kind for kind in kinds.KINDS}
    assert all(set(row) == set().union(*FAMILIES.values()) for row in table().values())
    assert set(oracles.ONE_OF_EACH) <= set(FAMILIES)


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_has_the_routes_in_the_table(name):
    layer = discover(built(name)[0]).layers[0]
    assert layer.kind == KINDS[name].kind
    in_the_table = {route for kind, route in table() if kind == layer.kind}
    has_its_own_forward = name in ("fp8-self-cast", "fp8-block-scales", "fp8-one-scale")
    assert {route.name for route in layer.routes} == in_the_table - ({"fused"} if has_its_own_forward else set())
