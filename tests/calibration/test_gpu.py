"""Where tensors really move."""

import pytest
import torch
from torch import nn

from loragraft.calibration.capture import buffers
from tests.calibration.support import (
    Denoiser,
    attach,
    correlated,
    is_hooked,
    second_moment,
    seeded,
    statistic,
    true_moment,
)
from tests.support.models import error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("short", [False, True])
def test_capture_never_waits_and_holds_nothing_when_memory_is_short(dtype, short, monkeypatch):
    if short:
        monkeypatch.setattr(buffers, "SPARE_BYTES", 2**60)
    model = seeded(lambda: Denoiser(512)).to("cuda", dtype)
    inputs = [correlated(40, 512, seed).to("cuda", dtype) for seed in range(48)]
    timestep = torch.ones(1, device="cuda")
    expected, graft = model(inputs[0]), attach(model)
    assert torch.equal(model(inputs[0], timestep), expected)
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for x in inputs[1:]:
            assert not short or torch.cuda.memory_allocated() == before
            model(x, timestep)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found = statistic(graft, "k")
    assert not is_hooked(model) and found.tokens == 48 * 40 and statistic(graft, "modulation").tokens == 48
    assert error(second_moment(found), true_moment(*inputs).cpu()) < 0.02
    assert torch.cuda.memory_allocated() <= before


def test_sums_from_several_devices_are_merged():
    model, inputs = seeded(lambda: nn.Linear(96, 8)), [correlated(100, seed=seed) * (1 + seed) for seed in range(3)]
    graft = attach(model)
    with graft.calibrating():
        for x, device in zip(inputs, ["cpu", "cuda:0", f"cuda:{torch.cuda.device_count() - 1}"], strict=True):
            model.to(device)(x.to(device))
    assert error(second_moment(statistic(graft, "")), true_moment(*inputs)) < 0.01
    assert attach(model).calibrator.fingerprint == graft.calibrator.fingerprint


def test_a_model_compiled_to_cuda_graphs_calibrates():
    torch.compiler.reset()
    model, inputs = seeded(Denoiser).cuda(), [correlated(40, seed=seed).cuda() for seed in range(48)]
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    graft = attach(compiled)
    with torch.no_grad():
        for x in inputs:
            compiled(x)
    assert statistic(graft, "k").tokens == 48 * 40 and not is_hooked(model)
    assert error(second_moment(statistic(graft, "k")), true_moment(*inputs).cpu()) < 0.02
