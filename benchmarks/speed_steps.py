"""The step table of `speed.py`: one model in one format, bare, under each adapter, under the peers, and in bfloat16."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import sdnq
import speed_formats as formats
import torch
from speed_models import Bench, lengthened, twin, with_channel, with_peft
from speed_suites import Model, Step, timed

import loragraft
from loragraft.kernels import devices

ADAPTERS = {
    "LoRA 32": ("lora", 32),
    "LoKr 4": ("lokr", 4),
    "LoKr 8": ("lokr", 8),
    "LoHa 32": ("loha", 32),
    "DoRA 32": ("dora", 32),
    "LoRA 256": ("lora", 256),
}
"""Each one's family, and its rank or factor."""
FLUX_TOKENS = ((4096, 512), (768, 256))
"""Of the image and of the text."""
COLUMNS = ("", "Tokens", "Bare", "`accelerate`", *ADAPTERS, "Fastest peer, LoRA 32", "Notes")


@dataclass(frozen=True)
class Setup:
    """A model in a format. `eager` adds rows that include Python's time.

    triton: False hides it from loragraft and from the quantizer. consumer: decide as on a card whose int8 products are
    four times as fast as its 16-bit ones.
    """

    label: str
    quantize: Callable[[Model], Model]
    model: str = "flux"
    eager: bool = False
    triton: bool = True
    consumer: bool = False


def _sdnq(weights_dtype: str, **options: bool) -> Callable[[Model], Model]:
    return partial(sdnq.sdnq_post_load_quant, weights_dtype=weights_dtype, **options)


_SVD, _INT8 = _sdnq("uint4", use_svd=True), _sdnq("int8", use_quantized_matmul=True)
_Q4_K = partial(formats.to_gguf, name="Q4_K")
SETUPS = {
    "svd": Setup("uint4 with SVD", _SVD, eager=True),
    "uint4": Setup("uint4", _sdnq("uint4")),
    "hadamard": Setup("uint4 with Hadamard", _sdnq("uint4", use_hadamard=True)),
    "uint3": Setup("uint3", _sdnq("uint3")),
    "int6": Setup("int6", _sdnq("int6")),
    "float5": Setup("SDNQ's float5", _sdnq("float5_e2m2fn")),
    "fp8": Setup("fp8, cast", formats.to_cast_fp8),
    "fp8-scaled": Setup("fp8, scaled", formats.to_scaled_fp8),
    "nf4": Setup("NF4", formats.to_nf4),
    "q4_k": Setup("GGUF Q4_K", _Q4_K, eager=True),
    **{name.lower(): Setup(f"GGUF {name}", partial(formats.to_gguf, name=name)) for name in ("Q5_K", "Q6_K", "Q8_0")},
    "svd-matmul": Setup("uint4 with SVD, quantized matmul", _sdnq("uint4", use_svd=True, use_quantized_matmul=True)),
    "int8-matmul": Setup("int8, quantized matmul", _INT8),
    "int8-consumer": Setup("int8, quantized matmul, as on a consumer card", _INT8, consumer=True),
    "svd-torch": Setup("No Triton: uint4 with SVD", _SVD, triton=False),
    "svd-matmul-torch": Setup(
        "No Triton: uint4 with SVD, quantized matmul",
        _sdnq("uint4", use_svd=True, use_quantized_matmul=True),
        triton=False,
    ),
    "fp8-torch": Setup("No Triton: fp8, cast", formats.to_cast_fp8, triton=False),
    "q4_k-torch": Setup("No Triton: GGUF Q4_K", _Q4_K, triton=False),
    "sdxl": Setup("SDXL, uint4 with SVD", _SVD, "sdxl", eager=True),
    "sdxl-torch": Setup("No Triton: SDXL, uint4 with SVD", _SVD, "sdxl", eager=True, triton=False),
}


class Steps:
    """A setup's variants, built, compiled and recorded. Reading `rows` measures them."""

    def __init__(self, setup: Setup, bench: Bench, folder: Path) -> None:
        self.setup, self.bench, self.folder = setup, bench, folder
        if not setup.triton:
            mock.patch.object(devices, "has_matrix_units", return_value=False).start()
            devices.runs_kernels.cache_clear()
            mock.patch.object(sdnq.common, "use_torch_compile", False).start()
            torch.compiler.set_stance("force_eager")
        if setup.consumer:
            mock.patch.object(devices, "has_full_rate_floats", return_value=False).start()
        self.notes: list[str] = []
        self.models = self._variants()
        if setup.model == "flux":
            inputs = {f"{sum(tokens):,}": bench.flux_inputs(*tokens) for tokens in FLUX_TOKENS}
        else:
            inputs = {"1024², batch 2": bench.sdxl_inputs()}
        self.steps: dict[str, list[Step]] = {}
        for tokens, given in inputs.items():
            eager = [partial(model, **given) for model in self.models.values()]
            with _constants_kept():
                self.steps[tokens] = [_recorded(step) for step in eager]
            if setup.eager:
                self.steps[f"{tokens}, eager"] = eager
        torch.cuda.empty_cache()

    def rows(self, rounds: int) -> Iterator[list[str]]:
        for tokens, steps in self.steps.items():
            turns = [[timed(step) for step in steps] for _ in range(rounds + 1)][1:]
            seconds = dict(zip(self.models, map(median, zip(*turns, strict=True)), strict=True))
            yield [self.setup.label, tokens, *self._cells(seconds)]

    def _cells(self, seconds: dict[str, float]) -> list[str]:
        bare, unquantized = fmean([seconds["bare"], seconds["bare again"]]), seconds["bfloat16"]
        cells = {name: f"{time / unquantized:.2f} ({time / bare - 1:+.0%})" for name, time in seconds.items()}
        peer = min(seconds.keys() & {"PEFT", "SDNQ's channel"}, key=seconds.__getitem__)
        noise = abs(seconds["bare"] - seconds["bare again"]) / bare
        notes = [f"bfloat16 {unquantized * 1e3:.1f} ms", f"two bare runs differ by {noise:.1%}", *self.notes]
        ours = [cells[name] for name in ("accelerate", *ADAPTERS)]
        return [f"{bare / unquantized:.2f}", *ours, f"{cells[peer]}, {peer}", "; ".join(notes)]

    def _variants(self) -> dict[str, Model]:
        """FLUX.1 has two double and four single blocks. The second half has the first's weights, to save memory."""
        unquantized = self.bench.short_flux() if self.setup.model == "flux" else self.bench.sdxl()
        casts = self.setup.quantize is formats.to_cast_fp8
        quantized = self.setup.quantize(twin(unquantized, own_parameters=True))
        if self.setup.model == "flux":
            unquantized, quantized = lengthened(unquantized, 2, 4), lengthened(quantized, 2, 4)

        def fresh() -> Model:
            return formats.with_casting(twin(quantized, own_parameters=True)) if casts else twin(quantized)

        models = {"bfloat16": unquantized, "bare": fresh(), "bare again": fresh()}
        models["accelerate"] = fresh()
        self._attach(models["accelerate"], accelerate=True).apply({})
        for label, (family, size) in ADAPTERS.items():
            path = self.bench.write_adapter(self.folder / f"{label}.safetensors", models["bfloat16"], family, size)
            models[label] = fresh()
            self._note_routes(label, self._attach(models[label]).apply({path: 0.8}))
        models["PEFT"] = with_peft(fresh(), 32, 1)
        if any(hasattr(module, "sdnq_dequantizer") for module in quantized.modules()):
            models["SDNQ's channel"] = with_channel(fresh(), self.folder / "LoRA 32.safetensors")
        return models

    def _attach(self, model: Model, accelerate: bool = False) -> loragraft.Graft:
        """Default settings, once the checkpoint's one capture is over."""
        return loragraft.attach(model, loragraft.Settings(capture=False, data_dir=self.folder, accelerate=accelerate))

    def _note_routes(self, label: str, report: loragraft.Report) -> None:
        if not all(row.exact for row in report.layers):
            self.notes.append(f"{label} IS COMPRESSED")
        if label == "LoRA 32":
            routes = Counter(row.route for row in report.layers)
            self.notes.append(", ".join(f"{count} {route}" for route, count in routes.most_common()))


@cache
def _graph_pool() -> object:
    return torch.cuda.graph_pool_handle()


def _recorded(step: partial) -> Step:
    """The same kernels as a CUDA graph. An eager step on a fast card often waits for Python; a replay never does."""
    # Layerwise casting gives a weight new memory on each call, and a replay must find it where it was recorded.
    in_fp8 = [(weight, weight.data) for weight in step.func.parameters() if weight.dtype == torch.float8_e4m3fn]

    def run() -> torch.Tensor:
        sample = step().sample
        for weight, data in in_fp8:
            weight.data = data
        return sample

    if not run().isfinite().all():
        raise ArithmeticError("a step gave NaN or infinity, so its time means nothing")
    if not torch.cuda.is_available():
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, _graph_pool()):
        run()
    return partial(_replay, graph, step)


def _replay(graph: torch.cuda.CUDAGraph, step: Step) -> None:
    """`step` keeps alive the inputs that the graph reads."""
    graph.replay()


@contextmanager
def _constants_kept() -> Iterator[None]:
    """diffusers' GGUF decoders send a list of shifts to the GPU on every call, which a graph can't record."""

    def tensor(values: object, **options: object) -> torch.Tensor:
        return _constant(tuple(values), **options) if isinstance(values, list) else _make_tensor(values, **options)

    with mock.patch.object(torch, "tensor", tensor):
        yield


_make_tensor = torch.tensor
_constant = cache(torch.tensor)
