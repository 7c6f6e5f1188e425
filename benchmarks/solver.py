"""The solver beside `torch.svd_lowrank`, which is SD.Next's way.

    python benchmarks/solver.py          # FLUX.1's 494 linears at rank 256 on a GPU
    python benchmarks/solver.py --cpu    # 2048-wide layers at rank 128

The solver runs on every layer. The peer's time depends on the shape alone, so it runs on a sample of each shape and is
multiplied up; it is handed the dense, weighted delta for free. Both find their inputs on the device. Quality is
measured on the same sample, against a float64 eigendecomposition.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from loragraft.deltas import Hadamard, Kronecker, LowRank, Term, Weighting
from loragraft.solver import Problem, Solution, solve

T = TypeVar("T")
Shape = tuple[int, int]
FLUX = {(3072, 3072): 266, (12288, 3072): 76, (3072, 12288): 38, (3072, 15360): 38, (18432, 3072): 38, (9216, 3072): 38}
WIDE_2048 = {(2048, 2048): 4}
GPU_CASES = ("loha-32", "lokr-8")
CPU_CASES = ("loha-16", "loha-32", "lokr-8")


@dataclass(frozen=True)
class Row:
    """optimum: the worst sampled layer's energy over the most that can be kept. misreport: the worst `retained`."""

    case: str
    layers: int
    seconds: float
    peer_seconds: float
    optimum: float
    peer_optimum: float
    misreport: float
    workspace: int | None

    @property
    def speedup(self) -> float:
        return self.peer_seconds / self.seconds


def compare(
    case: str, device: str = "cuda", shapes: Mapping[Shape, int] = FLUX, rank: int = 256, sample: int = 1
) -> Row:
    """`case` is "loha-<rank>" or "lokr-<factor>"."""
    where = torch.device(device)
    draw = partial(torch.randn, generator=torch.Generator(where).manual_seed(0), device=where)
    groups = [
        [Problem([_delta(case, shape, draw)], _calibration(shape[1], draw), rank, where) for _ in range(count)]
        for shape, count in shapes.items()
    ]
    problems = [problem for group in groups for problem in group]
    solve([group[0] for group in groups])  # the libraries load their kernels
    workspace = _workspace(groups) if where.type == "cuda" else None
    seconds, solutions = _timed(lambda: solve(problems), where, 3)
    solved = dict(zip(problems, solutions, strict=True))

    peer_seconds, scores = 0.0, []
    for group in groups:
        for problem in group[:sample]:
            seen = _weighted(problem.terms[0].dense(), problem)
            took, left = _timed(partial(_peer, seen, rank), where, 2)
            peer_seconds += took * len(group) / len(group[:sample])
            scores.append(_scores(problem, seen.double(), solved[problem], left.double()))
    ours, theirs, misreports = zip(*scores, strict=True)
    return Row(case, len(problems), seconds, peer_seconds, min(ours), min(theirs), max(misreports), workspace)


def _delta(case: str, shape: Shape, draw: Callable[..., Tensor]) -> Term:
    """Random factors in bfloat16, as files hold them. Their spectra are flatter, so harder, than trained ones."""
    family, size, (rows, cols) = case.split("-")[0], int(case.split("-")[1]), shape
    if family == "lokr":
        return Kronecker(draw(size, size).bfloat16(), draw(rows // size, cols // size).bfloat16(), scale=1e-3)
    first, second = (LowRank(draw(rows, size).bfloat16(), draw(size, cols).bfloat16()) for _ in range(2))
    return Hadamard(first, second, scale=1e-4)


def _calibration(width: int, draw: Callable[..., Tensor]) -> Weighting:
    """Log-normal channels, one in 500 of them 30 times louder, and 64 correlated directions."""
    root = (0.5 * draw(width)).exp()
    root[::500] *= 30
    return Weighting(root, draw(width, 64) / torch.arange(1, 65, device=root.device))


def _weighted(matrix: Tensor, problem: Problem) -> Tensor:
    return torch.cat([matrix * problem.weighting.root, matrix @ problem.weighting.basis.to(matrix.dtype)], 1)


def _peer(seen: Tensor, rank: int) -> Tensor:
    return torch.svd_lowrank(seen, q=rank + 64, niter=8)[0][:, :rank]


def _scores(problem: Problem, seen: Tensor, solution: Solution, left: Tensor) -> tuple[float, float, float]:
    total = seen.square().sum()
    best = torch.linalg.eigvalsh(seen @ seen.T if len(seen) < seen.shape[1] else seen.T @ seen)[-problem.rank :].sum()
    kept = total - (seen - _weighted(solution.factors.dense(torch.float64), problem)).square().sum()
    return (
        float(kept / best),
        float((left.T @ seen).square().sum() / best),
        abs(float(kept / total) - solution.retained),
    )


def _workspace(groups: Sequence[Sequence[Problem]]) -> int:
    """Peak memory besides the results, shape by shape, so that later results hide nothing."""
    peaks = []
    for group in groups:
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        results = sum(solution.factors.nbytes() for solution in solve(group[:1]))  # padded to a whole batch
        peaks.append(torch.cuda.max_memory_allocated() - start - results)
    return max(peaks)


def _timed(work: Callable[[], T], device: torch.device, repeats: int) -> tuple[float, T]:
    """The best of some runs: wall time on a GPU, processor time on a CPU."""

    def now() -> float:
        if device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(repeats):
        start = now()
        result = work()
        times.append(now() - start)
    return min(times), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="such as loha-64 or lokr-4")
    parser.add_argument("--cpu", action="store_true", help="the CPU's rows, even where there is a GPU")
    parser.add_argument("--sample", type=int, default=1, help="layers of each shape for the peer and for quality")
    args = parser.parse_args()
    gpu = torch.cuda.is_available() and not args.cpu
    print(
        torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads", "torch", torch.__version__
    )
    print(
        "| Delta | Layers | Solver | svd_lowrank | Speed-up | Of the optimum | Peer's | `retained` off by | Workspace |"
    )
    print("|---" * 9 + "|")
    for case in args.cases or (GPU_CASES if gpu else CPU_CASES):
        row = compare(case, sample=args.sample) if gpu else compare(case, "cpu", WIDE_2048, 128, args.sample)
        memory = "" if row.workspace is None else f"{row.workspace / 1e6:.0f} MB"
        print(
            f"| {row.case} | {row.layers} | {row.seconds:.3f} s | {row.peer_seconds:.1f} s | {row.speedup:.1f}× "
            f"| {row.optimum:.2%} | {row.peer_optimum:.2%} | {row.misreport:.0e} | {memory} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
