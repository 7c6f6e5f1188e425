"""Adapters leave every offload mode as it was set: the same hooks, doing the same work. (User case U20.)"""

from collections import Counter

import pytest
import torch

import loragraft
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import run_flux, tiny_flux
from tests.trust.test_offload import CASES, MODES, STREAMED


def hooks_of(model):
    """accelerate's and diffusers' hooks, by module."""
    found = {}
    for name, module in model.named_modules():
        attributes = vars(module)
        if "_hf_hook" in attributes:
            found[name, "accelerate"] = attributes["_hf_hook"]
        if "_diffusers_hook" in attributes:
            found |= {(name, kind): hook for kind, hook in attributes["_diffusers_hook"].hooks.items()}
    return found


def count_calls(model):
    calls = Counter()

    def counted(function, key):
        def call(*args, **kwargs):
            calls[key] += 1
            return function(*args, **kwargs)

        return call

    for place, hook in hooks_of(model).items():
        # accelerate looks these up on the hook at each call; diffusers keeps them in a reference of its own.
        registry = vars(model.get_submodule(place[0])).get("_diffusers_hook")
        holder = hook if place[1] == "accelerate" else registry._fn_refs[registry._hook_order.index(place[1])]
        for stage in ("pre_forward", "post_forward"):
            setattr(holder, stage, counted(getattr(holder, stage), (*place, stage)))
    return calls


@pytest.mark.parametrize("route", ["auto", "fold"])
@pytest.mark.parametrize(("mode", "device"), CASES)
def test_the_offload_mode_stays_as_set(mode, device, route, tmp_path):
    a, b, names = tmp_path / "a.safetensors", tmp_path / "b.safetensors", tiny_flux(None)
    write_lora(a, names, linears(names))
    write_lokr(b, names, linears(names, "blocks"), seed=1)
    model, device = tiny_flux(), torch.device("cuda:0" if device == "cuda" else "cpu")
    (MODES | STREAMED)[mode](model, device, tmp_path)
    run_flux(model, device=device)  # streamed offload replaces some hooks in its first forward
    calls = count_calls(model)

    def state():
        calls.clear()
        run_flux(model, device=device)
        resting = {name: value.device for name, value in model.named_parameters() if name in parameters}
        return hooks_of(model), dict(calls), resting

    parameters = set(dict(model.named_parameters()))
    as_set = state()
    assert all(as_set)
    graft = loragraft.attach(model, loragraft.Settings(capture=False, route=route, rank=16))
    for request in ({a: 1.0}, {b: 1.0}, {}):
        graft.apply(request)
        assert state() == as_set
    graft.detach()
    assert state() == as_set
