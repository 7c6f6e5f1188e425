"""The suites of `speed.py` beside the step table. Each first builds all it needs, and measures as its rows are read."""

from __future__ import annotations

import gc
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, median

import solver
import torch
from speed_models import DTYPE, Bench, targets, twin

import loragraft
from loragraft.kernels import devices
from loragraft.routes.stack import padded_rank

Model = torch.nn.Module
Step = Callable[[], object]
TINY_SOLVE = ({(256, 256): 2}, 16)
COLUMNS = ("", "loragraft", "Notes")
Row = tuple[str, str, str]


def timed(work: Step) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def timed_on_gpu(work: Step) -> float:
    """For work that can't be recorded: the GPU first spins for about 0.1 s, so that it never waits for Python."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000_000)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


class Suites:
    def __init__(self, bench: Bench, folder: Path) -> None:
        self.bench, self.folder = bench, folder

    def capture(self) -> Iterator[Row]:
        model, full, small = self.bench.flux(4, 8), self.bench.flux_inputs(4096, 512), self.bench.flux_inputs(768, 256)
        bare, hooked, sums = twin(model), twin(model), Counter()
        # With few tokens every step waits for Python, on any host, so nothing of a capture hides behind the GPU.
        cases = {"eager": (timed, full), "eager at 1,024 tokens": (timed, small)}
        if self.bench.device == "cuda":
            cases["GPU alone"] = timed_on_gpu, full
        fresh = {title: twin(model) for title in cases}

        def sum_squares(layer: Model, args: tuple) -> None:
            sums[layer] += args[0].flatten(0, -2).float().square().sum(0)

        for layer in targets(hooked).values():
            layer.register_forward_pre_hook(sum_squares)
        for each, given in itertools.product((bare, hooked), (full, small)):
            each(**given)

        def row(title: str) -> Row:
            watched, (clock, inputs), turns, after = fresh[title], cases[title], [], []
            calibrator = loragraft.attach(watched, loragraft.Settings(data_dir=self.folder / title)).calibrator
            while calibrator.status().state == "capturing":  # generations of 24 steps, one after another
                inputs["timestep"].fill_(1 - len(turns) % 24 / 24)
                turns.append([clock(partial(each, **inputs)) for each in (bare, hooked, watched)])
            base, peer, ours = map(fmean, zip(*turns, strict=True))
            while calibrator.status().state == "storing":
                after.append(clock(partial(watched, **inputs)) - base)
            notes = f"{len(turns)} steps of {base * 1e3:.1f} ms, the first {turns[0][2] * 1e3:.0f} ms; "
            notes += (
                f"storing delays {len(after)} more by {sum(after):.2f} s in all; SD.Next's way {peer / base - 1:+.0%}"
            )
            return f"Capture, mean step, {title}", f"{ours / base - 1:+.1%}", notes

        return map(row, cases)

    def requests(self) -> Iterator[Row]:
        model, used = self.bench.flux(19, 38), torch.cuda.memory_allocated
        files = [self.bench.write_adapter(self.folder / f"{n}.safetensors", model, "lora", 32) for n in range(3)]
        padded = sum(
            padded_rank(32) * (m.in_features + m.out_features) * DTYPE.itemsize for m in targets(model).values()
        )
        graft = loragraft.attach(model, loragraft.Settings(capture=False, data_dir=self.folder))

        def rows() -> Iterator[Row]:
            os.environ["TRITON_CACHE_DIR"] = str(self.folder / "triton")
            compiling = timed(partial(devices.runs_kernels, model.device, DTYPE))
            yield "First call: compiling a kernel", f"{compiling:.1f} s", "with Triton's cache empty"
            firsts, helds, reads, kept = [], [], [], []
            for path in files:
                graft.apply({})
                reads.append(timed(lambda path=path: kept.append(path.read_bytes())))
                gc.collect()
                before = used()
                firsts.append(timed(partial(graft.apply, {path: 1.0})))
                helds.append((used() - before) / padded - 1)
            change = median(timed(partial(graft.apply, {files[-1]: step / 10})) for step in range(1, 22))
            use, held, layers = median(firsts), max(helds), f"{len(targets(model))} layers"
            yield "Change of strength", f"{change * 1e3:.1f} ms", layers
            notes = f"{layers}, {padded / 1e6:.0f} MB; only reading it into memory takes {median(reads):.2f} s"
            yield "First use of a rank-32 file", f"{use:.2f} s", notes
            yield "Memory over the padded factors", f"{held:+.1%}", ""

        return rows()

    def solver(self) -> Iterator[Row]:
        smaller = TINY_SOLVE if self.bench.tiny else ()
        for case in solver.GPU_CASES:
            found = solver.compare(case, self.bench.device, *smaller)
            notes = f"{found.seconds:.2f} s for {found.layers} layers, {found.optimum:.1%} of the optimum"
            yield f"Solver, {case}", f"{found.speedup:.0f}×", notes
        yield "Hardware", describe(self.bench.device), ""

    def cpu_solver(self) -> Iterator[Row]:
        found = solver.compare("loha-32", "cpu", *(TINY_SOLVE if self.bench.tiny else (solver.WIDE_2048, 128)))
        yield "Solver on the CPU, loha-32", f"{found.speedup:.1f}×", f"{found.optimum:.1%} of the optimum"


def describe(device: str) -> str:
    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}"


SUITES = {suite.__name__: suite for suite in (Suites.capture, Suites.requests, Suites.solver, Suites.cpu_solver)}
