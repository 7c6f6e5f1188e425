"""FLUX v1 with folds that don't fit the GPU."""

import gc

import pytest
import torch

from loragraft.layers.nunchaku import flux_v1_fold
from loragraft.routes import residency
from tests.nunchaku import flux_v1, real_classes
from tests.nunchaku.flavours import block_linears, run
from tests.nunchaku.support import attach, dora, lora, noise, state, write
from tests.nunchaku.test_flavours import T0, checkpoint_of, make, named

METHODS = dict(vars(flux_v1.QuantizedFluxModel))


@pytest.fixture
def set_free(monkeypatch):
    """Sets the room for more factors, in bytes."""
    monkeypatch.setattr(residency, "SMALL_SHARE", 0)
    spare = flux_v1_fold.SMALL_FOLD_SPARE_BYTES
    yield lambda room: monkeypatch.setattr(flux_v1_fold, "free_bytes", lambda device: spare + room)
    gc.collect()
    assert dict(vars(flux_v1.QuantizedFluxModel)) == METHODS


def factor_bytes(model):
    engine = next(module.m for module in model.modules() if hasattr(module, "m"))
    return sum(tensor.nbytes for key, tensor in engine.tensors().items() if "lora" in key)


def outputs_with_room(room, set_free, graft, requests, draw):
    set_free(room)
    outputs = []
    for request in requests:
        assert any("stay in RAM" in warning for warning in graft.apply(request).warnings) == (not room)
        outputs.append(draw())
    graft.apply({})
    return torch.stack(outputs)


@pytest.mark.parametrize("flavour", named("flux v1"))
def test_results_are_those_of_folds_that_fit(tmp_path, set_free, flavour):
    architecture, source, model = make(flavour)
    before, graft = state(model), attach(model, checkpoint_of(model, tmp_path))
    a = write(tmp_path / "a.safetensors", lora(source, rank=20)[0])
    b = write(tmp_path / "b.safetensors", lora(source, [f"{T0}.ff.net.2"], seed=500)[0])
    c = write(
        tmp_path / "c.safetensors", dora(f"{T0}.attn.to_v", block_linears(source)[f"{T0}.attn.to_v"].weight, 0)[0]
    )
    requests = [{a: 1}, {a: 0.5}, {a: 0.5, b: 2}, {a: 1, b: 2}, {b: 1}, {c: 1, a: 1}]
    kept, paged = (
        outputs_with_room(room, set_free, graft, requests, lambda: run(architecture, model)) for room in (1 << 30, 0)
    )
    assert torch.equal(paged, kept) and len(kept.flatten(1).unique(dim=0)) == len(requests)
    assert state(model) == before


def test_only_the_running_block_has_its_factors(tmp_path, set_free):
    architecture, source, model = make("flux v1", num_layers=3, num_single_layers=3)
    engine, own, graft, seen = model.transformer_blocks[0].m, factor_bytes(model), attach(model), []
    request = {write(tmp_path / "a.safetensors", lora(source, rank=20)[0]): 1}
    graft.apply(request)
    whole = factor_bytes(model) - own
    graft.apply({})
    set_free(whole - 1)
    graft.apply(request)
    assert factor_bytes(model) == own
    for block in (*engine.v2.transformer_blocks, *engine.v2.single_transformer_blocks):
        block.register_forward_pre_hook(lambda *_: seen.append(factor_bytes(model) - own))
    run(architecture, model)
    assert min(seen) > 0 and sum(seen) == whole and factor_bytes(model) == own
    graft.apply({})
    set_free(whole)
    assert not graft.apply(request).warnings


@pytest.mark.parametrize(("free", "room"), [(800, 100), (1324, 300), (2048, 512), (6000, 3952)])
def test_large_folds_leave_room_to_decode_the_image(monkeypatch, free, room):
    monkeypatch.setattr(flux_v1_fold, "free_bytes", lambda device: free << 20)
    assert flux_v1_fold.room_for_folds(torch.device("cpu")) == room << 20


def test_a_switch_counts_the_room_that_the_last_request_gives_back(tmp_path, set_free):
    _, source, model = make("flux v1")
    graft = attach(model)
    graft.apply({write(tmp_path / "a.safetensors", lora(source)[0]): 1})
    held = factor_bytes(model)
    set_free(0)
    assert not graft.apply({write(tmp_path / "b.safetensors", lora(source, seed=500)[0]): 1}).warnings
    assert factor_bytes(model) == held


@pytest.mark.parametrize("skip_first", [False, True])
def test_controlnets_and_pulids_residuals_are_added_as_before(tmp_path, set_free, monkeypatch, skip_first):
    architecture, source, model = make("flux v1", num_layers=3, num_single_layers=5)
    engine, graft = model.transformer_blocks[0].m, attach(model)
    controls = [noise(2, 1, 64, 128, seed=seed).bfloat16() for seed in (1, 2)]
    monkeypatch.setattr(engine, "forward", lambda *a: type(engine).forward(engine, *a, *controls, skip_first), False)

    def draw():
        engine.set_residual_callback(lambda image: image.roll(1, 2) / 3)
        return run(architecture, model)

    requests = [{write(tmp_path / "a.safetensors", lora(source)[0]): 1}]
    assert torch.equal(*(outputs_with_room(room, set_free, graft, requests, draw) for room in (1 << 30, 0)))


def test_a_step_cache_that_took_the_engine_earlier_gets_the_factors(tmp_path, set_free):
    architecture, source, model = make("real flux v1")
    real_classes.with_cached_blocks(model)
    graft, requests = attach(model), [{write(tmp_path / "a.safetensors", lora(source)[0]): 1}]
    found = [
        outputs_with_room(room, set_free, graft, requests, lambda: run(architecture, model)) for room in (1 << 30, 0)
    ]
    assert torch.equal(*found)


def test_another_model_is_left_alone_and_a_freed_one_lets_go(tmp_path, set_free):
    (architecture, source, model), other = make("flux v1"), make("flux v1")[2]
    base = run(architecture, other)
    set_free(0)
    attach(model).apply({write(tmp_path / "a.safetensors", lora(source)[0]): 1})
    assert torch.equal(run(architecture, other), base) and not torch.equal(run(architecture, model), base)


@pytest.mark.parametrize("rooms", [(0, 0), (0, 1 << 30), (1 << 30, 0)])
@pytest.mark.parametrize("failing", ["switch", "step"])
def test_it_recovers_from_a_failed_load(tmp_path, set_free, rooms, failing):
    architecture, source, model = make("flux v1")
    engine, before, graft = model.transformer_blocks[0].m, state(model), attach(model)
    set_free(0 if failing == "step" else rooms[0])
    graft.apply({write(tmp_path / "a.safetensors", lora(source)[0]): 1})
    standing = run(architecture, model)
    set_free(rooms[1])

    def half_load(tensors, partial):
        del engine.loadDict
        engine.loadDict(dict(list(tensors.items())[:7]), partial)
        raise RuntimeError("CUDA error: out of memory")

    engine.loadDict = half_load
    with pytest.raises(RuntimeError, match="out of memory"):
        if failing == "step":
            run(architecture, model)
        graft.apply({write(tmp_path / "b.safetensors", lora(source, rank=20)[0]): 1})
    assert torch.equal(run(architecture, model), standing)
    graft.apply({})
    assert state(model) == before
