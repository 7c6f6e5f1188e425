"""Queued copies to a GPU."""

import random

import numpy
import pytest
import torch

from loragraft.solver import upload as uploading
from loragraft.solver.upload import Uploader, upload, upload_stacked

GPU = torch.device("cuda")


def assorted(seed):
    """Of any dtype, layout and size, down to none."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for _ in range(40):
        values = torch.randn(chance.randrange(1, 90), chance.randrange(1, 90), generator=generator).mul_(50)
        values = values.to(chance.choice([torch.bfloat16, torch.float32, torch.int8, torch.int64]))
        yield chance.choice([values, values.T, values[:, 0], values[:, :1], values[0, 0], values[:0], values[1:, ::2]])


@pytest.mark.parametrize("size", [1, 64, 1000, 1 << 20])
def test_chunks_hold_every_byte_in_order(size):
    tensors = [tensor for tensor in assorted(size) if tensor.numel() and tensor.nbytes < 500 * size]
    chunks = [numpy.concatenate(pieces) for pieces in uploading._cut(tensors, size)]
    assert {len(chunk) for chunk in chunks[:-1]} <= {size} and 0 < len(chunks[-1]) <= size
    plain = [each.view(torch.int16) if each.dtype == torch.bfloat16 else each for each in tensors]
    assert b"".join(map(bytes, chunks)) == b"".join(each.numpy().tobytes() for each in plain)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(uploading, "CHUNK_BYTES", 1001)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [8, 1024, 16384])
@pytest.mark.parametrize("send", [upload, lambda tensor, device: upload_stacked([tensor], device, 1)[0]])
def test_a_source_may_change_as_soon_as_it_is_uploaded(columns, send):
    source = torch.empty(1024, columns).T
    torch.cuda._sleep(10**8)
    copies = [send(source.fill_(value), GPU) for value in range(6)]
    assert all((copy == value).all() and copy.shape == source.shape for value, copy in enumerate(copies))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_an_uploader_gives_each_tensor_whether_or_not_it_was_expected(seed, small_chunks):
    tensors = list(assorted(seed))
    uploader = Uploader((tensor, GPU) for tensor in tensors)
    asked = [*tensors[:9], tensors[3], tensors[20], *tensors[9:30], *tensors[31:]]
    torch.cuda._sleep(10**8)
    for copy, tensor in [(uploader.upload(tensor, GPU), tensor) for tensor in asked]:
        assert copy.is_cuda and copy.dtype == tensor.dtype and torch.equal(copy.cpu(), tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [{}, {"device": GPU}, {"dtype": torch.float32}])
def test_a_stack_is_padded_with_its_last_tensor(last, small_chunks):
    tensors = [torch.randn(33, 17).bfloat16().T for _ in range(5)]
    tensors[-1] = tensors[-1].to(**last)
    expected = torch.stack([tensor.cpu() for tensor in tensors + tensors[-1:] * 2])
    assert torch.equal(upload_stacked(tensors, GPU, 7).cpu(), expected)
