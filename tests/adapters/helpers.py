import contextlib

import torch
from safetensors.torch import save_file

import loragraft
from tests.support.models import changes, error

_generator = torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(shape, generator=_generator)


def reseed():
    _generator.manual_seed(0)


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


@contextlib.contextmanager
def attach(model, mode="exact", **settings):
    graft = loragraft.attach(model, loragraft.Settings(mode=mode, capture=False, calibration="off", **settings))
    try:
        yield graft
    finally:
        graft.detach()


def pair(module, rows=128, cols=128, rank=4, names=("lora_A.weight", "lora_B.weight")):
    """A LoRA's two tensors by key, and their product."""
    down, up = noise(rank, cols) / cols**0.5, noise(rows, rank) * 0.1
    return {f"{module}.{names[0]}": down, f"{module}.{names[1]}": up}, up @ down


def save(folder, tensors, name="adapter.safetensors", **metadata):
    path = folder / name
    save_file({key: torch.as_tensor(value).contiguous().clone() for key, value in tensors.items()}, path, metadata)
    return path


def assert_changes(model, request, expected, skipped=(), root=None):
    """Applying `request` changes each named linear's forward by its matrix. Returns the report."""
    reports = []
    with attach(root or model) as graft:
        found = changes(model, expected, lambda: reports.append(graft.apply(request)))
    assert {each.key for each in reports[0].skipped} == set(skipped)
    for name, delta in expected.items():
        assert error(found[name], delta) < 1e-3 if delta.any() else not found[name].any(), name
    return reports[0]
