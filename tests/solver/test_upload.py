"""Queued copies to a GPU."""

import pytest
import torch

from loragraft.solver.upload import upload


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [8, 1024, 16384])
@pytest.mark.parametrize("all_cores", [False, True])
def test_a_source_may_change_as_soon_as_it_is_uploaded(columns, all_cores):
    source, device = torch.empty(1024, columns).T, torch.device("cuda")
    torch.cuda._sleep(10**8)
    copies = [upload(source.fill_(value), device, all_cores) for value in range(6)]
    assert all((copy == value).all() and copy.shape == source.shape for value, copy in enumerate(copies))
