"""The weight kernel's arithmetic, read off the layer's forward and compared with float64."""

from itertools import cycle

import pytest
import torch

from loragraft.deltas import LowRank
from loragraft.layers.sdnq.fused import SDNQFused
from loragraft.routes.branch import Branch
from tests.kernels.cases import DEVICE, Case, Change
from tests.support.models import error

pytestmark = pytest.mark.usefixtures("kernels")

HALVES = [torch.bfloat16, torch.float16]


def check(case, changes):
    """Every entry is there, the whole is within two roundings, and SDNQ's own forward never ran."""
    case.module.bias = None
    eye = torch.eye(case.size[1], device=DEVICE, dtype=case.dtype)
    with case.hosting(SDNQFused(), changes), case.without_own_forward():
        found = case.module(eye).T
        assert DEVICE.type == "cpu" or torch.equal(found, case.module(eye).T)  # only a GPU can race
    expected, step = case.expected(changes), torch.finfo(case.dtype).eps
    assert error(found, expected) < 0.45 * step
    assert (found - expected).abs().max() < step * expected.abs().max()


@pytest.mark.parametrize(("group_size", "dtype"), [(-1, torch.bfloat16), (32, torch.float16), (8, torch.bfloat16)])
@pytest.mark.parametrize("weights_dtype", ["uint4", "int4", "uint8", "int8"])
def test_layouts(weights_dtype, group_size, dtype):
    case = Case(72, 160, weights_dtype, dtype, group_size=group_size, dequantize_fp32=group_size != 8)
    check(case, [case.low_rank(8)])


@pytest.mark.parametrize("weights_dtype", ["uint4", "int8"])
@pytest.mark.parametrize(("rows", "columns", "group_size"), [(70, 75, 25), (2, 3, -1), (1, 34, 17), (66, 136, 8)])
def test_sizes_that_fit_no_tile(weights_dtype, rows, columns, group_size):
    case = Case(rows, columns, weights_dtype, group_size=group_size)
    check(case, [case.low_rank(3), case.hadamard(2, 2), case.kronecker((1, 1)), case.gain(1)])


@pytest.mark.parametrize("gains", [False, True])
@pytest.mark.parametrize(("weights_dtype", "rank"), [("int4", 32), ("uint8", 5)])
def test_sdnq_factors_are_part_of_the_base(weights_dtype, rank, gains):
    case = Case(72, 128, weights_dtype, use_svd=True, svd_rank=rank)
    assert case.module.svd_up is not None
    check(case, [case.low_rank(8), case.gain(0)] if gains else [case.kronecker((4, 4))])


STACKS = {
    "ranks past one step": lambda case: [case.low_rank(40), case.low_rank(9, -2.0), case.low_rank(1, 0.0)],
    "hadamards": lambda case: [case.hadamard(4, 8), case.hadamard(40, 33, 0.5)],
    "kroneckers": lambda case: [case.kronecker((4, 4)), case.kronecker((8, 2))],
    "narrow kronecker blocks": lambda case: [case.kronecker((3, 32))],
    "factored kronecker": lambda case: [case.kronecker((4, 4), rank=5)],
    "narrow factored kronecker": lambda case: [case.kronecker((2, 8), rank=40)],
    "gains": lambda case: [case.gain(0), case.gain(1), case.gain(0, -0.3)],
    "everything": lambda case: [
        case.gain(1),
        case.kronecker((2, 2), rank=4),
        case.low_rank(4),
        case.kronecker((4, 4)),
        case.hadamard(4, 4),
    ],
}


@pytest.mark.parametrize(("stack", "dtype"), [*zip(STACKS, cycle(HALVES)), ("everything", torch.bfloat16)])
def test_stacks(stack, dtype):
    case = Case(72, 160, dtype=dtype)
    check(case, STACKS[stack](case))


SHORT_STACKS = {
    "low rank": lambda case: [case.low_rank(3), case.low_rank(8, -2.0)],
    "rank 64": lambda case: [case.low_rank(32), case.low_rank(30, -0.2)],
    "hadamard": lambda case: [case.hadamard(4, 8)],
    "row gain": lambda case: [case.low_rank(32), case.gain(0)],
    "column gain": lambda case: [case.gain(1), case.hadamard(32, 17)],
    "kronecker": lambda case: [case.low_rank(4), case.kronecker((4, 3))],
    "one of each": lambda case: [case.gain(0), case.kronecker((3, 9)), case.hadamard(4, 8)],
}


@pytest.fixture
def strips_only(monkeypatch):
    monkeypatch.setattr("loragraft.kernels.weight.adapted_weight", None)


@pytest.mark.parametrize(
    ("stack", "weights_dtype", "dtype", "group_size"),
    [*zip([*SHORT_STACKS] * 2, cycle(["uint4", "int8", "int4", "uint8"]), cycle(HALVES), cycle([32, -1, 96]))],
)
def test_short_stacks_walk_strips(stack, weights_dtype, dtype, group_size, strips_only):
    case = Case(72, 576, weights_dtype, dtype, group_size=group_size)  # the last strip is cut short both ways
    check(case, SHORT_STACKS[stack](case))


@pytest.mark.parametrize("rank", [5, 32])
def test_sdnq_factors_are_part_of_a_strips_base(rank, strips_only):
    case = Case(72, 320, use_svd=True, svd_rank=rank)
    check(case, [case.low_rank(8), case.gain(0)])
    check(case, [case.gain(1)])
    check(case, [case.low_rank(64)] if rank == 5 else [case.hadamard(32, 32)])


LONG_STACKS = {
    "rank 65": lambda case: [case.low_rank(65)],
    "hadamard of rank 33": lambda case: [case.hadamard(4, 33)],
    "two hadamards": lambda case: [case.hadamard(4, 4), case.hadamard(2, 2)],
    "two gains": lambda case: [case.low_rank(4), case.gain(0), case.gain(0, -0.3)],
    "a kronecker narrower than a tile": lambda case: [case.low_rank(4), case.kronecker((4, 4))],
    "two kroneckers": lambda case: [case.low_rank(4), case.kronecker((4, 2)), case.kronecker((2, 1))],
    "a factored kronecker": lambda case: [case.low_rank(4), case.kronecker((4, 4), rank=4)],
}


@pytest.mark.parametrize("stack", LONG_STACKS)
def test_a_stack_too_long_for_strips_loses_no_term(stack):
    case = Case(72, 128)
    check(case, LONG_STACKS[stack](case))


def test_sdnq_factors_too_long_for_strips_lose_no_rank():
    case = Case(72, 128, use_svd=True, svd_rank=40)
    check(case, [case.low_rank(4)])


@pytest.mark.parametrize("weights_dtype", ["int4", "int8"])
def test_codes_that_start_inside_a_word(weights_dtype):
    case = Case(72, 128, weights_dtype)
    codes = case.module.weight.data
    case.module.weight.data = torch.cat([codes.new_zeros(1), codes.flatten()])[1:].view(codes.shape)
    check(case, [case.low_rank(4)])


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (slice(72, 144), slice(160, 320)),
        (slice(10, 82), slice(3, 163)),
        (torch.arange(72).flip(0) * 2, slice(0, 160)),
        (slice(0, 72), torch.arange(160).roll(7)),
    ],
)
def test_a_window_of_a_kronecker_under_gains(rows, columns, rank):
    case = Case(72, 160)
    whole, left, right = case.kronecker((4, 4), rank, size=(216, 320)), case.noise(72), case.noise(160)
    matrix = left.double()[:, None] * whole.matrix[rows][:, columns] * right.double()
    check(case, [Change(whole.term.select(rows, columns).gained(left, right), matrix), case.kronecker((4, 4))])


def test_a_kronecker_on_part_of_a_fused_layer():
    case = Case(72, 160)
    part = case.kronecker((4, 4), size=(24, 160))
    matrix = torch.nn.functional.pad(part.matrix, (0, 0, 24, 24))
    check(case, [Change(part.term.place(case.size, slice(24, 48)), matrix)])


@pytest.mark.parametrize("columns", [128, 160])
@pytest.mark.parametrize("size", [1e4, 1e-4])
def test_float16_factors_times_a_strength_may_leave_its_range(size, columns):
    case = Case(72, columns, dtype=torch.float16)
    up, down = case.noise(72, 4, size=size), case.noise(4, columns, size=1e-4 if size > 1 else 1e4)
    strength = 50.0 if size > 1 else 1e-3
    check(case, [Change(LowRank(up, down), up.double() @ down.double(), strength)])


def test_a_new_strength_is_read_from_the_buffer():
    case = Case(72, 160)
    changes, x = [case.low_rank(4), case.kronecker((4, 4)), case.gain(0)], case.noise(3, 160)
    with case.hosting(SDNQFused(), changes) as strengths:
        case.module(x)
        for change, strength in zip(changes, (-4.0, 0.0, 2.0), strict=True):
            change.strength = strength
        strengths.set([-4.0, 0.0, 2.0])
        assert error(case.module(x), case.expected_output(changes, x)) < 4e-3


def errors(case, changes, x):
    found = {}
    for route in (SDNQFused(), Branch()):
        with case.hosting(route, changes):
            found[route.name] = error(case.module(x), case.expected_output(changes, x))
    return found


def faint(changes, share):
    return [Change(change.term, change.matrix, change.strength * share) for change in changes]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("share", [0.003, 0.1])
def test_as_accurate_as_the_branch(share, dtype):
    case = Case(128, 256, dtype=dtype)
    found = errors(case, faint([case.low_rank(8), case.kronecker((4, 4))], share), case.noise(64, 256))
    assert found["fused"] <= found["branch"]


def test_a_change_below_bfloat16s_step_is_kept():
    case = Case(128, 256, bias=False)
    eye, (change,) = torch.eye(256, device=DEVICE, dtype=case.dtype), faint([case.low_rank(8)], 1e-3)
    bare, wanted = case.module(eye).T.double(), change.strength * change.matrix
    with case.hosting(SDNQFused(), [change]):
        added = case.module(eye).T.double() - bare
    assert wanted.norm() < 1e-3 * bare.norm()
    # Rounding keeps it on average, except where a decoded value is a bfloat16 already, as a group's extremes are.
    between = (bare - case.base).abs() > 1e-6 * case.base.abs()
    assert between.double().mean() > 0.5
    assert float((added * wanted)[between].sum() / wanted[between].square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns", "weights_dtype", "dtype", "options"),
    [
        (3072, 3072, "uint4", torch.bfloat16, {}),
        (3072, 15360, "uint4", torch.bfloat16, {"use_svd": True}),
        (18432, 3072, "int4", torch.float16, {}),
        (10240, 1280, "int8", torch.float16, {}),
        (1280, 2048, "uint8", torch.bfloat16, {"group_size": 128}),
        (3004, 1004, "uint4", torch.bfloat16, {}),
    ],
)
def test_real_sizes(rows, columns, weights_dtype, dtype, options):
    case = Case(rows, columns, weights_dtype, dtype, **options)
    stacks = [
        [case.low_rank(32)],
        [case.low_rank(256), case.gain(0)],
        [case.kronecker((4, 4))],
        [case.hadamard(32, 32)],
        [case.low_rank(64), case.gain(1)],
    ]
    for changes in stacks:
        found = errors(case, faint(changes, 0.01), case.noise(4608, columns))
        assert found["fused"] <= found["branch"]
    check(case, [case.hadamard(32, 32), case.gain(0)])
    check(case, [case.low_rank(32), case.gain(1)])
    check(case, [case.low_rank(32), case.kronecker((4, 4)), case.kronecker((2, 2), 16), case.hadamard(32, 32)])
