"""Days of use: any sequence of events leaves the model as its last good request alone would."""

import gc
import weakref
from dataclasses import replace
from itertools import cycle, islice

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import loragraft
from loragraft import AdapterError, Settings, Use
from loragraft.hosting import prepare
from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import run_flux, tiny_flux
from tests.trust.mixed import SEVERAL, Mixed, adapters, run

FAMILIES = ("locon", "lokr-whole", "loha", "dora", "oft", "full", "norm")
KINDS = (*SEVERAL, "nunchaku-int4")
STRENGTHS = st.sampled_from([1.0, 0.6, -0.5, 0.0, Use(0.8, blocks={"blocks.1": 0.0, "blocks.2": 2.0})])
REQUESTS = st.dictionaries(st.sampled_from(FAMILIES), STRENGTHS, min_size=1, max_size=3)
SETTINGS = st.builds(
    dict,
    mode=st.sampled_from(["auto", "exact", "svd"]),
    route=st.sampled_from(["auto", "fold", "branch"]),
    rank=st.sampled_from([4, 16]),
    calibration=st.sampled_from(["covariance", "rms", "off"]),
)


def test_any_sequence_equals_a_fresh_model_given_the_last_good_request(tmp_path):
    files = adapters(tmp_path, FAMILIES, len(KINDS))
    (cut := tmp_path / "cut.safetensors").write_bytes(files["locon"].read_bytes()[:-9])
    folders = (tmp_path / str(number) for number in range(1000))
    seen = set()

    class Life(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.settings = Settings(rank=16, capture=False, data_dir=next(folders))
            self.swap_model(0)

        @rule(seed=st.integers(0, 1))
        def swap_model(self, seed):
            self.seed, self.model = seed, Mixed(KINDS, seed)
            self.graft = loragraft.attach(self.model, self.settings)
            self.expect({})

        @rule()
        def detach(self):
            self.graft.detach()
            self.expect({})
            self.stands()
            self.graft = loragraft.attach(self.model, self.settings)

        @rule(request=REQUESTS)
        def apply(self, request):
            self.send({files[family]: strength for family, strength in request.items()})

        @rule(strength=STRENGTHS)
        def change_strength(self, strength):
            self.send(dict.fromkeys(self.request, strength))

        @rule()
        def remove(self):
            self.send({})

        @rule(request=REQUESTS, bad=st.sampled_from([{cut: 1.0}, {tmp_path / "no": 1.0}, {files["oft"]: torch.nan}]))
        def fail(self, request, bad):
            with pytest.raises(AdapterError):
                self.graft.apply({files[family]: strength for family, strength in request.items()} | bad)

        @rule(seed=st.integers(1, 3), request=st.none() | REQUESTS)
        def calibrate(self, seed, request):
            with self.graft.calibrating():
                run(self.model, seed)
            if request:
                self.apply(request)

        @rule(options=SETTINGS, again=st.booleans())
        def change_settings(self, options, again):
            self.graft.settings = self.settings = replace(self.settings, **options)
            if again:
                self.send(self.request)

        def send(self, request):
            seen.update((row.route, row.exact, row.weighting) for row in self.graft.apply(request).layers)
            self.expect(request)

        def expect(self, request):
            fresh = Mixed(KINDS, self.seed)
            loragraft.attach(fresh, self.settings).apply(request)
            self.request, self.expected = request, run(fresh)

        @invariant()
        def stands(self):
            assert torch.equal(run(self.model), self.expected)

    quick = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Life, settings=settings(max_examples=12, stateful_step_count=25, **quick))
    life = Life()  # what the random walk may miss
    life.change_settings({"mode": "svd", "route": "fold", "rank": 4}, False)
    for request in ({"lokr-whole": 1.0}, {"locon": 1.0, "norm": 1.0}):
        life.calibrate(1, request)
        life.stands()
    assert {("fold", True, None), ("branch", True, None), ("fold", False, "covariance")} <= seen


def tensor_bytes(device):
    """What is alive of tensors, whoever holds them."""
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu)
    storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_thousand_switches_hold_no_more_than_the_first_hundred(tmp_path, monkeypatch, device):
    model, paths = tiny_flux().to(device), [tmp_path / f"{index}.safetensors" for index in range(5)]
    for index, path in enumerate(paths):
        (write_lokr if index % 2 else write_lora)(path, model, linears(model, "blocks.0.attn.to_q"), seed=index)
    monkeypatch.setattr(prepare, "MAX_CACHED_ADAPTERS", 2)
    graft, held = loragraft.attach(model, Settings(mode="svd", rank=8, capture=False)), []
    for count, path in enumerate(islice(cycle(paths), 1000), 1):
        graft.apply({path: count / 1000})
        if count in (100, 1000):
            run_flux(model, device=device)
            held.append((tensor_bytes(device), tensor_bytes("cpu"), len(gc.get_objects())))
    assert held[1][:2] == held[0][:2]
    assert held[1][2] < held[0][2] + 450  # half an object per switch


@pytest.mark.parametrize(("ram", "cached"), [(1_000_000, 0), (2_000_000, 1), (6_000_000, 4)])
def test_the_cache_follows_the_free_memory(tmp_path, monkeypatch, ram, cached):
    model = tiny_flux()
    graft, before = loragraft.attach(model, Settings(capture=False)), tensor_bytes("cpu")
    monkeypatch.setattr(prepare, "available_bytes", lambda: ram - (tensor_bytes("cpu") - before))
    for index in range(5):
        write_lora(path := tmp_path / f"{index}.safetensors", model, linears(model, "attn"), rank=16)
        size = graft.apply({path: 1.0}).adapters[0].bytes
    graft.apply({})
    assert (tensor_bytes("cpu") - before) // size == cached == ram // 4 // size


@pytest.mark.parametrize("device", DEVICES)
def test_fifty_unloaded_models_are_freed_though_their_grafts_are_kept(tmp_path, device):
    kinds = ("sdnq-uint4", "float32")
    files, grafts, held = adapters(tmp_path, ("dora", "lokr-whole"), len(kinds)), [], []
    for count in range(1, 51):
        model = Mixed(kinds, seed=count).to(device)
        grafts.append(loragraft.attach(model, Settings(route="fold", rank=8)))  # capturing, too
        grafts[-1].apply(dict.fromkeys(files.values(), 1.0))
        run(model, device=device)
        layer = weakref.ref(model.blocks[0].layer)
        del model
        if count in (5, 50):
            held.append((tensor_bytes(device), tensor_bytes("cpu")))
            assert layer() is None
    assert held[1] == held[0]


def test_a_pipeline_that_drops_its_denoiser_frees_the_factors_and_takes_another(tmp_path):
    class Pipeline:
        pass

    pipe, path = Pipeline(), adapters(tmp_path, ["locon"], 1)["locon"]
    pipe.text_encoder = torch.nn.Linear(2, 2)
    before = tensor_bytes("cpu")
    pipe.transformer = Mixed(["sdnq-uint4"])
    graft = loragraft.attach(pipe, Settings(capture=False))
    graft.apply({path: 1.0})
    adapted = run(pipe.transformer).tolist()
    pipe.transformer = None
    assert tensor_bytes("cpu") == before
    pipe.transformer = Mixed(["sdnq-uint4"])
    graft.apply({path: 1.0})
    assert run(pipe.transformer).tolist() == adapted
