"""Adapters under torch.compile: the eager result, no graph break, and no new graph for a new strength."""

import copy
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import loragraft
from tests.kernels.cases import DEVICE
from tests.support import layers
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import error, quantize, run_flux, tiny_flux


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(128, 128)

    def forward(self, x):
        return x + self.proj(x)


def blocks(dtype, count=3, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return quantize(
            torch.nn.Sequential(*(Block() for _ in range(count))).requires_grad_(False).to(DEVICE, dtype), **options
        )


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def attach(model, **settings):
    return loragraft.attach(model, loragraft.Settings(**{"capture": False} | settings))


@torch.no_grad()
def follow_requests(model, parts, run, folder, backend, tolerance, route, second=write_lokr, size=0.2):
    """Compile, then apply, remove, apply again, change the strength and swap. Returns the graphs made."""
    eager, counter = copy.deepcopy(model), CompileCounterWithBackend(backend)
    a, b = folder / "a.safetensors", folder / "b.safetensors"
    names = [name for name in linears(model) if hasattr(model.get_submodule(name), "sdnq_dequantizer")]
    write_lora(a, model, names, size=size)
    second(b, model, names, size=size, seed=1)
    for part in parts or ():
        part.compile(backend=counter, fullgraph=True)
    compiled = model if parts else torch.compile(model, backend=counter, fullgraph=True)
    bare, grafts, graphs = run(compiled), (attach(compiled), attach(eager)), []
    for request in ({a: 1.0}, {}, {a: 1.0}, {a: -0.5}, {b: 1.0}, {b: 2.0}):
        report, _ = (graft.apply(request) for graft in grafts)
        found, expected = run(compiled), run(eager)
        graphs.append(counter.frame_count)
        assert error(found, expected) < tolerance
        if request:
            assert {row.route for row in report.layers} == {route} and not report.skipped
            assert error(bare, expected) > 2 * tolerance
        else:
            assert torch.equal(found, bare)
    assert graphs[0] == graphs[3] and graphs[4] == graphs[5]
    return graphs


def on_noise(dtype):
    x = torch.randn(40, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)
    return lambda model: model(x)


@pytest.mark.parametrize("per_block", [False, True])
@pytest.mark.parametrize("route", ["branch", "fused"])
def test_a_compiled_model_follows_requests(route, per_block, tmp_path, request):
    dtype, tolerance = (torch.float32, 1e-5) if route == "branch" else (torch.bfloat16, 1e-2)
    if route == "fused":
        request.getfixturevalue("kernels")
    model = blocks(dtype, count=2)
    graphs = follow_requests(model, per_block and list(model), on_noise(dtype), tmp_path, "eager", tolerance, route)
    assert graphs[-1] == 3  # bare, a and b: blocks share their graphs


def test_a_compiled_model_follows_requests_with_quantized_matmul(kernels, tmp_path):
    model, run = blocks(torch.bfloat16, use_quantized_matmul=True), on_noise(torch.bfloat16)
    assert follow_requests(model, list(model), run, tmp_path, "aot_eager", 1e-2, "fused", write_lora)[-1] == 2


def test_a_compiled_model_follows_requests_with_inductor(tmp_path):
    model = blocks(torch.float32)
    follow_requests(model, list(model), on_noise(torch.float32), tmp_path, "inductor", 1e-5, "branch", write_lora)


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", [False, True])
@pytest.mark.parametrize("per_block", [False, True])
def test_the_fused_route_follows_requests_with_inductor(per_block, matmul, kernels, tmp_path):
    model, run = blocks(torch.bfloat16, use_quantized_matmul=matmul), on_noise(torch.bfloat16)
    second = write_lora if matmul else write_lokr
    graphs = follow_requests(model, per_block and list(model), run, tmp_path, "inductor", 2e-2, "fused", second)
    assert graphs[-1] == (2 if matmul else 3)


@pytest.mark.gpu
def test_flux_blocks_follow_requests_with_inductor(kernels, tmp_path):
    model = quantize(tiny_flux(None, dtype=torch.bfloat16, config={"num_layers": 0, "num_single_layers": 3}).to(DEVICE))
    run = partial(run_flux, device=DEVICE, dtype=torch.bfloat16)
    follow_requests(model, list(model.single_transformer_blocks), run, tmp_path, "inductor", 2e-2, "fused", size=1.0)


@torch.no_grad()
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_model_calibrates_like_an_eager_one(backend, tmp_path):
    model, run, found = blocks(torch.float32), on_noise(torch.float32), []
    write_lokr(path := tmp_path / "a.safetensors", model, linears(model), size=0.2)
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend=backend, fullgraph=True)
    run(compiled)
    for index, each in enumerate((eager, compiled)):
        graft = attach(each, mode="svd", rank=8, data_dir=tmp_path / str(index))
        with graft.calibrating():
            run(each)
        rows = graft.apply({path: 1.0}).layers
        assert {row.weighting for row in rows} == {"covariance"}
        found.append([row.retained for row in rows])
    assert found[1] == pytest.approx(found[0], abs=2e-3)


class Operations(TorchDispatchMode):
    """Lists each operator that runs, with the size of its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, result.numel() if isinstance(result, torch.Tensor) else 0))
        return result


@torch.no_grad()
def test_four_adapters_on_gguf_cost_what_one_of_their_joint_rank_does(tmp_path):
    pytest.importorskip("gguf")
    model = torch.nn.ModuleDict({"proj": layers.gguf(layers.float_linear(256, 256), "Q8_0")[0]})
    graft, x = attach(model), torch.ones(10, 256)
    paths = [tmp_path / f"{index}.safetensors" for index in range(5)]
    for index, path in enumerate(paths):
        write_lora(path, model, ["proj"], rank=4 if index else 16, seed=index)

    def work(request):
        graft.apply(request)
        with Operations() as seen:
            model["proj"](x)
        return seen.calls

    bare, one, four = work({}), work({paths[0]: 1.0}), work(dict.fromkeys(paths[1:], 0.5))
    assert four == one and len(one) > len(bare)
    assert [call for call in four if call[1] >= 256 * 256] == [call for call in bare if call[1] >= 256 * 256]
