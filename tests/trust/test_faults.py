"""A fault at any point of a request leaves the previous one standing, and the user's own state is never ours."""

import os
import random
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import loragraft
from loragraft import Settings
from loragraft.routes.stack import Stack
from tests.trust.mixed import Mixed, adapters, run

PACKAGE = str(Path(loragraft.__file__).parent)
KINDS = ("sdnq-uint4", "nunchaku-int4")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return adapters(tmp_path_factory.mktemp("adapters"), ("locon", "lokr-whole", "dora", "norm"), len(KINDS))


@contextmanager
def tracing(on_call):
    """`on_call` hears of every entry into one of loragraft's functions, and may raise there."""

    def trace(frame, event, _):
        code = frame.f_code
        if code.co_filename.startswith(PACKAGE) and not code.co_flags & 0x20:  # not a generator, resumed to clean up
            on_call((code.co_filename, code.co_name))

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize("change", ["other adapters", "other strengths"])
def test_an_interrupt_or_lack_of_memory_in_any_function_leaves_the_previous_request(files, change):
    """Each function is hit at its first call; those that change the model, at their last one too."""
    model = Mixed(KINDS)
    old = {files["locon"]: 0.5, files["norm"]: 1.0}
    new = {files["lokr-whole"]: 1.0, files["dora"]: 1.0} if change == "other adapters" else dict.fromkeys(old, 0.1)

    def start():
        graft = loragraft.attach(model, Settings(rank=8, capture=False))
        graft.apply(old)
        return graft

    graft, calls = start(), []
    before = run(model)
    with tracing(calls.append):
        graft.apply(new)
    after = run(model)
    assert not torch.equal(before, after)
    firsts = {name: index for index, name in reversed(list(enumerate(calls)))}
    swap = next(index for index, name in enumerate(calls) if name[1] == "_swap")
    lasts = {name: index for index, name in enumerate(calls) if index > swap}

    for number, target in enumerate(sorted({*firsts.values(), *lasts.values()})):
        graft, counter = start(), iter(range(len(calls) * 9))
        fault = (KeyboardInterrupt, torch.OutOfMemoryError)[number % 2]

        def strike(_, target=target, counter=counter, fault=fault):
            if next(counter) == target:
                raise fault

        try:
            with tracing(strike):
                graft.apply(new)
        except fault:
            assert torch.equal(run(model), before), calls[target]
        else:  # the solver got round the lack of memory
            assert torch.equal(run(model), after), calls[target]
    graft.apply(new)
    assert torch.equal(run(model), after)


def test_a_failed_allocation_on_the_third_layer_patches_nothing(tmp_path, monkeypatch):
    """User case U21."""
    model, path = Mixed(["bnb-nf4"] * 4), adapters(tmp_path, ["dora"], 4)["dora"]
    base, load, loaded = run(model), Stack.load, []

    def scarce(stack, *args):
        if len(loaded) == 2:
            raise torch.OutOfMemoryError("out of memory")
        loaded.append(stack)
        return load(stack, *args)

    monkeypatch.setattr(Stack, "load", scarce)
    with pytest.raises(torch.OutOfMemoryError):
        loragraft.attach(model, Settings(capture=False)).apply({path: 1.0})
    assert torch.equal(run(model), base)


def global_state():
    matmul = torch.backends.cuda.matmul
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().numpy().tobytes(),
        [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()],
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        (torch.get_default_dtype(), torch.get_num_threads(), torch.get_float32_matmul_precision()),
        (matmul.allow_tf32, matmul.allow_bf16_reduced_precision_reduction, torch.backends.cudnn.allow_tf32),
        torch.are_deterministic_algorithms_enabled(),
        dict(os.environ),
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_random_state_flags_and_grad_mode_are_as_we_found_them(files, tmp_path, mode):
    kinds = ("sdnq-uint4", "sdnq-svd-hadamard")
    model, reference = Mixed(kinds), Mixed(["float32"] * 2)
    options, request = Settings(mode="svd", rank=8), {files["lokr-whole"]: 1.0, files["dora"]: 0.5}
    with mode():
        before = global_state()
        graft = loragraft.attach(model, options)
        with graft.calibrating():
            run(model)
        graft.apply(request)
        graft.inspect(files["locon"])
        graft.export(tmp_path / "export.safetensors")
        graft.restore(reference, tmp_path / "restore.safetensors", rank=8)
        assert global_state() == before
    # Nor do the caller's modes reach into the result.
    found = run(model)
    loragraft.attach(model, options).apply(request)
    assert torch.equal(run(model), found)
