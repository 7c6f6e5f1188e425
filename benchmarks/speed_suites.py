"""The rows of `speed.py`. A suite first builds and compiles all it needs; it measures only as its rows are read."""

from __future__ import annotations

import atexit
import gc
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, median

import solver
import torch
from speed_models import DTYPE, Bench, targets, twin, with_channel, with_peft

import loragraft
from loragraft.kernels import devices
from loragraft.routes.stack import padded_rank

Model = torch.nn.Module
Step = Callable[[], object]
REPLAYS = 5
PEERS = ("branch", "channel", "peft")
TINY_SOLVE = ({(256, 256): 2}, 16)


@dataclass
class Row:
    label: str
    value: str
    peers: dict[str, str] = field(default_factory=dict)
    must: tuple[str, bool] | None = None
    aim: tuple[str, bool] | None = None
    notes: str = ""

    def cells(self) -> list[str]:
        goals = {name: goal for name, goal in (("must", self.must), ("aim", self.aim)) if goal}
        met = "MISSED" if self.must and not self.must[1] else " and ".join(n for n, goal in goals.items() if goal[1])
        wanted = [goal[0] if goal else "" for goal in (self.must, self.aim)]
        return [self.label, self.value, *(self.peers.get(peer, "") for peer in PEERS), *wanted, met, self.notes]


@dataclass(frozen=True)
class Request:
    """`count` adapters of a family. `must` is the most that it may add to a step of FLUX.1 at 4,608 tokens."""

    label: str
    family: str
    size: int
    must: float
    count: int = 1


LORA = Request("LoRA, rank 32", "lora", 32, 0.02)
STACK = Request("four LoRAs, rank 8", "lora", 8, 0.02, count=4)
WIDE = Request("LoRA, rank 256", "lora", 256, 0.05)
LOKRS = [Request(f"LoKr, factor {factor}", "lokr", factor, 0.03) for factor in (4, 8, 16)]
LOHA = Request("LoHa, rank 32", "loha", 32, 0.03)
DORA = Request("DoRA, rank 32", "dora", 32, 0.03)
SOME = [LORA, WIDE, LOKRS[1], LOHA, DORA]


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


def recorded(steps: list[Step]) -> list[Step]:
    """The same kernels as CUDA graphs. An eager step on a fast card often waits for Python; a replay never does."""
    graphs, pool = [torch.cuda.CUDAGraph() for _ in steps], torch.cuda.graph_pool_handle()
    for graph, step in zip(graphs, steps, strict=True):
        with torch.cuda.graph(graph, pool):
            step()
    return [graph.replay for graph in graphs]


def at_most(value: float, limit: float, text: str) -> tuple[str, bool]:
    return text, value <= limit


class Suites:
    def __init__(self, bench: Bench, folder: Path, rounds: int) -> None:
        self.bench, self.folder, self.rounds = bench, folder, rounds
        self._numbers = itertools.count()

    def attach(self, model: Model, **settings: str) -> loragraft.Graft:
        return loragraft.attach(model, loragraft.Settings(capture=False, data_dir=self.folder, **settings))

    def write(self, model: Model, family: str, size: int) -> Path:
        return self.bench.write_adapter(self.folder / f"{next(self._numbers)}.safetensors", model, family, size)

    def variants(self, bare: Model, request: Request) -> tuple[dict[str, Model], str]:
        """The model under each host, and the routes that the planner chose."""
        files = {self.write(bare, request.family, request.size): 0.8 for _ in range(request.count)}
        models = {"loragraft": twin(bare), "branch": twin(bare)}
        report = self.attach(models["loragraft"]).apply(files)
        self.attach(models["branch"], route="branch", mode="exact").apply(files)
        if request.family == "lora":
            joined = self.write(bare, "lora", request.size * request.count) if len(files) > 1 else next(iter(files))
            models["channel"] = with_channel(twin(bare), joined)
            models["peft"] = with_peft(twin(bare), request.size, request.count)
        routes = Counter(row.route + ("" if row.exact else " (compressed)") for row in report.layers)
        return models, ", ".join(f"{count // request.count} {route}" for route, count in routes.most_common())

    def steps(
        self, bare: Model, inputs: dict[str, dict], requests: Sequence[Request], goals: Callable
    ) -> Iterator[Row]:
        hosted = {request: self.variants(bare, request) for request in requests}
        # The bare model runs twice: the difference is the noise.
        models = [bare, twin(bare), *(model for variants, _ in hosted.values() for model in variants.values())]
        for model, arguments in itertools.product(models, inputs.values()):
            if not model(**arguments).sample.isfinite().all():
                raise ArithmeticError("a step gave NaN or infinity, so its time means nothing")

        def section(title: str, steps: list[Step], replayed: bool) -> Iterator[Row]:
            turns = [[timed(step) for step in steps] for _ in range(REPLAYS if replayed else self.rounds)]
            seconds = dict(zip(models, map(median, zip(*turns, strict=True)), strict=True))
            base = fmean([seconds[models[0]], seconds[models[1]]])
            noise = abs(seconds[models[0]] - seconds[models[1]]) / base
            heading = f"**{title}, {'GPU alone' if replayed else 'eager'}**"
            yield Row(heading, f"bare: {base * 1e3:.1f} ms", notes=f"two bare runs differ by {noise:.1%}")
            for request, (variants, routes) in hosted.items():
                added = {host: seconds[model] / base - 1 for host, model in variants.items()}
                texts = {host: f"{share:+.1%}" for host, share in added.items()}
                yield Row(request.label, texts["loragraft"], texts, *goals(title, request, added), routes)

        def rows() -> Iterator[Row]:
            steps = {title: [partial(model, **given) for model in models] for title, given in inputs.items()}
            for title in steps:
                yield from section(title, steps[title], replayed=False)
            for title in steps if self.bench.device == "cuda" else ():
                yield from section(title, recorded(steps[title]), replayed=True)

        return rows()

    def flux(self) -> Iterator[Row]:
        full, small = "FLUX.1, 4,608 tokens", "FLUX.1, 1,024 tokens"
        inputs = {full: self.bench.flux_inputs(4096, 512), small: self.bench.flux_inputs(768, 256)}

        def goals(title: str, request: Request, added: dict[str, float]) -> tuple:
            if title == small:
                return beats_branch(title, request, added)
            ours = added["loragraft"]
            return at_most(ours, request.must, f"{request.must:+.0%}"), at_most(ours, 0, "+0%")

        return self.steps(self.bench.flux(), inputs, [LORA, STACK, WIDE, *LOKRS, LOHA, DORA], goals)

    def int8(self) -> Iterator[Row]:
        def goals(_title: str, _request: Request, added: dict[str, float]) -> tuple:
            ours, peers = added["loragraft"], min(added["channel"], added["peft"])
            return at_most(ours, peers, "ahead of both"), at_most(ours, 0.05, "+5%")

        inputs = {"FLUX.1, 4,608 tokens, quantized matmul": self.bench.flux_inputs(4096, 512)}
        return self.steps(self.bench.flux(matmul=True), inputs, [LORA], goals)

    def qwen(self) -> Iterator[Row]:
        return self.steps(self.bench.qwen(), {"Qwen-Image, 4,224 tokens": self.bench.qwen_inputs()}, SOME, beats_branch)

    def sdxl(self) -> Iterator[Row]:
        return self.steps(self.bench.sdxl(), {"SDXL, 1024², batch 2": self.bench.sdxl_inputs()}, SOME, beats_branch)

    def capture(self) -> Iterator[Row]:
        model, full, small = self.bench.flux(), self.bench.flux_inputs(4096, 512), self.bench.flux_inputs(768, 256)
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
            added = ours / base - 1
            goals = (at_most(added, 0.05, "+5%"), at_most(added, 0.01, "+1%")) if inputs is full else (None, None)
            return Row(f"Capture, mean step, {title}", f"{added:+.1%}", {}, *goals, notes)

        return map(row, cases)

    def requests(self) -> Iterator[Row]:
        model, used = self.bench.whole_flux(), torch.cuda.memory_allocated
        files = [self.write(model, "lora", 32) for _ in range(3)]
        padded = sum(
            padded_rank(32) * (m.in_features + m.out_features) * DTYPE.itemsize for m in targets(model).values()
        )
        graft = self.attach(model)

        def rows() -> Iterator[Row]:
            os.environ["TRITON_CACHE_DIR"] = str(self.folder / "triton")
            compiling = timed(partial(devices.runs_kernels, model.device, DTYPE))
            yield Row("First call: compiling a kernel", f"{compiling:.1f} s", notes="with Triton's cache empty")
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
            goals = at_most(change, 0.05, "50 ms"), at_most(change, 0.005, "5 ms")
            yield Row("Change of strength", f"{change * 1e3:.1f} ms", {}, *goals, layers)
            goals = at_most(use, 1, "1 s"), at_most(use, 0.3, "0.3 s")
            notes = f"{layers}, {padded / 1e6:.0f} MB; only reading it into memory takes {median(reads):.2f} s"
            yield Row("First use of a rank-32 file", f"{use:.2f} s", {}, *goals, notes)
            yield Row("Memory over the padded factors", f"{held:+.1%}", must=at_most(held, 0.1, "+10%"))

        return rows()

    def solver(self) -> Iterator[Row]:
        smaller = TINY_SOLVE if self.bench.tiny else ()
        for case in solver.GPU_CASES:
            found = solver.compare(case, self.bench.device, *smaller)
            goals = [(f"{least}×", found.speedup >= least and found.optimum >= 0.99) for least in (40, 100)]
            notes = f"{found.seconds:.2f} s for {found.layers} layers, {found.optimum:.1%} of the optimum"
            yield Row(f"Solver, {case}", f"{found.speedup:.0f}×", {}, *goals, notes)
        yield Row("Hardware", describe(self.bench.device))

    def cpu_solver(self) -> Iterator[Row]:
        found = solver.compare("loha-32", "cpu", *(TINY_SOLVE if self.bench.tiny else (solver.WIDE_2048, 128)))
        must, notes = ("1.5×", found.speedup >= 1.5), f"{found.optimum:.1%} of the optimum"
        yield Row("Solver on the CPU, loha-32", f"{found.speedup:.1f}×", must=must, notes=notes)


def beats_branch(_title: str, _request: Request, added: dict[str, float]) -> tuple:
    return at_most(added["loragraft"], added["branch"], "the branch's"), None


def describe(device: str) -> str:
    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}"


def prepare(name: str, folder: Path, rounds: int, tiny: bool) -> Iterator[Row]:
    if not (tiny or name == "cpu_solver" or torch.cuda.is_available()):
        raise SystemExit("This benchmark needs a GPU; --tiny tries it without one.")
    bench = Bench("cuda" if torch.cuda.is_available() else "cpu", tiny)
    rows = getattr(Suites(bench, folder, rounds), name)()
    gc.collect()
    gc.freeze()  # or a collection would walk all the variants' modules in the middle of someone's step
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
    return rows
