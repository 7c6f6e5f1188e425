"""Families that read the layer's weight meet it on another device than the file's tensors."""

import pytest
import torch
from torch import nn

from tests.adapters.helpers import attach, noise, save, seeded
from tests.support import oracles
from tests.support.models import error

NAMES = [*(f"transformer_blocks.0.attn.to_{part}" for part in "qkv"), "norm_out.linear"]
LOKR = {"lokr_w1": (8, 4), "lokr_w2": (48, 32)}
GROUPS = {
    "dora-lokr": LOKR | {"dora_scale": (384, 1)},
    "dora-input": LOKR | {"dora_scale": (1, 128)},
    "oft": {"oft_blocks": (8, 48, 48), "rescale": (384, 1)},
    "boft": {"oft_blocks": (3, 64, 6, 6)},
    "oft2": {"oft_R.weight": (16, 28)},
    "glora": {"a1.weight": (128, 4), "a2.weight": (4, 128), "b1.weight": (384, 4), "b2.weight": (4, 128)},
    "ia3": {"ia3_l": (384, 1)},
    "replacement": {"set_weight": (384, 128), "bias": (384,)},
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", GROUPS)
@torch.no_grad()
def test_a_gpu_gives_what_the_cpu_gives(family, tmp_path):
    modules = ("double_blocks.0.img_attn.qkv", "final_layer.adaLN_modulation.1")
    tensors = {f"{module}.{role}": noise(*shape) * 0.1 for module in modules for role, shape in GROUPS[family].items()}
    path, x, outputs = save(tmp_path, tensors), noise(5, 128), []
    for device in ("cpu", "cuda"):
        model = oracles.tree(seeded(lambda: {name: nn.Linear(128, 128 if "attn" in name else 384) for name in NAMES}))
        with attach(model.to(device)) as graft:
            assert graft.apply({path: 1.0}).skipped == []
            outputs.append(torch.cat([model.get_submodule(name)(x.to(device)).cpu() for name in NAMES], 1))
    assert error(*outputs) < 1e-4
