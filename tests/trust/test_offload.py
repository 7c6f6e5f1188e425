"""Every offload mode, switched on before or after an adapter, gives the result of no offload. (User case U20.)

On a CPU the hooks run but nothing moves; the `gpu` cases are the ones that move tensors.
"""

import gc
import pickle
from functools import cache

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import apply_group_offloading
from diffusers.hooks.group_offloading import ModuleGroup
from safetensors.torch import load_file, save_file

import loragraft
from loragraft import Settings
from loragraft.calibration.fingerprint import identity_of
from loragraft.routes.host_stack import HostStack
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import error, run_flux, tiny_flux


def grouped(**options):
    def switch_on(model, device, folder):
        disk = {"offload_to_disk_path": str(folder / "disk")} if options.get("disk") else {}
        kept = {name: value for name, value in options.items() if name != "disk"}
        apply_group_offloading(model, device, torch.device("cpu"), **kept, **disk)

    return switch_on


def balanced(model, device, folder):
    """What SD.Next does whenever a model returns to the GPU: strip all hooks, then dispatch with a part left behind."""
    remove_hook_from_module(model, recurse=True)
    places = {name: device.index or 0 if device.type == "cuda" else "cpu" for name, _ in model.named_children()}
    places["single_transformer_blocks"] = "cpu" if device.type == "cuda" else "disk"
    accelerate.dispatch_model(model, places, device, offload_dir=folder / "disk", force_hooks=True)


MODES = {
    "model": lambda model, device, folder: accelerate.cpu_offload_with_hook(model, device),
    "sequential": lambda model, device, folder: accelerate.cpu_offload(model, device, offload_buffers=True),
    "blocks": grouped(offload_type="block_level", num_blocks_per_group=1),
    "leaves": grouped(offload_type="leaf_level"),
    "disk": grouped(offload_type="block_level", num_blocks_per_group=1, disk=True),
    "balanced": balanced,
}
STREAMED = {
    "streamed blocks": grouped(offload_type="block_level", num_blocks_per_group=1, use_stream=True),
    "streamed leaves": grouped(offload_type="leaf_level", use_stream=True),
}
CASES = [(mode, "cpu") for mode in MODES] + [pytest.param(m, "cuda", marks=pytest.mark.gpu) for m in MODES | STREAMED]
LAYERS = {
    "sdnq, auto": ({}, {}),
    "sdnq with its own SVD, fold": ({"use_svd": True, "use_hadamard": True}, {"route": "fold", "rank": 16}),
    "fp8": (None, {}),
}


def build(how, dtype):
    if how is not None:
        model = tiny_flux(dtype=dtype, **how)
        for parameter in model.parameters():  # diffusers can't write SDNQ's transposed 16-bit factors to disk
            parameter.data = parameter.data.contiguous()
        return model
    model = tiny_flux(None, dtype=dtype)
    model.enable_layerwise_casting(torch.float8_e4m3fn, dtype)
    return model


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    """A LoRA on every linear; then a LoKr with a DoRA, which reads weights, and a norm's diff."""
    folder, model = tmp_path_factory.mktemp("adapters"), tiny_flux(None)
    a, b, c = (folder / f"{name}.safetensors" for name in "abc")
    write_lora(a, model, linears(model))
    write_lokr(b, model, linears(model, "blocks"), seed=1)
    write_lora(c, model, names := linears(model, "to_v"), seed=2)
    extras = {f"{name}.dora_scale": torch.full((128, 1), 0.6) for name in names}
    save_file(load_file(c) | extras | {"transformer_blocks.0.attn.norm_q.diff": torch.full((32,), 0.2)}, c)
    return [{a: 1.0}, {a: 0.5}, {b: 1.0, c: 1.0}, {}]


@pytest.fixture(scope="module")
def without_offload(requests):
    @cache
    def outputs(layers, device, dtype):
        model, found = build(LAYERS[layers][0], dtype).to(device), []
        graft = loragraft.attach(model, Settings(capture=False, **LAYERS[layers][1]))
        for request in requests:
            graft.apply(request)
            found.append(run_flux(model, device=device, dtype=dtype))
        return found

    return outputs


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("mode", "device"), CASES)
def test_offload_changes_nothing(mode, device, when, layers, requests, without_offload, tmp_path):
    # A CPU rounds differently on weights mapped from a file, by 2e-7 with no adapter at all.
    noise = 1e-6 if (mode, device) == ("disk", "cpu") else 0
    device, dtype = (torch.device("cuda:0"), torch.bfloat16) if device == "cuda" else (torch.device("cpu"), torch.float)
    model, switch_on = build(LAYERS[layers][0], dtype), (MODES | STREAMED)[mode]
    if when == "before":
        switch_on(model, device, tmp_path)
    graft = loragraft.attach(model, Settings(capture=False, **LAYERS[layers][1]))
    if when == "after":
        model.to(device)
        graft.apply(requests[0])
        switch_on(model.to("cpu"), device, tmp_path)
    for index, expected in enumerate(without_offload(layers, device, dtype)):
        if index or when == "before":
            graft.apply(requests[index])
        if mode == "balanced":
            balanced(model, device, tmp_path)
        assert error(run_flux(model, device=device, dtype=dtype), expected) <= noise
    if mode == "sequential":
        assert model.x_embedder.weight.is_meta


def test_a_model_on_disk_is_recognised_and_adapted_without_loading_a_block(requests, tmp_path, monkeypatch):
    model = build({"use_svd": True}, torch.float)
    graft = loragraft.attach(model, Settings(capture=False))
    expected = identity_of(graft.model)
    graft.detach()
    MODES["disk"](model, torch.device("cpu"), tmp_path)
    monkeypatch.setattr(ModuleGroup, "onload_", lambda group: pytest.fail("a whole block was loaded for one layer"))
    graft = loragraft.attach(model, Settings(data_dir=tmp_path))
    graft.apply(requests[2])
    found = identity_of(graft.model)
    assert (found.fingerprint, found.signature) == (expected.fingerprint, expected.signature)


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("mode", MODES | STREAMED)
def test_next_to_nothing_stays_on_the_gpu_while_the_model_is_offloaded(mode, when, tmp_path):
    device, model = torch.device("cuda:0"), build({}, torch.bfloat16)
    write_lora(tmp_path / "lora.safetensors", model, linears(model), rank=128)
    graft = loragraft.attach(model, Settings(data_dir=tmp_path))
    if when == "after":
        model.to(device)
        report = graft.apply({tmp_path / "lora.safetensors": 1.0})
        run_flux(model, device=device, dtype=torch.bfloat16)
    (MODES | STREAMED)[mode](model.to("cpu"), device, tmp_path)
    if when == "before":
        report = graft.apply({tmp_path / "lora.safetensors": 1.0})
    for _ in range(3):
        run_flux(model, device=device, dtype=torch.bfloat16)
    if mode in ("model", "balanced"):
        remove_hook_from_module(model, recurse=True).to("cpu")
    gc.collect()
    held = torch.cuda.memory_allocated()
    graft.detach()
    assert held - torch.cuda.memory_allocated() < report.adapters[0].bytes / 50


@pytest.mark.gpu
@pytest.mark.parametrize("mode", STREAMED)
def test_factors_arrive_with_the_layers_own_prefetch(mode, requests, without_offload, tmp_path, monkeypatch):
    device, model = torch.device("cuda:0"), build({}, torch.bfloat16)
    STREAMED[mode](model, device, tmp_path)
    loragraft.attach(model, Settings(capture=False)).apply(requests[2])
    run_flux(model, device=device, dtype=torch.bfloat16)
    streams, copied = [], HostStack.copied
    monkeypatch.setattr(HostStack, "copied", lambda self: streams.append(torch.cuda.current_stream()) or copied(self))
    outputs = [run_flux(model, device=device, dtype=torch.bfloat16) for _ in range(3)]
    assert streams.count(torch.cuda.default_stream()) < len(streams) / 2
    expected = without_offload("sdnq, auto", device, torch.bfloat16)[2]
    assert all(torch.equal(output, expected) for output in outputs)


@pytest.mark.gpu
def test_a_compiled_model_under_model_offload_gives_the_result_of_no_offload(requests):
    torch.compiler.reset()
    device, model = torch.device("cuda:0"), build({}, torch.bfloat16)
    loragraft.attach(model.to(device), Settings(capture=False)).apply(requests[0] | requests[2])
    model.single_transformer_blocks[0].compile(fullgraph=True)
    expected = run_flux(model, device=device, dtype=torch.bfloat16)
    _, hook = accelerate.cpu_offload_with_hook(model, device)
    for _ in range(2):
        assert torch.equal(run_flux(model, device=device, dtype=torch.bfloat16), expected)
        hook.offload()


def test_an_adapter_outlives_the_offload_hooks_that_it_was_applied_under(requests):
    plain, model = tiny_flux(), tiny_flux()
    accelerate.cpu_offload(model, torch.device("cpu"))
    for each in (plain, model):
        loragraft.attach(each, Settings(capture=False)).apply(requests[2])
    remove_hook_from_module(model, recurse=True)
    assert torch.equal(run_flux(model), run_flux(plain))


@pytest.mark.parametrize("route", ["branch", "fold"])
def test_saving_never_bakes_an_adapter_in(requests, tmp_path, route):
    model = tiny_flux(use_svd=True)
    model.save_pretrained(tmp_path / "before")
    loragraft.attach(model, Settings(route=route, rank=16)).apply(requests[0] | requests[2])
    run_flux(model)
    model.save_pretrained(tmp_path / "during")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "during" / file.name).read_bytes() == file.read_bytes()


def test_nor_does_pickling(requests):
    model = tiny_flux(None)
    base = run_flux(model)
    loragraft.attach(model).apply(requests[0])
    pickled = pickle.dumps(model)
    assert b"loragraft" not in pickled
    assert torch.equal(run_flux(pickle.loads(pickled)), base)
