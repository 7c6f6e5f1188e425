"""On a GPU most layers are hooked only in the forwards that sample them. A CPU is scheduled like one here."""

import gc
import weakref

import pytest
import torch
from torch import nn

from loragraft.calibration.capture import schedule
from tests.calibration.support import (
    attach,
    correlated,
    finishes_and_frees_its_sums,
    generate,
    is_hooked,
    seeded,
    statistic,
    true_moment,
)
from tests.support.files import write_lora
from tests.support.models import error, snapshot

ROWS, DEPTH = 256, 9
SAMPLED = [0, 5, 13, 18, 26, 34, 39, 47]
BLOCKS = [f"blocks.{index}" for index in range(DEPTH)]


@pytest.fixture(autouse=True)
def accelerated(monkeypatch):
    monkeypatch.setattr(schedule, "sampling_plan", lambda rows, _, plan=schedule.sampling_plan: plan(rows, True))


class Stack(nn.Module):
    """Each block reads its own copy of the input."""

    def __init__(self):
        super().__init__()
        self.time, self.looped, self.unused, self.last = (nn.Linear(96, 96) for _ in range(4))
        self.blocks = nn.ModuleList(nn.Linear(96, 96) for _ in range(DEPTH))

    def forward(self, x, timestep=None, skipped=(), vector=None):
        y = self.time(x.mean(1) if vector is None else vector) + self.looped(x + 0) + self.looped(3 * x)
        for index, block in enumerate(self.blocks):
            if index not in skipped:
                y = y + block(x.clone())
        return self.last(y)


def step(seed):
    return correlated(ROWS, seed=seed)


def saw(graft, name, steps):
    found, moment = statistic(graft, name), true_moment(*map(step, steps))
    return found.tokens == len(steps) * ROWS and error(found.rms.square(), moment.diagonal()) < 1e-5


def test_between_samples_only_the_counting_layers_are_hooked_and_no_trace_is_left():
    model = seeded(Stack)
    before, expected = snapshot(model), [model(step(seed)) for seed in range(48)]
    graft, wrapped = attach(model), []
    for seed in range(48):
        wrapped.append(sum(map(is_hooked, model.blocks)))
        assert seed == 1 or graft.calibrator.status().forwards == seed
        assert torch.equal(model(step(seed)), expected[seed])
    assert [seed for seed, count in enumerate(wrapped) if count > 2] == sorted([*SAMPLED, 1])
    assert snapshot(model) == before and not is_hooked(model)
    assert statistic(graft, "time").tokens == 48 and statistic(graft, "unused") is None
    assert all(saw(graft, name, SAMPLED) for name in BLOCKS)


def test_a_layer_in_a_loop_is_seen_on_each_of_its_calls():
    model, x = seeded(Stack), step(0)
    graft = attach(model)
    for _ in range(48):
        model(x)
    assert 4 < statistic(graft, "looped").rms.square().sum() / true_moment(x).trace() < 6  # the mean of 1 and 9


@pytest.mark.parametrize("cached", [range(1, DEPTH), range(1, 3), range(3, 5)])
def test_layers_that_a_step_cache_skips_are_still_sampled(cached):
    model, forwards = seeded(Stack), 0
    graft = attach(model)
    while is_hooked(model):
        model(step(forwards), skipped=cached if forwards > 2 and forwards % 3 else ())
        forwards += 1
    assert forwards < schedule.MAX_FORWARDS and min(statistic(graft, name).tokens for name in BLOCKS) >= 7 * ROWS


def test_the_others_are_still_sampled_when_most_counting_layers_stop():
    model, forwards = seeded(Stack), 0
    graft = attach(model)
    while is_hooked(model):
        model(step(0), skipped=range(1, DEPTH) if forwards > 2 else ())
        forwards += 1
    assert forwards <= schedule.MAX_FORWARDS + 1 and statistic(graft, "blocks.0").tokens >= 8 * ROWS


@pytest.mark.parametrize(("steps", "least", "most"), [(4, 48, 48), (30, 48, 48), (44, 48, 48), (100, 88, 100)])
def test_only_a_first_generation_is_followed_to_its_end(steps, least, most):
    model, forwards = seeded(Stack), 0
    attach(model)
    while is_hooked(model):
        model(step(0), torch.tensor(1 - forwards % steps / steps))
        forwards += 1
    assert least <= forwards <= most


@pytest.mark.parametrize("change", ["adapter", "offload", "compile"])
def test_a_layer_that_is_changed_while_unhooked_is_sampled_all_the_same(change, tmp_path):
    model = seeded(Stack)
    graft, graphs = attach(model), []
    generate(model, 8, ROWS)
    assert not is_hooked(model.blocks[0])
    if change == "adapter":
        write_lora(tmp_path / "a.safetensors", model, BLOCKS)
        graft.apply({tmp_path / "a.safetensors": 1.0})
    elif change == "offload":
        pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    else:
        torch.compiler.reset()
        model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    outputs = [model(step(0)) for _ in range(41)]
    assert all(torch.equal(output, outputs[0]) for output in outputs) and len(graphs) <= 3
    assert all(7 * ROWS <= statistic(graft, name).tokens <= 9 * ROWS for name in BLOCKS)


def test_an_interrupted_capture_leaves_no_trace_and_resumes_its_schedule(tmp_path):
    for steps in (range(20), range(20, 48)):
        model = seeded(Stack)
        graft = attach(model, tmp_path)
        generate(model, len(steps), ROWS, steps.start)
        if steps.stop < 48:
            graft.calibrator.close()
        assert not is_hooked(model)
    assert statistic(graft, "time").tokens == 48 and all(saw(graft, name, SAMPLED) for name in BLOCKS)


def test_a_few_row_buffer_that_is_refilled_loses_calls_but_gives_no_wrong_one():
    model, buffer = seeded(Stack), torch.empty(1, 96)
    graft = attach(model)
    for seed in range(48):
        model(step(0), vector=buffer.zero_().index_fill_(1, torch.tensor(seed), 1))
    found = statistic(graft, "time")
    assert found.tokens > 40 and found.rms.count_nonzero() == found.tokens


def test_a_partly_unhooked_model_and_its_sums_are_freed():
    model = seeded(Stack)
    graft = attach(model)
    assert finishes_and_frees_its_sums(graft, model, ROWS)
    graft.calibrator.restart()
    generate(model, 3, ROWS)
    block = weakref.ref(model.blocks[0])
    del model
    gc.collect()
    assert block() is None
