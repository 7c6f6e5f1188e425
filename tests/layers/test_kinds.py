"""What each kind owes the rest: its weight, its identity, its input, and a clean removal."""

import pytest
import torch
from safetensors.torch import load, save_file
from torch import nn

import loragraft
from loragraft.calibration import weighting_for
from loragraft.calibration.fingerprint import component_fingerprint
from loragraft.layers.discovery import discover
from tests.support import oracles
from tests.support.files import write_lora
from tests.support.layers import KINDS, float_linear
from tests.support.models import error, snapshot

EVERY_KIND = pytest.mark.parametrize("name", KINDS)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Tiny(nn.Module):
    def __init__(self, name, seed=0, bias=True):
        super().__init__()
        self.kind, linear = KINDS[name], float_linear(seed=seed, bias=bias)
        self.layer, weight = self.kind(linear)
        self.norm = nn.LayerNorm(4, dtype=self.kind.dtype)
        bias = linear.bias.to(self.kind.dtype) if bias and name != "higgs" else None
        self.dense = [oracles.tree({"layer": oracles.linear(weight, bias)})]  # in a list, to stay out of the model
        self.x = torch.randn(2, 20, 256, generator=torch.Generator().manual_seed(1)).to(self.kind.dtype)
        self.eval()

    def forward(self, x=None):
        return self.layer(self.x if x is None else x)

    def found(self):
        return discover(self).layers[0]

    def check_weight(self):
        limit = {torch.bfloat16: 4e-3}.get(self.kind.dtype, 5e-4)  # one rounding to 16 bits; GGUF's is to float16
        layer, dense = self.found(), self.dense[0].layer
        assert layer.weight().dtype == torch.float32 and error(layer.weight().cpu(), dense.weight) < limit
        if dense.bias is None:
            assert layer.bias() is None or not layer.bias().any()
        else:
            assert error(layer.bias().cpu(), dense.bias) < limit


def attach(model, **settings):
    return loragraft.attach(model, loragraft.Settings(**{"capture": False} | settings))


@EVERY_KIND
@pytest.mark.parametrize("bias", [True, False])
def test_weight_and_identity_change_neither_by_running_nor_by_hosting(tmp_path, name, bias):
    model = Tiny(name, bias=bias)
    fingerprint = component_fingerprint([model.found()])
    model.check_weight()
    base = model()
    graft = attach(model)
    for family in ("locon", "dora", "peft-ia3"):
        graft.apply({oracles.write(family, tmp_path, model.dense[0]).path: 2.0})
        assert not torch.equal(model(), base)
        model.check_weight()
        assert component_fingerprint([model.found()]) == fingerprint
    other = Tiny(name, seed=1, bias=bias)
    assert component_fingerprint([other.found()]) != fingerprint


@EVERY_KIND
def test_removal_leaves_no_trace(tmp_path, name):
    model = Tiny(name)
    base = model()
    before, graft = snapshot(model), attach(model)
    request = {oracles.write(family, tmp_path, model.dense[0]).path: 1.0 for family in ("locon", "dora-input", "oft")}
    graft.apply(request)
    hosted = model()
    graft.apply(dict(list(request.items())[:1]))
    graft.apply(request)
    assert torch.equal(model(), hosted)
    graft.apply({})
    assert torch.equal(model(), base) and snapshot(model) == before


@EVERY_KIND
def test_capture_sees_the_input_and_changes_nothing(tmp_path, name):
    model = Tiny(name)
    x = model.x.repeat(8, 1, 1) * torch.where(torch.arange(256) < 16, 20, 1).to(model.kind.dtype)
    write_lora(tmp_path / "a.safetensors", model, ["layer"])
    graft = attach(model, calibration="rms")
    graft.apply({tmp_path / "a.safetensors": 1.0})
    expected = model(x)
    with graft.calibrating():
        assert torch.equal(model(x), expected)
    root = weighting_for(graft.model.layers[0], graft.calibrator.current(), "rms").root
    assert root[:16].min() > 4 * root[16:].max()


def sequential(model, folder):
    from accelerate import cpu_offload

    cpu_offload(model, torch.device("cpu"), offload_buffers=True)


def group_on_disk(model, folder):
    from diffusers.hooks import apply_group_offloading

    cpu = torch.device("cpu")
    apply_group_offloading(model, cpu, cpu, "block_level", num_blocks_per_group=1, offload_to_disk_path=str(folder))


BEYOND_THE_QUANTIZER = {
    sequential: ("gguf", "bnb-nf4", "bnb-fp4", "quanto-int8"),
    group_on_disk: ("torchao", "quanto-int8", "gptqmodel-gptq"),
}
"""These raise when they are offloaded so, with no loragraft in sight."""


@pytest.mark.parametrize(
    ("name", "offload"),
    [(name, how) for how, beyond in BEYOND_THE_QUANTIZER.items() for name in KINDS if not name.startswith(beyond)],
)
def test_offloading_changes_nothing(tmp_path, name, offload):
    resting, model = Tiny(name), Tiny(name)
    offload(model, tmp_path / "offload")
    model.check_weight()
    assert component_fingerprint([model.found()]) == component_fingerprint([resting.found()])
    request = {oracles.write("dora", tmp_path, model.dense[0]).path: 1.0}
    grafts = [attach(model), attach(resting)]
    for each in (request, {}):
        for graft in grafts:
            graft.apply(each)
        assert torch.equal(model(), resting())


@pytest.mark.gpu
@EVERY_KIND
def test_a_layer_that_rests_on_the_cpu_and_runs_on_the_gpu(tmp_path, name):
    from accelerate import cpu_offload_with_hook

    if name.startswith("nunchaku"):
        pytest.skip("its kernels are emulated on the CPU")
    model = Tiny(name)
    path, weight = tmp_path / "dora.safetensors", model.dense[0].layer.weight
    moved = weight + write_lora(path, model, ["layer"], size=0.1)["layer"]
    save_file(load(path.read_bytes()) | {"layer.dora_scale": torch.ones(128, 1)}, path)
    _, hook = cpu_offload_with_hook(model, torch.device("cuda"))
    base = model(model.x).cpu()
    hook.offload()
    # The gain multiplies the layer's own output, and with it the noise of a layer that quantizes its input.
    gain, unbiased = 1 / moved.norm(dim=1), base.float() - (0 if (bias := model.dense[0].layer.bias) is None else bias)
    change = (gain - 1) * unbiased + gain * (model.x.float() @ (moved - weight).T)
    graft = attach(model)
    graft.apply({path: 1.0})
    assert model.found().weight().is_cuda and not any(tensor.is_cuda for tensor in model.state_dict().values())
    model.check_weight()
    assert error(model(model.x).cpu() - base, change) < 2e-2
    graft.apply({})
    assert torch.equal(model(model.x).cpu(), base)
