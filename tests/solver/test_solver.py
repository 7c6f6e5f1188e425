"""The solver against float64 singular values. The GPU's batched way runs here too, on the CPU."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loragraft.calibration.statistics import Statistic
from loragraft.deltas import Dense, Hadamard, Kronecker, LowRank, Weighting
from loragraft.solver import Problem, driver, single, solve, solve_stream
from loragraft.solver import batched as batched_solver
from tests.solver.cases import CPU, delta, dense, losses, noise, weighting, with_spectrum

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FULL = ["loha", "wide loha", "lokr", "factored lokr", "gained lokr", "flat", "decaying", "stack", "mixed"]
SHAPE = 320, 384


def problem(kind, weights="covariance", rank=32, device="cpu", shape=SHAPE, seed=0):
    return Problem(delta(kind, *shape, seed), weighting(weights, shape[1], seed), rank, torch.device(device))


def solved(terms, weights=None, rank=32, device="cpu"):
    (solution,) = solve([Problem(terms, weights, rank, torch.device(device))])
    return solution


def plain_error(terms, solution):
    return float((dense(terms) - dense([solution.factors])).norm() / dense(terms).norm())


def same(a, b):
    return a.retained == b.retained and all(map(torch.equal, a.factors.tensors, b.factors.tensors))


@pytest.fixture
def batched(monkeypatch):
    """Send the CPU's problems the GPU's way, in small batches."""
    monkeypatch.setattr(driver, "_has_bfloat16", lambda device: True)
    monkeypatch.setattr(batched_solver, "MAX_BATCH", 4)


@pytest.mark.parametrize("weights", ["none", "covariance", "huge outliers", "dead"])
@pytest.mark.parametrize("kind", [*FULL, "ill-conditioned"])
def test_error_is_near_the_least_possible_and_reported(kind, weights):
    asked = problem(kind, weights)
    (solution,) = solve([asked])
    lost, least = losses(asked, solution)
    assert solution.factors.rank == 32
    assert lost <= 1.005 * least + 1e-12
    assert 1 - solution.retained == pytest.approx(lost, rel=0.01, abs=1e-12)
    assert not solution.exact


@pytest.mark.parametrize("weights", ["none", "outliers"])
@pytest.mark.parametrize("kind", FULL)
def test_batched_way_keeps_99_percent_of_the_optimum(kind, weights, batched):
    asked = problem(kind, weights)
    (solution,) = solve([asked])
    lost, least = losses(asked, solution)
    assert solution.factors.up.dtype == (torch.bfloat16 if least > batched_solver.MIN_LOSS else torch.float32)
    assert 1 - lost >= 0.99 * (1 - least)
    assert lost <= 1.05 * least
    assert solution.retained == pytest.approx(1 - lost, abs=min(1e-3, 0.1 * lost))


def test_batched_way_takes_a_rank_and_a_height_that_are_odd(batched):
    asked = problem("flat", rank=13, shape=(3203, 97))
    (solution,) = solve([asked])
    lost, least = losses(asked, solution)
    assert (solution.factors.rank, solution.factors.up.dtype) == (13, torch.bfloat16)
    assert 1 - lost >= 0.99 * (1 - least)
    assert solution.retained == pytest.approx(1 - lost, abs=1e-3)


def test_batched_way_hands_on_what_it_cannot_do(batched):
    draw = noise(0)
    hard = [torch.zeros(SHAPE), draw(320, 5) @ draw(5, 384), dense(delta("ill-conditioned", *SHAPE)).float()]
    problems = [Problem([Dense(matrix)], None, 32, CPU) for matrix in (*hard, draw(*SHAPE))]
    zero, deficient, steep, flat = solve(problems)
    assert (zero.factors.rank, deficient.factors.rank) == (0, 5)
    assert losses(problems[2], steep)[0] < 1e-7
    assert same(flat, solve(problems[3:])[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weights", ["none", "covariance", "huge outliers", "dead"])
@pytest.mark.parametrize("true_rank", [1, 7, 32])
def test_a_delta_within_the_rank_is_exact_at_its_own_rank(true_rank, weights, device):
    terms = [Dense(with_spectrum(torch.logspace(0, -3, true_rank), *SHAPE, noise(1)))]
    solution = solved(terms, weighting(weights, 384), device=device)
    assert (solution.factors.rank, solution.exact, solution.retained) == (true_rank, True, 1.0)
    assert plain_error(terms, solution) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_repeated_and_cancelling_factors_are_dropped(device):
    draw = noise(2)
    a, b = LowRank(draw(320, 24), draw(24, 384)), LowRank(draw(320, 6), draw(6, 384))
    solution = solved([a, b, a.scaled(-1.0), b], device=device)
    assert solution.factors.rank == 6
    assert plain_error([b, b], solution) < 1e-5


def test_spare_ranks_go_to_what_calibration_never_saw():
    draw = noise(3)
    terms, root = [Dense(draw(320, 20) @ draw(20, 384))], torch.zeros(384)
    root[:3] = 1
    for weights in (Weighting(root), Weighting(torch.zeros(384))):
        solution = solved(terms, weights)
        assert solution.exact and solution.factors.rank == 20
        assert plain_error(terms, solution) < 1e-5


def test_keeping_all_that_calibration_saw_is_not_called_exact():
    root = torch.zeros(384)
    root[:3] = 1
    solution = solved(delta("flat", *SHAPE), Weighting(root))
    assert solution.retained == pytest.approx(1)
    assert not solution.exact


@pytest.mark.parametrize("device", DEVICES)
def test_a_zero_delta_has_no_rank(device):
    draw = noise(4)
    blank, pair = LowRank(torch.zeros(320, 12), draw(12, 384)), LowRank(draw(320, 12), draw(12, 384))
    zeros = Dense(torch.zeros(SHAPE)), Hadamard(blank, pair), Kronecker(torch.zeros(4, 4), draw(80, 96))
    for term in (*zeros, pair.scaled(0.0), LowRank(draw(320, 0), draw(0, 384))):
        solution = solved([term], weighting("covariance", 384), device=device)
        assert (solution.factors.rank, solution.factors.shape) == (0, SHAPE)
        assert solution.exact and solution.retained == 1


@pytest.mark.parametrize("way", ["single", "batched"])
@pytest.mark.parametrize(("size", "activations"), [(1e-12, 1e-15), (1e10, 1e15), (1e-8, 1e12)])
def test_magnitudes_do_not_matter(size, activations, way, request):
    if way == "batched":
        request.getfixturevalue("batched")
    weights = weighting("covariance", 384)
    weights = Weighting(weights.root * activations, weights.basis * activations)
    asked = Problem([Dense(noise(5)(*SHAPE) * size)], weights, 32, CPU)
    lost, least = losses(asked, solve([asked])[0])
    assert lost <= 1.01 * least


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 50), st.integers(1, 45), st.integers(0, 99))
def test_any_small_shape_and_rank(rows, cols, true_rank, rank, seed):
    draw = noise(seed)
    terms = [LowRank(draw(rows, true_rank).half(), draw(true_rank, cols).bfloat16(), scale=0.5)]
    asked = Problem(terms, Weighting(draw(cols).exp(), draw(cols, seed % 3)), rank, CPU)
    (solution,) = solve([asked])
    lost, least = losses(asked, solution)
    assert solution.factors.rank <= min(rows, cols, true_rank, rank)
    assert lost <= 1.001 * least + 1e-8


@pytest.mark.parametrize("kind", ["lokr", "loha", "flat"])
def test_a_result_does_not_depend_on_the_others_in_its_batch(kind, batched):
    problems = [problem(kind, weights, seed=seed) for seed, weights in enumerate(["none", "rms", "dead"] * 2)]
    together = solve(problems)
    assert all(map(same, together, reversed(solve(problems[::-1]))))
    assert same(together[4], solve(problems[4:5])[0])


def stream(problems, **options):
    """The solutions by index, and how many problems had been read and not answered as each solution came."""
    read, solutions, waited = [], {}, []
    for index, solution in solve_stream((read.append(each) or each for each in enumerate(problems)), **options):
        waited.append(len(read) - len(solutions))
        solutions[index] = solution
    return solutions, waited


def test_a_stream_is_read_only_until_a_batch_is_full(batched):
    assert stream(problem("flat", seed=seed) for seed in range(6))[1] == [4, 3, 2, 1, 2, 1]


def test_what_cannot_be_batched_is_answered_before_more_is_read():
    assert stream(problem("flat", seed=seed) for seed in range(3))[1] == [1, 1, 1]


def test_a_bound_on_the_waiting_memory_holds_and_changes_no_result(batched):
    problems = [problem("flat", "none", shape=shape, seed=seed) for seed in range(3) for shape in (SHAPE, SHAPE[::-1])]
    solutions, waited = stream(problems, waiting_bytes=2 * problems[0].nbytes())
    assert max(waited) == 3
    assert all(same(solutions[index], solution) for index, solution in enumerate(solve(problems)))


def test_a_solved_problem_is_freed_before_the_next_is_built():
    built = []

    def build(seed):
        assert not any(reference() is not None for reference in built)
        matrix = noise(seed)(*SHAPE)
        built.append(weakref.ref(matrix))
        return seed, Problem([Dense(matrix)], None, 8, CPU)

    assert [key for key, _ in solve_stream(map(build, range(3)))] == [0, 1, 2]


def test_the_callers_modes_hold_between_solutions(batched):
    with torch.autocast("cpu"):
        modes = [
            (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) for _ in solve_stream([(0, problem("flat"))])
        ]
    assert modes == [(True, True)]


def test_nothing_of_the_callers_changes():
    asked = problem("mixed")
    held = [tensor for term in asked.terms for tensor in term.tensors] + [asked.weighting.root, asked.weighting.basis]
    copies, state, (plain,) = [tensor.clone() for tensor in held], torch.get_rng_state(), solve([asked])
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            (coarse,) = solve([asked])
        assert torch.get_float32_matmul_precision() == "medium" and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision(before)
    assert same(plain, coarse)
    assert torch.equal(state, torch.get_rng_state()) and torch.is_grad_enabled()
    assert all(map(torch.equal, held, copies))


@pytest.mark.parametrize(("fits", "tried"), [(2, [4, 2, 2]), (0, [4, 2, 1])])
def test_out_of_memory_halves_the_batch_and_then_goes_one_by_one(fits, tried, batched, monkeypatch):
    sizes, real = [], batched_solver.solve_batch

    def cramped(problems, size):
        sizes.append(size)
        if size > fits:
            raise torch.OutOfMemoryError
        return real(problems, size)

    monkeypatch.setattr(batched_solver, "solve_batch", cramped)
    problems = [problem("lokr", seed=seed) for seed in range(3)]
    for asked, solution in zip(problems, solve(problems), strict=True):
        lost, least = losses(asked, solution)
        assert lost <= 1.02 * least
    assert sizes == tried


def test_batches_shrink_to_what_is_free_without_waiting_for_an_error(batched, monkeypatch):
    asked, sizes, real = problem("lokr"), [], batched_solver.solve_batch
    monkeypatch.setattr(batched_solver, "solve_batch", lambda each, size: sizes.append(size) or real(each, size))
    for free in (10**9, 10**6, 10**4):
        monkeypatch.setattr(driver, "free_bytes", lambda device, free=free: free)
        lost, least = losses(asked, solve([asked])[0])
        assert lost <= 1.02 * least
    assert len(sizes) == 2 and sizes[0] == 4 > sizes[1]


def test_out_of_memory_on_one_layer_moves_it_to_the_cpu(monkeypatch):
    devices, real = [], single.solve_one

    def cramped(asked):
        devices.append(asked.device.type)
        if asked.device.type != "cpu":
            raise torch.OutOfMemoryError
        return real(asked)

    monkeypatch.setattr(single, "solve_one", cramped)
    monkeypatch.setattr(driver, "free_bytes", lambda device: 2 * driver.WORKSPACE)
    assert same(driver._solve_alone(problem("lokr", device="cuda")), real(problem("lokr")))
    assert devices == ["cuda", "cpu"]


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_values_that_are_not_finite_are_refused(bad):
    matrix, root = torch.ones(SHAPE), torch.ones(384)
    root[3] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        solved([Dense(matrix)], Weighting(root))
    matrix[1, 2] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        solved([Dense(matrix)])


@pytest.mark.parametrize("device", DEVICES)
def test_sketches_expanded_in_a_batch_weight_as_each_alone_does(device, batched):
    def sketched(seed):
        random = torch.Generator().manual_seed(seed)
        rms = torch.randn(SHAPE[1], generator=random).exp() * 10**seed
        basis = torch.randn(SHAPE[1], 8, generator=random) * rms[:, None] / 4
        return Statistic.packed(999, 8 * (1 + seed), rms, basis).weighting("covariance")

    sketches = [sketched(seed) for seed in range(3)]
    plain = [Weighting(each.root, each.basis) for each in sketches]
    terms = delta("lokr", *SHAPE, 0)
    solutions = solve([Problem(terms, each, 32, torch.device(device)) for each in (*sketches, *plain)])
    for sketch, found, expected in zip(sketches, solutions, solutions[3:], strict=False):
        assert found.retained == pytest.approx(expected.retained, abs=2e-3)
        lost, least = losses(Problem(terms, sketch, 32, CPU), found)
        assert lost < 1.03 * least


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3072, 3072), (18432, 3072), (3072, 15360)])
@pytest.mark.parametrize("kind", ["lokr", "wide loha", "gained lokr"])
def test_real_sizes_are_repeatable_within_a_gigabyte(kind, shape):
    problems = [problem(kind, "outliers", 256, "cuda", shape, seed) for seed in range(2)]
    state, start = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    solutions = solve(problems * 40)
    kept = sum(solution.factors.nbytes() for solution in solutions)
    assert torch.cuda.max_memory_allocated() - start - kept <= 1e9
    assert all(solution.factors.up.dtype == torch.bfloat16 for solution in solutions)  # none needed the slow way
    assert same(solutions[1], solutions[79]) and same(solutions[1], solve(problems[1:])[0])
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("spare", [300e6, 40e6])
def test_a_nearly_full_gpu_still_gives_the_answer(spare):
    asked = problem("lokr", "covariance", 256, "cuda", (3072, 3072))
    (roomy,) = solve([asked])
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
    try:
        (cramped,) = solve([asked])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert cramped.retained == pytest.approx(roomy.retained, rel=0.01)
