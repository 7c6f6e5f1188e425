"""Layers whose few-row inputs are equal without being one tensor, as each block's modulation."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from loragraft.calibration.capture import buffers, capture
from tests.calibration.support import attach, correlated, is_hooked, seeded, statistic, true_moment
from tests.support.models import error, run_flux, tiny_flux


class Modulated(nn.Module):
    """`second` computes what `first` is given, and `third` reads the same tensor as `second`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.other, self.out = (nn.Linear(96, 96) for _ in range(5))

    def forward(self, vector, another):
        y = self.first(functional.silu(vector))
        again = functional.silu(vector)
        return self.out(y + self.second(again) + self.third(again) + self.other(functional.silu(another)).mean(1))


def vector(seed, rows=1):
    return correlated(rows, seed=seed)


def holds(graft, name, inputs):
    found, inputs = statistic(graft, name), [functional.silu(x) for x in inputs]
    tokens = sum(x.shape[1] for x in inputs)
    return found.tokens == tokens and error(found.rms.square(), true_moment(*inputs).diagonal()) < 1e-5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_with_equal_inputs_are_unhooked_and_get_the_whole_statistic(mode):
    model, firsts, others = seeded(Modulated), list(map(vector, range(48))), list(map(vector, range(100, 148)))
    graft = attach(model)
    for step, inputs in enumerate(zip(firsts, others, strict=True)):
        assert graft.calibrator.status().forwards == step
        assert is_hooked(model.first) and is_hooked(model.other) and is_hooked(model.second) == (step < 4)
        with mode():
            model(*inputs)
    assert all(holds(graft, name, firsts) for name in ("first", "second", "third")) and holds(graft, "other", others)
    assert not is_hooked(model)


@pytest.mark.parametrize("case", ["constant at first", "one bit", "one large call"])
def test_inputs_that_only_look_alike_stay_apart(case):
    firsts, others = list(map(vector, range(48))), list(map(vector, range(100, 148)))
    if case == "constant at first":
        firsts[:4] = [vector(0)] * 4
    others[:4] = [x.clone() for x in firsts[:4]]
    if case == "one bit":
        others[2].view(torch.int32)[0, 0, -1] ^= 1 << 8
    if case == "one large call":
        firsts[1], others[1] = vector(1, rows=9), vector(101, rows=9)
    model = seeded(Modulated)
    graft = attach(model)
    for inputs in zip(firsts, others, strict=True):
        model(*inputs)
    assert holds(graft, "first", firsts) and holds(graft, "other", others)


@pytest.mark.parametrize("on_their_way", [1, 4])
def test_no_copy_is_waited_for(on_their_way, monkeypatch):
    made, start, wait = [], buffers.HostCopy.__init__, buffers.HostCopy.wait

    def arrived(transfer):
        return transfer not in made[-on_their_way:]

    model = seeded(Modulated)
    graft, early = attach(model), []
    with monkeypatch.context() as patch:
        patch.setattr(buffers.HostCopy, "__init__", lambda self, tensor: made.append(self) or start(self, tensor))
        patch.setattr(buffers.HostCopy, "arrived", arrived)
        patch.setattr(buffers.HostCopy, "wait", lambda self: early.append(not arrived(self)) or wait(self))
        for step in range(4):
            model(vector(step), vector(100 + step))
    assert not any(early) and is_hooked(model.second) == (on_their_way == 4) and is_hooked(model.other)
    for step in range(4, 48):
        model(vector(step), vector(100 + step))
    assert holds(graft, "second", list(map(vector, range(48))))


def test_sharing_equal_inputs_in_a_compiled_model_costs_no_graph():
    torch.compiler.reset()
    model, graphs = seeded(Modulated), []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    graft = attach(model)
    for step in range(48):
        model(vector(step), vector(100 + step))
    assert len(graphs) == 1 and statistic(graft, "second") is statistic(graft, "first")
    assert holds(graft, "third", list(map(vector, range(48))))


def test_on_flux_every_layer_gets_what_it_would_get_alone(tmp_path, monkeypatch):
    def captured(folder):
        model = tiny_flux()
        graft = attach(model, tmp_path / folder)
        for step in range(48):
            run_flux(model, step)
        return graft.calibrator.current().statistics

    joined = captured("joined")
    monkeypatch.setattr(capture, "SAME_VALUE_FORWARDS", 0)
    alone = captured("alone")
    assert joined.keys() == alone.keys()
    for key, found in joined.items():
        assert torch.equal(found.rms, alone[key].rms) and torch.equal(found.basis(), alone[key].basis()), key
    modulations = [key for key in joined if "norm" in key]
    assert len({id(joined[key]) for key in modulations}) == 1 < len({id(alone[key]) for key in modulations})
