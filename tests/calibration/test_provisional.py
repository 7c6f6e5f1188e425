"""A capture made with adapters on gives way to later generations, and settles if there are never any without."""

import pytest
import torch

from tests.calibration.support import attach, calibrate, correlated, generate, is_hooked, mlp, statistic
from tests.support.files import write_lora
from tests.support.models import error


@pytest.fixture
def styles(tmp_path):
    paths = [tmp_path / f"{name}.safetensors" for name in "abcd"]
    for seed, path in enumerate(paths):
        write_lora(path, mlp(), ["0"], seed=seed, size=0.5)
    return paths


def test_plain_generations_replace_it_even_across_adapters_and_loads(tmp_path, styles):
    clean = attach(model := mlp(), tmp_path / "clean")
    generate(model)
    graft = attach(model := mlp(), tmp_path / "data")
    graft.apply({styles[0]: 1.0})
    generate(model)
    status = graft.calibrator.status()
    assert (status.state, status.provisional, status.adapters) == ("stored", True, ("a.safetensors",))
    assert error(statistic(graft, "2").rms, statistic(clean, "2").rms) > 0.3
    assert graft.apply({}).calibration == status.id
    generate(model, 20)
    graft.apply({styles[0]: 0.5})
    generate(model)
    graft.detach()
    graft = attach(model := mlp(), tmp_path / "data")
    generate(model, 28, start=20)
    assert error(statistic(graft, "2").rms, statistic(clean, "2").rms) < 1e-5
    status = graft.calibrator.status()
    assert not status.provisional and not status.adapters and list((tmp_path / "data").iterdir()) == [status.path]
    graft.apply({styles[1]: 1.0})
    graft.apply({})
    assert not is_hooked(model)


def test_a_capture_that_began_with_an_adapter_is_followed_by_a_plain_one(styles):
    graft = attach(model := mlp())
    graft.apply({styles[0]: 1.0})
    generate(model, 4)
    graft.apply({})
    generate(model, 44)
    assert graft.calibrator.current().provisional
    generate(model)
    assert not graft.calibrator.current().provisional and not is_hooked(model)


def test_it_settles_for_someone_who_always_uses_adapters(styles):
    graft, ids = attach(model := mlp()), []
    for style in (styles[0], styles[0], *styles[1:], styles[0]):
        graft.apply({style: 1.0})
        generate(model)
        ids.append(graft.calibrator.current().id)
        assert graft.calibrator.status().state == "stored"
    assert [ids.index(each) for each in ids] == [0, 0, 2, 3, 3, 3]
    assert graft.calibrator.status().adapters == ("a.safetensors", "b.safetensors", "c.safetensors")


def test_an_adapter_that_was_on_for_no_forward_does_not_count(styles):
    graft = attach(model := mlp())
    generate(model, 10)
    graft.apply({styles[0]: 1.0})
    graft.apply({})
    generate(model, 38)
    assert not graft.calibrator.current().provisional


@torch.no_grad()
def test_a_manual_capture_records_its_adapters_and_is_final(styles):
    graft = attach(model := mlp())
    graft.apply({styles[0]: 1.0})
    found = calibrate(graft, model, correlated(40))
    graft.apply({})
    assert found.adapters == {"a.safetensors"} and not found.provisional and not is_hooked(model)
