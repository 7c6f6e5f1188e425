"""What a capture sees, when it ends, and that the model never notices."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from loragraft.calibration.capture import schedule, sketch
from loragraft.calibration.capture.inputs import PatchRows
from tests.calibration.support import (
    Denoiser,
    Pipeline,
    attach,
    calibrate,
    correlated,
    finishes_and_frees_its_sums,
    generate,
    is_hooked,
    mlp,
    second_moment,
    seeded,
    statistic,
    true_moment,
)
from tests.support.files import write_lora
from tests.support.models import error, run_flux, snapshot, tiny_flux


def test_ordinary_forwards_calibrate_once_and_change_nothing(tmp_path):
    model = tiny_flux()
    before, expected, random_state = snapshot(model), run_flux(model), torch.get_rng_state()
    graft = attach(model, tmp_path)
    assert torch.equal(run_flux(model), expected)
    for step in range(46):
        run_flux(model, step)
    assert graft.calibrator.current() is None and not list(tmp_path.glob("*.safetensors"))
    assert graft.calibrator.status().progress == pytest.approx(47 / 48)
    assert torch.equal(run_flux(model), expected)
    assert snapshot(model) == before and torch.equal(torch.get_rng_state(), random_state)
    assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"]

    block = "transformer_blocks.0"
    assert statistic(graft, f"{block}.attn.to_q") is statistic(graft, f"{block}.attn.to_v")
    assert statistic(graft, f"{block}.attn.to_q") is not statistic(graft, f"{block}.attn.add_q_proj")
    assert statistic(graft, f"{block}.norm1.linear").tokens == 48

    again = tiny_flux()
    assert attach(again, tmp_path).calibrator.current().id == graft.calibrator.current().id
    assert not is_hooked(again)


def test_the_sketch_finds_the_second_moment():
    model, inputs = mlp(), [correlated(500, seed=seed) for seed in range(3)]
    graft = attach(model)
    calibrate(graft, model, *inputs)
    found, moment = statistic(graft, "0"), true_moment(*inputs)
    assert found.tokens == 1500
    assert error(found.rms, moment.diagonal().sqrt()) < 1e-6
    assert error(second_moment(found), moment) < 0.01 < 0.5 < error(moment.diagonal().diag(), moment)


@pytest.mark.parametrize("case", ["rank one", "outliers", "dead channels", "tiny", "narrow"])
def test_the_sketch_survives_degenerate_inputs(case):
    x = correlated(200)
    x = {
        "rank one": x[:, :1].expand_as(x),
        "outliers": x + 3e4 * (torch.arange(96) < 2),
        "dead channels": x * (torch.arange(96) < 20),
        "tiny": x * 1e-15,
        "narrow": x[..., :3],
    }[case]
    model = mlp(width=x.shape[-1])
    graft = attach(model)
    calibrate(graft, model, x)
    found = statistic(graft, "0")
    weighting = found.weighting("covariance")
    assert error(second_moment(found), true_moment(x)) < 0.02
    assert (weighting.root > 0).all() and weighting.root.isfinite().all() and weighting.basis.isfinite().all()


def test_a_layer_that_saw_few_tokens_or_only_zeros_gets_no_weighting():
    model = mlp()
    graft = attach(model)
    for x, weighted in ((correlated(31), False), (correlated(32), True), (torch.zeros(64, 96), False)):
        calibrate(graft, model, x)
        assert (statistic(graft, "0").weighting("covariance") is not None) == weighted


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_quota_is_spread_over_timesteps_and_both_halves_of_cfg(accelerated, monkeypatch):
    """Channel c is live only on forward c, and its last 48 channels only in the second item of the batch."""
    monkeypatch.setattr(schedule, "sampling_plan", lambda rows, _, plan=schedule.sampling_plan: plan(rows, accelerated))
    model = seeded(lambda: nn.Linear(96, 8))
    graft = attach(model)
    for step in range(48):
        x = torch.zeros(2, 4608, 96)
        x[0, :, step] = x[1, :, 48 + step] = 1
        model(x)
    found = statistic(graft, "")
    first, second = (found.rms > 0).view(2, 48)
    assert 8192 <= found.tokens <= 65536 / 4 and torch.equal(first, second)
    assert first.view(4, 12).sum(1).min() >= 1 and first.view(24, 2).sum(0).min() >= 3
    assert first.view(16, 3).any(0).all() and first.view(12, 4).any(0).all()


@pytest.mark.parametrize(("steps", "passes", "least", "most"), [(20, 1, 48, 48), (48, 1, 48, 48), (50, 2, 88, 100)])
def test_a_long_schedule_is_followed_to_its_end(steps, passes, least, most):
    model, forwards = seeded(Denoiser), 0
    attach(model)
    timesteps = torch.linspace(1000, 1, steps).repeat_interleave(passes).repeat(3)
    while is_hooked(model):
        model(correlated(8), timestep=timesteps[forwards])
        forwards += 1
    assert least <= forwards <= most + 1  # a layer that never runs leaves no doubt until the next forward starts


def test_text_encoders_count_when_they_run_and_hold_nothing_up():
    pipeline = Pipeline(transformer=seeded(Denoiser), text_encoder=mlp(1), text_encoder_2=mlp(2), vae=mlp(3))
    graft = attach(pipeline)
    assert not is_hooked(pipeline.vae)
    generate(pipeline.text_encoder, 60, rows=77)
    assert graft.calibrator.current() is None
    generate(pipeline.transformer)
    assert statistic(graft, "text_encoder.0").tokens == 48 * 77
    assert statistic(graft, "text_encoder_2.0") is None and statistic(graft, "transformer.unused") is None
    assert not is_hooked(pipeline.text_encoder_2)


@pytest.mark.parametrize("second_runs", [True, False])
def test_a_second_denoiser_is_waited_for_but_not_for_ever(second_runs):
    pipeline = Pipeline(transformer=mlp(1), transformer_2=mlp(2))
    graft = attach(pipeline)
    generate(pipeline.transformer, 60, rows=4)
    assert graft.calibrator.current() is None
    if second_runs:
        generate(pipeline.transformer_2, 48, rows=4)
    else:
        generate(pipeline.transformer, schedule.MAX_FORWARDS - 60, rows=4)
    assert (statistic(graft, "transformer_2.0") is not None) == second_runs


def test_a_layer_called_in_a_loop_does_not_end_the_capture_early():
    model = mlp()
    graft = attach(model)
    for step in range(48):
        assert graft.calibrator.current() is None
        for _ in range(3):
            model[0](correlated(8, seed=step))
        model[2](torch.ones(8, 128))
    assert graft.calibrator.current() is not None


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(96, 96), nn.Linear(96, 96)

    def forward(self, x):
        y = self.first(x)
        x.fill_(1000)
        return self.last(y)


@pytest.mark.parametrize(
    ("mode", "rows", "calls"), [(torch.no_grad, 40, 48), (torch.no_grad, 2, 47), (torch.inference_mode, 2, 48)]
)
def test_an_input_that_is_overwritten_after_its_layer_is_never_read_late(mode, rows, calls):
    model = seeded(Overwriting)
    graft = attach(model)
    with mode():
        for seed in range(48):
            model(correlated(rows, seed=seed).clone())
    found, inputs = statistic(graft, "first"), [correlated(rows, seed=seed) for seed in range(48 - calls, 48)]
    assert found.tokens == calls * rows and error(found.rms.square(), true_moment(*inputs).diagonal()) < 1e-5


def test_no_large_input_is_kept_alive():
    model, x = mlp(), correlated(40)
    attach(model)
    storage = StorageWeakRef(x.untyped_storage())
    model[0](x)
    del x
    assert storage.expired()


def test_a_layer_that_shares_an_input_is_unhooked_after_two_calls():
    model = seeded(Denoiser)
    graft = attach(model)
    generate(model, 2)
    assert is_hooked(model.q) and not is_hooked(model.k)
    generate(model, 45)
    assert graft.calibrator.status().forwards == 47
    generate(model, 1)
    assert statistic(graft, "k").tokens == 48 * 40


def test_the_sums_are_freed_at_the_end_without_a_collection():
    model = seeded(Denoiser)
    assert finishes_and_frees_its_sums(attach(model), model)


def test_a_tensor_changed_in_place_is_not_shared():
    model = seeded(lambda: nn.ModuleList([nn.Linear(96, 96), nn.Linear(96, 96)]))
    graft, x = attach(model), correlated(64)
    with graft.calibrating():
        model[0](x)
        model[1](x.mul_(2))
    assert torch.allclose(statistic(graft, "1").rms, 2 * statistic(graft, "0").rms)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 2), "stride": 2, "dilation": (1, 2)},
        {"kernel_size": 3, "padding": "same", "padding_mode": "reflect"},
        {"kernel_size": 1},
    ],
)
def test_patches_are_what_a_convolution_multiplies(options):
    conv = seeded(lambda: nn.Conv2d(4, 5, bias=False, **options))
    x = torch.randn(2, 4, 12, 10, generator=torch.Generator().manual_seed(0))
    rows = PatchRows(conv).take(x, 1, 0)
    assert error(rows @ conv.weight.flatten(1).T, conv(x).movedim(1, -1).flatten(0, 2)) < 1e-6
    some = PatchRows(conv).take(x, 5, 3)
    assert 0 < len(some) <= len(rows) / 3 and (some[:, None] == rows).all(2).any(1).all()


def test_grouped_convolutions_are_weighted_and_embeddings_are_not():
    model = seeded(
        lambda: nn.Sequential(nn.Embedding(9, 40), nn.Conv1d(4, 6, 3, groups=2), nn.ConvTranspose1d(6, 2, 2))
    )
    graft, ids = attach(model), torch.tensor([[1, 2, 3, 4]])
    calibrate(graft, model, ids)
    patches = functional.unfold(model[0](ids).view(2, 2, 1, 40), (1, 3)).mT
    assert error(second_moment(statistic(graft, "1")), true_moment(patches)) < 0.02
    assert statistic(graft, "0") is None and statistic(graft, "2") is None


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_forward_that_is_not_finite_is_left_out(bad, rows):
    model, inputs = seeded(lambda: nn.Linear(96, 8)), [correlated(rows, seed=seed) for seed in range(48)]
    graft = attach(model)
    inputs[5][0, 1, 7] = bad
    for x in inputs:
        model(x)
    del inputs[5]
    assert statistic(graft, "").tokens == 47 * rows
    assert error(second_moment(statistic(graft, "")), true_moment(*inputs)) < 0.03


def test_nothing_but_nan_stores_nothing_and_capture_goes_on(tmp_path, caplog):
    model = mlp()
    graft = attach(model, tmp_path)
    for _ in range(48):
        model(torch.full((40, 96), torch.nan))
    assert not list(tmp_path.iterdir()) and "no finite input" in caplog.text
    generate(model)
    assert statistic(graft, "0").tokens == 48 * 40


def test_float16_does_not_overflow():
    model, x = seeded(lambda: nn.Linear(96, 8)).half(), (correlated(256).sign() * 60000).half()
    graft = attach(model)
    calibrate(graft, model, x)
    assert error(statistic(graft, "").rms, torch.full((96,), 60000.0)) < 1e-4
    assert (sketch.projection(96).abs().sum(0) <= 1).all()


def test_the_callers_modes_do_not_matter():
    model, x = mlp(), correlated(64)
    graft = attach(model)
    with graft.calibrating():
        with torch.inference_mode():
            model(x)
        with torch.autocast("cpu", torch.bfloat16):
            model(x)
        model(x.clone().requires_grad_()).sum().backward()
    mixed = statistic(graft, "0")
    calibrate(graft, model, x)
    assert mixed.tokens == 192 and error(second_moment(mixed), second_moment(statistic(graft, "0"))) < 2e-3


def test_no_hook_reads_a_value_back():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags), function
            return function(*args, **(kwargs or {}))

    model = seeded(Denoiser)
    graft = attach(model)
    with Reads():
        generate(model)
    assert statistic(graft, "q").tokens == 48 * 40 and statistic(graft, "modulation").tokens == 48


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, RuntimeError])
def test_a_failure_in_capture_does_not_end_the_generation(failure, monkeypatch, caplog):
    model, x = mlp(), correlated(40)
    expected, graft = model(x), attach(model)

    def fail(*_):
        raise failure("injected")

    with monkeypatch.context() as patch:
        patch.setattr(sketch.TorchSummer, "add", fail)
        assert torch.equal(model(x), expected)
    assert len(caplog.records) == (failure is RuntimeError)
    if failure is torch.OutOfMemoryError:
        generate(model, 47)
        assert statistic(graft, "0").tokens == 47 * 40


def test_capture_sees_the_model_with_its_adapter_on(tmp_path):
    model, x = mlp(), correlated(64)
    write_lora(tmp_path / "a.safetensors", model, ["0"], size=1.0)
    graft = attach(model)
    graft.apply({tmp_path / "a.safetensors": 1.0})
    expected, hidden = model(x), model[:2](x)
    calibrate(graft, model, x)
    assert error(statistic(graft, "2").rms, true_moment(hidden).diagonal().sqrt()) < 1e-6
    assert torch.equal(model(x), expected)


def test_a_copy_of_the_model_does_not_feed_the_capture():
    model = seeded(Denoiser)
    graft = attach(model)
    generate(copy.deepcopy(model), 50)
    assert graft.calibrator.status().forwards == 0


def test_a_model_is_freed_in_mid_capture():
    model = seeded(Denoiser)
    graft = attach(model)
    generate(model, 3)
    reference = weakref.ref(model.q)
    del model
    gc.collect()
    assert reference() is None and graft.calibrator.status().state == "none"


@pytest.mark.parametrize("per_block", [False, True])
def test_a_compiled_model_calibrates_without_a_graph_break(per_block):
    torch.compiler.reset()
    blocks, graphs = seeded(lambda: nn.Sequential(*(Denoiser() for _ in range(3)))), []
    model = blocks if per_block else blocks[0]

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for part in model if per_block else [model]:
        part.compile(backend=backend, fullgraph=True)
    x = correlated(40)
    expected, graft = model(x), attach(model)
    for _ in range(48):
        assert torch.equal(model(x), expected)
    assert not is_hooked(model) and torch.equal(model(x), expected) and len(graphs) == 2
    found, seen = (statistic(graft, "1.k"), blocks[0](x)) if per_block else (statistic(graft, "k"), x)
    assert found.tokens == 48 * 40 and error(found.rms, true_moment(seen).diagonal().sqrt()) < 1e-5
