"""A tensor's bytes as a NumPy array."""

import gc
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from loragraft.files.memory import bytes_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool])
def test_they_are_torchs_bytes_and_can_be_written(dtype):
    tensor = torch.arange(24).to(dtype).view(4, 6)[1:3]
    assert bytes_of(tensor).tolist() == tensor.view(torch.uint8).flatten().tolist()
    bytes_of(tensor).fill(0)
    assert not tensor.float().any()


def test_the_array_keeps_its_tensor_alive():
    tensor = torch.ones(9)
    array, reference = bytes_of(tensor)[4:], weakref.ref(tensor)
    del tensor
    gc.collect()
    assert reference() is not None
    del array
    assert reference() is None


@pytest.mark.parametrize("tensor", [torch.ones(3, 4).T, torch.ones(3, device="meta")])
def test_a_tensor_without_such_bytes_is_refused(tensor):
    with pytest.raises(ValueError, match="contiguous"):
        bytes_of(tensor)


def test_a_wrapper_without_memory_raises():
    with pytest.raises(RuntimeError):
        bytes_of(TwoTensor(torch.ones(4, 4), torch.ones(4, 4))[1:])
