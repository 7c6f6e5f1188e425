"""Reading a LoRA leaves torch's thread pool alone: beside other programs, each use of it can cost a time slice."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.adapters.helpers import attach, pair, save
from tests.support import oracles

GRAIN = 32768
"""torch's `at::internal::GRAIN_SIZE`: work on fewer elements stays on the calling thread."""


class LargeOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and any(isinstance(each, torch.Tensor) and each.numel() >= GRAIN for each in args):
            self.seen.add(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_first_use_computes_nothing_on_whole_factors(dtype, tmp_path):
    model = oracles.tree({"block.to_q": nn.Linear(2048, 2048, dtype=dtype)})
    tensors, _ = pair("block.to_q", 2048, 2048, rank=32)
    path = save(tmp_path, {key: tensor.to(dtype) for key, tensor in tensors.items()})
    with attach(model) as graft, LargeOperations() as operations:
        assert len(graft.apply({path: 1.0}).layers) == 1
    assert operations.seen == set()
