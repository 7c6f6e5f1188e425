"""The budget of balanced offload, against as much of `modules.sd_offload` as it reads. Sizes are in GiB."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import loragraft

GIB = 2**30


class OffloadHook:
    def __init__(self):
        self.max_watermark, self.gpu = 0.5, 4 * GIB


@pytest.fixture
def offload(monkeypatch):
    """An 8 GiB card, half of it for the model. A component is its size."""
    module = SimpleNamespace(offload_hook_instance=OffloadHook(), get_module_size=lambda size: (size, 0))
    webui = SimpleNamespace(sd_offload=module, shared=SimpleNamespace(gpu_memory=8))
    monkeypatch.setitem(sys.modules, "modules", webui)
    module.reserve = runpy.run_path(str(Path(loragraft.__file__).parent / "hosts/sdnext/budget.py"))["reserve"]
    return module


@pytest.mark.parametrize(("weights", "factors", "budget"), [(6, 2, 3), (3, 1, 4), (3, 3, 2), (6, 0.01, 4)])
def test_weights_and_their_factors_fit_the_budget_together(offload, weights, factors, budget):
    offload.reserve({"transformer": weights, "text_encoder": 9}, {"transformer": int(factors * GIB)})
    assert offload.offload_hook_instance.gpu == budget * GIB
    offload.reserve({"transformer": weights}, {})
    assert offload.offload_hook_instance.gpu == 4 * GIB


def test_a_new_offload_hook_is_told_again(offload):
    for _ in range(2):
        offload.offload_hook_instance = OffloadHook()
        offload.reserve({"transformer": 6}, {"transformer": 2 * GIB})
        assert offload.offload_hook_instance.gpu == 3 * GIB
