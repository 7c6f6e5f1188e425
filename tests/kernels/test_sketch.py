"""A capture's sums through the kernels, compared with float64."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from loragraft.calibration.capture import buffers, schedule, sketch
from loragraft.calibration.capture.inputs import LayerInput
from tests.calibration.support import Denoiser, attach, correlated, second_moment, seeded, statistic, true_moment
from tests.kernels.cases import DEVICE
from tests.support.models import error

pytestmark = pytest.mark.usefixtures("kernels")


def summer_and_rows(count, width, dtype):
    rows = correlated(count, width)[0].to(DEVICE, dtype)
    return sketch.KernelSummer(sketch.projection(width).to(dtype), DEVICE), rows


def check(found, rows):
    width, wide = rows.shape[1], rows.double()
    expected = (wide @ sketch.projection(width).to(wide)).T @ wide
    assert error(found[: -width - 1].view(-1, width), expected) < 0.5 * torch.finfo(rows.dtype).eps
    assert error(found[-width - 1 : -1], wide.square().sum(0)) < 1e-6
    assert found[-1] == len(rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("count", "width"),
    [(1, 3), (70, 36), (129, 160), (sketch.KERNEL_ROWS, 16), pytest.param(1536, 15360, marks=pytest.mark.gpu)],
)
def test_sums_of_any_shape(count, width, dtype):
    summer, rows = summer_and_rows(count, width, dtype)
    check(summer.add(rows), rows)
    assert DEVICE.type == "cpu" or torch.equal(summer.add(rows), summer.add(rows))  # only a GPU can race


def test_the_kernels_fixed_sizes_are_the_captures():
    from loragraft.kernels.sketch import BLOCKS, COLUMNS, ROWS

    assert (COLUMNS.value, BLOCKS.value * ROWS.value) == (sketch.COLUMNS, sketch.KERNEL_ROWS)


def test_views_are_added_to_a_total():
    summer, rows = summer_and_rows(100, 48, torch.bfloat16)
    total = summer.add(rows.T.contiguous().T)
    assert summer.add(rows[1::3], total) is total
    check(total, torch.cat([rows, rows[1::3]]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e25])
def test_a_call_that_is_not_finite_is_left_out_whole(value):
    summer, rows = summer_and_rows(100, 48, torch.bfloat16)
    total, spoilt = summer.add(rows), rows.clone()
    spoilt[99, 47] = value
    summer.add(spoilt, total)
    check(total, rows)
    check(summer.add(rows[:10], total), torch.cat([rows, rows[:10]]))  # nothing is left in the scratch space


def test_float16_rows_may_reach_its_limit():
    summer, rows = summer_and_rows(40, 48, torch.float16)
    rows = rows.sign() * 65504
    check(summer.add(rows), rows)


def test_a_capture_takes_the_kernels_for_few_rows_and_torch_for_many(monkeypatch):
    model = seeded(Denoiser).to(DEVICE, torch.bfloat16)
    few, many = (correlated(rows).to(DEVICE, torch.bfloat16) for rows in (100, sketch.KERNEL_ROWS + 1))
    graft = attach(model, capture=False)
    with graft.calibrating():
        model(many)
        monkeypatch.setattr(sketch.TorchSummer, "add", Mock(side_effect=AssertionError))
        model(few)
    found = statistic(graft, "k")
    assert found.tokens == few.shape[1] + many.shape[1]
    assert error(second_moment(found), true_moment(few, many).cpu()) < 0.02


@pytest.fixture
def thinning(monkeypatch):
    """A sixth of the calls and 20 rows, whatever the device."""
    monkeypatch.setattr(schedule, "sampling_plan", lambda rows, _: (schedule.MIN_RATE, 20))


def sampled(inputs, stride):
    """The rows that a capture takes from its 8 sampled calls."""
    calls = [(call, inputs[call - 1].flatten(0, -2)) for call in (1, 6, 14, 19, 27, 35, 40, 48)]
    return [rows[call % stride :: stride][: len(rows) // stride] for call, rows in calls]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "misaligned"), [(96, False), (96, True), (37, False)])
def test_an_automatic_capture_reads_rows_where_they_lie(width, misaligned, dtype, thinning, monkeypatch):
    inputs = [correlated(50, width, seed).view(2, 25, width).to(DEVICE, dtype) for seed in range(48)]
    if misaligned:  # after a kernel was compiled for aligned ones
        inputs[10:] = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x) for x in inputs[10:]]
    model = seeded(lambda: nn.ModuleList(nn.Linear(width, 8) for _ in range(4))).to(DEVICE, dtype)
    graft = attach(model)
    monkeypatch.setattr(LayerInput, "rows", Mock(side_effect=AssertionError))
    for x in inputs:
        for layer, each in zip(model, (x, -x, 2 * x, 4 * x), strict=True):
            layer(each)
    for name, scale in enumerate((1, 1, 2, 4)):
        found, moment = statistic(graft, str(name)), scale**2 * true_moment(*sampled(inputs, 3)).cpu()
        assert (found.tokens, found.samples) == (8 * 16, 8 * 2)
        assert error(found.rms.square(), moment.diagonal()) < 1e-6 and error(second_moment(found), moment) < 0.02


def test_other_layouts_take_the_general_path_to_the_same_total(thinning):
    inputs = [correlated(60, seed=seed).to(DEVICE, torch.bfloat16) for seed in range(48)]
    model = seeded(lambda: nn.Linear(96, 8)).to(DEVICE, torch.bfloat16)
    graft = attach(model)
    for step, x in enumerate(inputs):
        model(x.mT.contiguous().mT if step % 3 == 2 else x)
    assert error(statistic(graft, "").rms.square(), true_moment(*sampled(inputs, 3)).diagonal().cpu()) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("room", [3_000_000, 70_000_000])
def test_real_sizes_keep_within_the_devices_room_and_never_wait(room, monkeypatch):
    monkeypatch.setattr(buffers, "DEVICE_BYTES", room)
    inputs = [correlated(4608, 3072, seed).to(DEVICE, torch.bfloat16) for seed in range(4)] * 12
    model = seeded(lambda: nn.ModuleList(nn.Linear(3072, 8) for _ in range(8))).to(DEVICE, torch.bfloat16)
    model[0](inputs[0])
    graft, held = attach(model), []
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for x in inputs:
            held.append(torch.cuda.memory_allocated() - before)
            for layer in model:
                layer(x.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < max(held) <= room + 2**21  # the allocator rounds a slab up
    moment = true_moment(*sampled(inputs, 3)).cpu()
    for found in (statistic(graft, str(name)) for name in range(8)):
        assert error(found.rms.square(), moment.diagonal()) < 1e-5 and error(second_moment(found), moment) < 0.02
