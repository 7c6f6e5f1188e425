"""User case U21: a request on every layer of an NF4 model takes about one dense layer's memory, beside its factors."""

import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import loragraft
from tests.support.layers import KINDS, float_linear

WIDTH, DEPTH, RANK = 512, 24, 4
DENSE = 4 * WIDTH * WIDTH


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors made within it have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not each.is_meta and each.untyped_storage() not in given:
                self._sizes[each.untyped_storage()] = each.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


@pytest.mark.parametrize(("family", "mode"), [("lora", "auto"), ("dora", "auto"), ("loha", "auto"), ("loha", "svd")])
@torch.no_grad()
def test_extra_memory_stays_near_one_dense_layer_at_the_shipped_batch_sizes(tmp_path, family, mode):
    model = nn.Sequential(*(KINDS["bnb-nf4"](float_linear(WIDTH, WIDTH, seed=seed))[0] for seed in range(DEPTH)))
    up, down = (WIDTH, RANK), (RANK, WIDTH)
    shapes = {"lora_B.weight": up, "lora_A.weight": down}
    if family == "dora":
        shapes["lora_magnitude_vector"] = (WIDTH,)
    elif family == "loha":
        shapes = {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down}
    noise = torch.Generator().manual_seed(0)
    tensors = {f"{n}.{key}": torch.rand(shape, generator=noise) for n in range(DEPTH) for key, shape in shapes.items()}
    save_file(tensors, path := tmp_path / "a.safetensors")
    graft = loragraft.attach(model, loragraft.Settings(mode=mode, rank=8, capture=False))
    with LiveBytes() as hosted:
        report = graft.apply({path: 0.01})
        model(torch.ones(4, WIDTH))
    # Factors are held as read and as padded to rank 16. A DoRA has one layer's weight and its sum with the change.
    factors = (RANK + 16) * 2 * WIDTH * 4 * DEPTH
    dense_layers = {"lora": 0, "loha": 1, "dora": 2}[family]
    assert (
        len(report.layers) == DEPTH
        and report.adapters[0].bytes <= hosted.peak <= factors + (dense_layers + 0.1) * DENSE
    )
