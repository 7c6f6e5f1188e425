"""An adapter lives where its layer lives.

A CPU has nowhere to offload from, so here a model leaves for the meta device, and the tests count the stacks that are
alive. `test_offload.py` has the cases that measure a GPU's memory.
"""

import copy
import gc
import weakref
from contextlib import contextmanager

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import loragraft
from loragraft import Settings
from loragraft.calibration.capture.buffers import SumBuffers
from loragraft.graft import ShellGraft
from loragraft.host import Host
from loragraft.kernels.packing import pack
from loragraft.routes import residency
from loragraft.routes.host_stack import HostStack
from loragraft.routes.stack import Stack
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import run_flux, tiny_flux

CPU = torch.device("cpu")
QUIET = Settings(capture=False, mode="exact")


class Loads:
    """Every stack that was loaded from its terms, and the most that were alive at once."""

    def __init__(self):
        self.stacks, self.peak, self.limit = [], 0, None

    @property
    def alive(self):
        return sum(stack() is not None for stack in self.stacks)


@pytest.fixture
def loads(monkeypatch):
    seen, load = Loads(), Stack.load

    def counted(stack, *args):
        if seen.limit is not None and seen.alive >= seen.limit:
            raise torch.OutOfMemoryError("out of memory")
        loaded = load(stack, *args)
        seen.stacks.append(weakref.ref(loaded))
        seen.peak = max(seen.peak, seen.alive)
        return loaded

    monkeypatch.setattr(Stack, "load", counted)
    gc.disable()  # memory has to go at once, not at some later collection
    yield seen
    gc.enable()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("adapters"), tiny_flux(None)
    write_lora(folder / "lora.safetensors", model, linears(model, "blocks"), rank=16)
    write_lokr(folder / "lokr.safetensors", model, linears(model, "blocks"), seed=1)
    return {name: folder / f"{name}.safetensors" for name in ("lora", "lokr")}


@pytest.fixture(scope="module")
def expected(files):
    model = tiny_flux(None)
    loragraft.attach(model, QUIET).apply({files["lora"]: 1.0})
    return run_flux(model)


@contextmanager
def away(model):
    """As under model offload: the weights' memory is freed, and they come back in new memory."""
    state = copy.deepcopy(model.state_dict())
    nn.Module.to(model, "meta")
    yield
    model.load_state_dict(state, assign=True)


def test_factors_leave_with_the_weights_and_return_with_the_next_call(files, expected, loads):
    model = tiny_flux(None)
    graft = loragraft.attach(model, QUIET)
    layers = len(graft.apply({files["lora"]: 1.0}).layers)
    for _ in range(2):
        assert loads.alive == layers
        with away(model):
            assert loads.alive == 0
        with torch.inference_mode():
            assert torch.equal(run_flux(model), expected)
    run_flux(model)
    assert len(loads.stacks) == 3 * layers
    graft.apply({files["lora"]: 0.5})
    assert not torch.equal(run_flux(model), expected)
    graft.detach()
    assert loads.alive == 0


def test_casting_the_weights_for_each_call_is_not_leaving(files, loads):
    model = tiny_flux(None)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    layers = len(loragraft.attach(model, QUIET).apply({files["lora"]: 1.0}).layers)
    run_flux(model)
    assert len(loads.stacks) == layers
    with away(model):
        assert loads.alive == 0


@pytest.mark.parametrize("offload", ["sequential", "blocks"])
def test_layers_that_are_paged_keep_nothing_between_calls(files, expected, loads, offload):
    model = tiny_flux(None)
    if offload == "sequential":
        accelerate.cpu_offload(model, CPU)
    else:
        apply_group_offloading(model, CPU, num_blocks_per_group=1)
    report = loragraft.attach(model, QUIET).apply({files["lora"]: 1.0})
    assert torch.equal(run_flux(model), expected)
    count = len(loads.stacks)
    assert torch.equal(run_flux(model), expected)
    assert (loads.peak, loads.alive, len(loads.stacks), report.warnings) == (1, 0, count, [])


def test_a_switch_never_holds_both_requests(files, loads):
    model = tiny_flux(None)
    graft = loragraft.attach(model, QUIET)
    layers = len(graft.apply({files["lora"]: 1.0}).layers)
    graft.apply({files["lokr"]: 1.0})
    assert loads.peak == layers


@pytest.mark.parametrize("found", ["by asking", "by failing"])
def test_what_does_not_fit_stays_on_the_host_with_a_warning(files, expected, loads, monkeypatch, caplog, found):
    if found == "by asking":
        monkeypatch.setattr(residency, "free_bytes", lambda device: residency.SPARE_BYTES + 100_000)
        monkeypatch.setattr(residency, "SMALL_SHARE", 0)
    else:
        loads.limit = 3
    model = tiny_flux(None)
    report = loragraft.attach(model, QUIET).apply({files["lora"]: 1.0})
    for _ in range(2):
        assert torch.equal(run_flux(model), expected)
    assert 0 < loads.alive < 8 if found == "by asking" else loads.alive == 0  # a full card has no room to run
    assert len(report.warnings) == 1 and "stay in RAM" in report.warnings[0]
    assert caplog.text.count("stay in RAM") == 1


def test_a_lack_of_room_that_shows_only_when_the_model_returns_reaches_the_report(files, expected, monkeypatch):
    model = tiny_flux(None)
    report = loragraft.attach(model, QUIET).apply({files["lora"]: 1.0})
    with away(model):
        monkeypatch.setattr(residency, "free_bytes", lambda device: 0)
    assert not report.warnings
    assert torch.equal(run_flux(model), expected)
    assert len(report.warnings) == 1 and "stay in RAM" in report.warnings[0]


@pytest.mark.parametrize("case", ["our factors", "its own size", "an argument with state"])
def test_a_forward_that_finds_no_room_beside_the_factors_runs_again_without_them(files, expected, loads, case):
    model, calls = tiny_flux(None), []

    def allocate(*_):
        calls.append(loads.alive)
        if loads.alive or case == "its own size":
            raise torch.OutOfMemoryError("out of memory")

    model.single_transformer_blocks[1].register_forward_pre_hook(allocate)
    report = loragraft.attach(model, QUIET).apply({files["lora"]: 1.0})
    if case == "an argument with state":
        state = {"joint_attention_kwargs": {"cache": object()}}
        hook = model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | state), with_kwargs=True)
        with pytest.raises(torch.OutOfMemoryError):
            run_flux(model)
        hook.remove()
    if case == "its own size":
        with pytest.raises(torch.OutOfMemoryError):
            run_flux(model)
    else:
        assert torch.equal(run_flux(model), expected)
    assert calls == [len(report.layers), 0]
    assert len(report.warnings) == 1 and "stay in RAM" in report.warnings[0]


def test_a_host_that_makes_room_is_trusted(files, loads, monkeypatch):
    monkeypatch.setattr(residency, "free_bytes", lambda device: 0)
    monkeypatch.setattr(Host, "budgets_factors", True)
    model = tiny_flux(None)
    report = loragraft.attach(model, QUIET).apply({files["lora"]: 1.0})
    assert (loads.alive, report.warnings) == (len(report.layers), [])


def test_a_host_says_which_layers_are_resident_and_hears_what_we_need(files, expected, loads):
    model, heard = tiny_flux(None), []
    resident = set(model.transformer_blocks[0].modules())

    class Budgeting(Host):
        def is_resident(self, module):
            return module in resident

        def reserve(self, needs):
            heard.append(needs)

    graft = ShellGraft(Budgeting({"transformer": model}, CPU), QUIET)
    report = graft.apply({files["lora"]: 1.0})
    assert torch.equal(run_flux(model), expected)
    assert loads.alive == sum(layer.name.startswith("transformer_blocks.0.") for layer in report.layers)
    graft.detach()
    assert heard == [{"transformer": sum(layer.bytes for layer in report.layers)}, {}]


def test_the_hosts_copy_keeps_a_packed_stacks_views_and_shares_a_loras_memory(files, monkeypatch):
    stacks, load = [], Stack.load
    monkeypatch.setattr(Stack, "load", lambda stack, *args: stacks.append(stack) or load(stack, *args))
    model = tiny_flux(None)
    loragraft.attach(model, QUIET).apply(dict.fromkeys(files.values(), 1.0))
    loaded = stacks[0].load(CPU, torch.bfloat16)
    packed = pack(loaded)
    on_host = HostStack(packed, stacks[0].originals(loaded), pinned=False)
    found = packed.with_tensors(on_host.tensors([buffer.clone() for buffer in on_host.copied()]))
    pairs = zip(found.tensors, packed.tensors, strict=True)
    assert all(torch.equal(one, other) for one, other in pairs if other is not packed.factors)  # its gaps are unset
    assert found.ranks is packed.ranks and found.counts == packed.counts
    assert found.terms[0].w1.untyped_storage() is found.factors.untyped_storage()
    assert any(buffer is stacks[0].low_rank[0].up for buffer, _ in on_host._buffers)


def test_a_compiled_model_that_comes_and_goes_keeps_its_graph(files, loads):
    torch.compiler.reset()
    model, counter = tiny_flux(None), CompileCounterWithBackend("aot_eager")
    graft, x = loragraft.attach(model, QUIET), torch.randn(1, 5, 128)
    graft.apply(dict.fromkeys(files.values(), 1.0))
    block = model.transformer_blocks[0].ff
    wanted, compiled = block(x), torch.compile(block, backend=counter, fullgraph=True)
    for _ in range(2):
        with away(model):
            pass
        for _ in range(2):
            assert torch.equal(compiled(x), wanted)
        assert loads.alive == 2
    graft.apply(dict.fromkeys(files.values(), 0.5))
    assert torch.equal(compiled(x), block(x)) and not torch.equal(block(x), wanted)
    assert counter.frame_count == 1


@pytest.mark.parametrize("offload", ["none", "from the start", "later"])
def test_capture_gives_up_the_device_to_a_denoiser_that_is_offloaded(offload, tmp_path, monkeypatch):
    model, evicted = tiny_flux(None), []
    monkeypatch.setattr(SumBuffers, "evict", lambda self, device: evicted.append(device))
    if offload == "from the start":
        accelerate.cpu_offload_with_hook(model, CPU)
    loragraft.attach(model, Settings(data_dir=tmp_path))
    run_flux(model)
    assert bool(evicted) == (offload == "from the start")
    if offload == "later":
        with away(model):
            assert evicted == [CPU]


@pytest.mark.gpu
def test_offload_changes_no_statistic(tmp_path):
    ids = []
    for name in ("resident", "offloaded"):
        model = tiny_flux(None, dtype=torch.bfloat16).cuda()
        if name == "offloaded":
            accelerate.cpu_offload(model.cpu(), torch.device("cuda:0"))
        graft = loragraft.attach(model, Settings(data_dir=tmp_path / name))
        for step in range(49):
            run_flux(model, step, device="cuda", dtype=torch.bfloat16, timestep=1 - step % 4 / 4)
        ids.append(graft.calibrator.current().id)
    assert ids[0] == ids[1]
