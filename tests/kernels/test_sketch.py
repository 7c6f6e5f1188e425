"""A capture's sums through the kernels, compared with float64."""

from unittest.mock import Mock

import pytest
import torch

from loragraft.calibration import sketch
from tests.calibration.support import Denoiser, attach, correlated, second_moment, seeded, statistic, true_moment
from tests.kernels.cases import DEVICE
from tests.support.models import error

pytestmark = pytest.mark.usefixtures("kernels")


def meter_and_rows(count, width, dtype):
    rows = correlated(count, width)[0].to(DEVICE, dtype)
    return sketch.KernelMeter(sketch.probes(width).to(dtype), DEVICE), rows


def check(found, rows):
    width, wide = rows.shape[1], rows.double()
    expected = (wide @ sketch.probes(width).to(wide)).T @ wide
    assert error(found[: -width - 1].view(-1, width), expected) < 0.5 * torch.finfo(rows.dtype).eps
    assert error(found[-width - 1 : -1], wide.square().sum(0)) < 1e-6
    assert found[-1] == len(rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("count", "width"),
    [(1, 3), (70, 36), (129, 160), (sketch.KERNEL_ROWS, 16), pytest.param(1536, 15360, marks=pytest.mark.gpu)],
)
def test_sums_of_any_shape(count, width, dtype):
    meter, rows = meter_and_rows(count, width, dtype)
    check(meter.measure(rows), rows)
    assert DEVICE.type == "cpu" or torch.equal(meter.measure(rows), meter.measure(rows))  # only a GPU can race


def test_views_are_added_to_a_total():
    meter, rows = meter_and_rows(100, 48, torch.bfloat16)
    total = meter.measure(rows.T.contiguous().T)
    assert meter.measure(rows[1::3], total) is total
    check(total, torch.cat([rows, rows[1::3]]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e25])
def test_a_call_that_is_not_finite_is_left_out_whole(value):
    meter, rows = meter_and_rows(100, 48, torch.bfloat16)
    total, spoilt = meter.measure(rows), rows.clone()
    spoilt[99, 47] = value
    meter.measure(spoilt, total)
    check(total, rows)
    check(meter.measure(rows[:10], total), torch.cat([rows, rows[:10]]))  # nothing is left in the scratch space


def test_float16_rows_may_reach_its_limit():
    meter, rows = meter_and_rows(40, 48, torch.float16)
    rows = rows.sign() * 65504
    check(meter.measure(rows), rows)


def test_a_capture_takes_the_kernels_for_few_rows_and_torch_for_many(monkeypatch):
    model = seeded(Denoiser).to(DEVICE, torch.bfloat16)
    few, many = (correlated(rows).to(DEVICE, torch.bfloat16) for rows in (100, sketch.KERNEL_ROWS + 1))
    graft = attach(model, capture=False)
    with graft.calibrating():
        model(many)
        monkeypatch.setattr(sketch.Meter, "measure", Mock(side_effect=AssertionError))
        model(few)
    found = statistic(graft, "k")
    assert found.tokens == few.shape[1] + many.shape[1]
    assert error(second_moment(found), true_moment(few, many).cpu()) < 0.02
