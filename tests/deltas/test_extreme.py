"""The value of largest size, compared with torch's own reductions."""

import math

import pytest
import torch

from loragraft.deltas.extreme import extreme

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])


@DTYPES
@pytest.mark.parametrize("shift", [0, 9, -9])
def test_any_signs_and_layout(dtype, shift):
    for seed in range(10):
        values = (torch.randn(7, 33, generator=torch.Generator().manual_seed(seed)) + shift).to(dtype)
        for view in (values, values.T, values[1:, ::3], values[3, 4]):
            found = extreme(view)
            assert abs(found) == view.abs().max() and (view == found).any()


@DTYPES
@pytest.mark.parametrize("rest", [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf])
def test_a_nan_of_either_sign_wins(dtype, rest):
    values = torch.full((40,), rest, dtype=dtype)
    assert extreme(values) == rest
    for sign in (1, -1):
        values[17] = torch.tensor(math.nan, dtype=dtype).copysign(torch.tensor(sign))
        assert math.isnan(extreme(values))


@DTYPES
@pytest.mark.parametrize("sign", [1, -1])
def test_the_least_value_is_not_taken_for_zero(dtype, sign):
    least = sign * torch.finfo(dtype).smallest_normal
    assert extreme(torch.tensor([0.0, -0.0, least], dtype=dtype)) == least
