"""User case U21: a request on every layer of an NF4 model takes about one dense layer's memory, beside its factors."""

import copy
import gc
import weakref
from contextlib import contextmanager, suppress

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import loragraft
from loragraft.host import Host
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


@contextmanager
def only_free(size):
    """Within it, this process can take so many more bytes of the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["lora", "dora"])
@pytest.mark.parametrize("kind", ["bnb-nf4", "sdnq-uint4"])
@torch.no_grad()
def test_on_a_full_gpu_a_request_runs_from_ram_or_fails_whole(tmp_path, monkeypatch, kind, family):
    width, rank = 2048, 512
    dense, factors = 4 * width * width, 2 * 4 * rank * width * DEPTH
    layer = KINDS[kind](float_linear(width, width))[0]
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(DEPTH))).cuda()
    shapes = {"lora_B.weight": (width, rank), "lora_A.weight": (rank, width)}
    shapes |= {"lora_magnitude_vector": (width,)} if family == "dora" else {}
    tensors = {f"{n}.{key}": torch.rand(shape) / 100 for n in range(DEPTH) for key, shape in shapes.items()}
    save_file(tensors, path := tmp_path / "a.safetensors")
    x, graft = torch.randn(4, width).cuda(), loragraft.attach(model, loragraft.Settings(capture=False))
    torch.cuda.reset_peak_memory_stats()
    base = model(x)
    decoding = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    with only_free(0):
        ballast = []
        with suppress(torch.OutOfMemoryError):  # fill the gaps in what the allocator holds
            while True:
                ballast.append(torch.empty(2**20 + 1, dtype=torch.uint8, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError):
            graft.apply({path: 1.0})
        del ballast
    assert torch.equal(model(x), base)

    from_ram = []
    for trusting in (True, False):  # a host that vouches for room leaves it to an allocation to fail
        monkeypatch.setattr(Host, "budgets_factors", trusting)
        graft.apply({})
        with only_free(factors // 2):
            report = graft.apply({path: 1.0})
            from_ram.append(model(x))
        assert len(report.layers) == DEPTH and "stay in RAM" in report.warnings[0]

    graft.detach()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert not loragraft.attach(model, graft.settings).apply({path: 1.0}).warnings
    assert all(torch.equal(model(x), each) and not torch.equal(each, base) for each in from_ram)
    assert torch.cuda.max_memory_allocated() - before <= decoding + factors + dense

    def needs_the_factors_room(*_):
        torch.empty(factors // 2, dtype=torch.uint8, device="cuda")

    model[2].register_forward_pre_hook(needs_the_factors_room)
    with only_free(0):
        assert torch.equal(model(x), from_ram[0])
