"""The interface for shells: a host object, and requests that are prepared once and mounted in turns."""

import gc
import weakref

import pytest
import torch

from loragraft import Settings
from loragraft.graft import ShellGraft
from loragraft.host import Host
from tests.support.models import run_flux, tiny_flux


def graft_on(model, **options):
    return ShellGraft(Host({"transformer": model}), Settings(capture=False, **options))


@pytest.mark.parametrize("route", ["branch", "fold"])
def test_prepared_requests_take_turns_without_their_files(model, lora, lokr, route):
    graft = graft_on(model, route=route, rank=8)
    requests = [{lora: 1.0}, {lora: 0.5}, {lora: 0.5, lokr: 1.0}, {}]
    expected = []
    for request in requests:
        graft.apply(request)
        expected.append(run_flux(model))
    graft.apply({lora: 1.0})
    prepared = [graft.prepare(request) for request in requests]
    assert torch.equal(run_flux(model), expected[0])
    lora.unlink()
    lokr.unlink()
    for index in (1, 0, 2, 1, 3, 2, 0):
        report = graft.mount(prepared[index])
        assert len(report.adapters) == len(requests[index])
        assert torch.equal(run_flux(model), expected[index])


def test_a_request_prepared_for_replaced_layers_is_refused(model, lora):
    graft = graft_on(model)
    prepared = graft.prepare({lora: 1.0})
    model.proj_out = torch.nn.Linear(model.proj_out.in_features, model.proj_out.out_features)
    base = run_flux(model)
    with pytest.raises(RuntimeError, match="prepare it again"):
        graft.mount(prepared)
    assert torch.equal(run_flux(model), base)


def test_a_prepared_request_keeps_no_model_alive(lora):
    model = tiny_flux()
    graft, reference = graft_on(model), weakref.ref(model)
    prepared = graft.prepare({lora: 1.0})
    graft.mount(prepared)
    del model
    gc.collect()
    assert reference() is None
    with pytest.raises(RuntimeError, match="freed"):
        graft.mount(prepared)
