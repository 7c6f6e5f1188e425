"""What the process holds of the machine's memory, as the system sees it."""

import platform

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import loragraft
from loragraft.hosting import prepare


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators return large blocks at once")
@pytest.mark.parametrize("leaving", ["detach", "no room in the cache"])
def test_a_files_memory_goes_back_to_the_system(tmp_path, monkeypatch, leaving):
    monkeypatch.setattr(prepare, "available_bytes", lambda: 0)
    count, width, rank = 96, 1024, 256
    model, path = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(count))), tmp_path / "a.safetensors"
    for layer in model:
        layer.in_features = layer.out_features = width
        layer.weight = nn.Parameter(torch.zeros(1).expand(width, width))
    shapes = {"lora_A": (rank, width), "lora_B": (width, rank)}
    save_file({f"{n}.{key}.weight": torch.ones(shape) for n in range(count) for key, shape in shapes.items()}, path)
    graft, process = loragraft.attach(model, loragraft.Settings(capture=False)), psutil.Process()
    size = graft.apply({path: 1.0}).adapters[0].bytes
    held = process.memory_info().rss
    if leaving == "detach":
        graft.detach()
    else:
        graft.apply({})
    assert held - process.memory_info().rss > 0.9 * size > 150e6
