"""Queued copies to a GPU."""

import pytest
import torch

from loragraft.solver.upload import upload, upload_stacked


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [8, 1024, 16384])
def test_a_source_may_change_as_soon_as_it_is_uploaded(columns):
    source, device = torch.empty(1024, columns).T, torch.device("cuda")
    torch.cuda._sleep(10**8)
    copies = [upload(source.fill_(value), device) for value in range(6)]
    assert all((copy == value).all() and copy.shape == source.shape for value, copy in enumerate(copies))


@pytest.mark.gpu
@pytest.mark.parametrize("last_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("count", "columns"), [(3, 0), (5, 8), (11, 3072), (2, 16384)])
def test_tensors_that_travel_together_arrive_as_their_stack(count, columns, last_dtype):
    sources = [torch.randn(1024, columns).bfloat16().T for _ in range(count)]
    sources[-1] = sources[-1].to(last_dtype)
    torch.cuda._sleep(10**8)
    assert torch.equal(upload_stacked(sources, torch.device("cuda")).cpu(), torch.stack(sources))
