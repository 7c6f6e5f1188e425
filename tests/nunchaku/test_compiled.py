"""Nunchaku's real C++ and kernels, against the float model with the same weights. It needs a GPU and nunchaku."""

import importlib.util

import pytest
import torch
from diffusers import FluxTransformer2DModel
from torch.nn.functional import scaled_dot_product_attention

from loragraft.layers.nunchaku import flux_v1_fold
from tests.nunchaku import compiled, flavours
from tests.nunchaku.recordings import error
from tests.nunchaku.support import attach

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("nunchaku")), reason="needs a GPU and nunchaku"
)
FAMILIES = {"lora": 20, "dora": 8, "thin lokr": 8, "loha": 4, "ia3": 0, "glora": 8, "oft": 4, "boft": 4, "diff": 8}
# On q, k, v and the modulation, input gains would be compressed. A diff of every layer would take 3 GB.
ONLY = {"ia3": "net.", "diff": "ff.net."}


@torch.no_grad()
def run(model):
    return model(**compiled.inputs(528, 112))[0].float().cpu()


class Subject:
    """A Nunchaku model beside its float model. `noise` is how far apart they are without an adapter."""

    def __init__(self, model, plain, checkpoint, **settings):
        self.model, self.plain = model, plain
        self.graft, self.exact = attach(model, checkpoint, **settings), attach(plain, mode="exact")
        self.bare, self.plain_bare = run(model), run(plain)
        self.noise = error(self.bare, self.plain_bare)

    def check(self, request):
        report = self.graft.apply(request)
        self.exact.apply(request)
        target = run(self.plain)
        distance, effect = error(run(self.model), target), error(self.plain_bare, target)
        print(f"error {distance:.3f}, without an adapter {self.noise:.3f}, effect {effect:.3f}; {report.seconds:.1f} s")
        assert not report.skipped
        assert distance < min(1.5 * self.noise, effect / 2)
        return report

    def check_removal(self):
        """Two runs of an untouched model differ, as its kernels sum atomically and 4-bit rounding spreads that."""
        self.graft.apply({})
        assert error(run(self.model), self.bare) < self.noise


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = compiled.write_checkpoint(tmp_path_factory.mktemp("whole") / "flux.safetensors", compiled.WHOLE)
    yield path
    path.unlink()  # 7 GB


@pytest.fixture(scope="module")
def v1(checkpoint):
    return compiled.load_v1(checkpoint)


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    path = tmp_path_factory.mktemp("live") / "flux.safetensors"
    return compiled.load_v2(compiled.write_checkpoint(path, compiled.LIVE))


@pytest.fixture(scope="module")
def plain(v2):
    with torch.device(compiled.DEVICE):
        model = FluxTransformer2DModel(**compiled.config(compiled.LIVE)).to(compiled.DTYPE).requires_grad_(False)
    sites, linears = attach(v2).model.components[""].sites, flavours.block_linears(model)
    model.load_state_dict({key: tensor for key, tensor in v2.state_dict().items() if "linear.q" not in key}, False)
    for name, layer in linears.items():
        layer.weight.copy_(sites[name].weight())
        layer.bias.copy_(sites[name].bias())
    return model


@pytest.mark.parametrize("only", ["single_transformer_blocks.0.proj_out", "ff.net.0.proj"])
def test_v1_takes_a_lora_on_one_layer_of_an_mlp(v1, plain, checkpoint, tmp_path, only):
    subject = Subject(v1, plain, checkpoint)
    subject.check({compiled.write_adapter(tmp_path / "a.safetensors", "lora", 16, only): 3})
    subject.check_removal()


def test_v1_switches_through_every_family(v1, plain, checkpoint, tmp_path):
    subject, paths = Subject(v1, plain, checkpoint), []
    for family, number in FAMILIES.items():
        print(family, end=": ")
        paths.append(compiled.write_adapter(tmp_path / f"{family}.safetensors", family, number, ONLY.get(family, "")))
        assert all(row.retained > 0.99 for row in subject.check({paths[-1]: 1}).layers)
    for request in ({paths[0]: 0.7}, {paths[0]: -1}, {paths[0]: 0.5, paths[1]: 0.8}):
        subject.check(request)
    subject.check_removal()


@pytest.mark.parametrize("attention", ["flashattn2", "nunchaku-fp16"])
def test_v2_carries_a_lokr_and_a_rotation_exactly(v2, plain, tmp_path, attention):
    for block in (*v2.transformer_blocks, *v2.single_transformer_blocks):
        block.attn.set_processor(attention)
    subject = Subject(v2, plain, None)
    for family, number in (("lokr", 8), ("oft", 1000), ("dora", 8), ("ia3", 0)):
        report = subject.check({compiled.write_adapter(tmp_path / f"{family}.safetensors", family, number): 1})
        assert min(row.retained for row in report.layers) >= 0.95
    subject.check_removal()


def test_v1_captures_what_v2_does(v1, v2, checkpoint, tmp_path):
    statistics = []
    for index, model in enumerate((v1, v2)):
        graft = attach(model, checkpoint, calibration="rms", data_dir=tmp_path / str(index))
        with graft.calibrating():
            run(model)
        found = {layer.name: graft.calibrator.current().of(layer) for layer in graft.model.layers if layer.quantized}
        statistics.append(found)
    errors = {name: error(statistics[0][name].rms, each.rms) for name, each in statistics[1].items()}
    print(sorted((round(value, 2), name) for name, value in errors.items())[::-6])
    assert None not in statistics[0].values() and max(errors.values()) < 0.25


def test_v1_and_v2_of_one_file_share_a_fingerprint(v1, checkpoint):
    fingerprint = attach(compiled.load_v2(checkpoint, "cpu")).calibrator.fingerprint
    assert attach(v1, checkpoint).calibrator.fingerprint == fingerprint


@pytest.mark.parametrize("room", [1 << 40, 0])
def test_v1_under_ip_adapters_wrapper(v1, plain, checkpoint, tmp_path, monkeypatch, room):
    """Its image has a scale of 0, so that the float model needs none."""
    from nunchaku.models.ip_adapter.utils import IPA_TransformerBlocks

    monkeypatch.setattr(flux_v1_fold, "room_for_folds", lambda device: room)
    subject = Subject(v1, plain, checkpoint)
    subject.check({compiled.write_adapter(tmp_path / "a.safetensors", "lora", 8): 1})
    wrapper = IPA_TransformerBlocks(
        transformer=v1, ip_adapter_scale=0, return_hidden_states_first=False, device=v1.device
    )
    projection = torch.nn.Linear(8, 128 * compiled.HEADS).to(compiled.DEVICE, compiled.DTYPE)
    wrapper.ip_k_projs = wrapper.ip_v_projs = torch.nn.ModuleList([projection] * compiled.WHOLE[0])
    wrapper.set_ip_hidden_states([compiled.noise(1, 4, 8)])
    monkeypatch.setitem(v1._modules, "transformer_blocks", torch.nn.ModuleList([wrapper]))
    subject.check({compiled.write_adapter(tmp_path / "b.safetensors", "dora", 8): 1})
    subject.check_removal()


def test_v1_under_its_own_offload(plain, checkpoint, tmp_path):
    subject = Subject(compiled.load_v1(checkpoint, offload=True), plain, checkpoint, data_dir=tmp_path)
    with subject.graft.calibrating():
        subject.check({compiled.write_adapter(tmp_path / "a.safetensors", "dora", 8): 1})
    subject.check_removal()


@pytest.mark.parametrize("offload", [False, True])
def test_v1_runs_folds_from_ram(v1, plain, checkpoint, tmp_path, monkeypatch, offload):
    monkeypatch.setattr(flux_v1_fold, "room_for_folds", lambda device: 0)
    model = compiled.load_v1(checkpoint, offload=True) if offload else v1
    subject = Subject(model, plain, checkpoint, data_dir=tmp_path)
    lora, dora = (compiled.write_adapter(tmp_path / f"{name}.safetensors", name, 20) for name in ("lora", "dora"))
    assert "stay in RAM" in subject.check({lora: 1}).warnings[-1]
    subject.check({lora: -0.7})
    with subject.graft.calibrating():
        subject.check({lora: 0.5, dora: 0.8})
    subject.check_removal()


def test_v1_does_not_count_on_the_gaps_in_torchs_memory(v1, plain, checkpoint, tmp_path):
    subject, path = Subject(v1, plain, checkpoint), compiled.write_adapter(tmp_path / "a.safetensors", "lora", 256)
    subject.graft.apply({})
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - 300_000_000, dtype=torch.uint8, device="cuda")
    splinter = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")  # torch can't return the block that it is in
    assert "stay in RAM" in subject.graft.apply({path: 1}).warnings[-1]
    subject.graft.apply({})
    del splinter
    torch.cuda.empty_cache()
    assert not subject.check({path: 1}).warnings
    subject.check_removal()


def test_v1_from_ram_adds_controlnets_and_pulids_residuals_as_its_own_loop_does(v1, checkpoint, tmp_path, monkeypatch):
    """The blocks with closed gates pass every residual on, so each one shows in the output."""
    graft, engine, outputs = attach(v1, checkpoint), v1.transformer_blocks[0].m, []
    path = compiled.write_adapter(tmp_path / "a.safetensors", "lora", 8)
    inputs = compiled.inputs(528, 112)
    shape = (*inputs["hidden_states"].shape[:2], 128 * compiled.HEADS)
    samples = [[compiled.noise(*shape) for _ in range(count)] for count in (4, 5)]
    controls = dict(zip(("controlnet_block_samples", "controlnet_single_block_samples"), samples, strict=True))
    for room in (1 << 40, 1 << 40, 0):
        monkeypatch.setattr(flux_v1_fold, "room_for_folds", lambda device, room=room: room)
        graft.apply({path: 1})
        seen = []
        engine.set_residual_callback(lambda image, seen=seen: seen.append(image.float().cpu()) or image.roll(1, 2) / 9)
        with torch.no_grad():
            output = v1(**inputs, **controls)[0].float().cpu()
        engine.set_residual_callback(None)
        outputs.append([*seen, output])
        graft.apply({})
    repeated, paged = (max(error(*pair) for pair in zip(each, outputs[0], strict=True)) for each in outputs[1:])
    print(f"largest error {paged:.4f}, and {repeated:.4f} between two runs of its own loop")
    assert len(outputs[0]) == 21 and paged < max(2 * repeated, 0.01)


def test_v1_with_unpacked_attention(v1, plain, checkpoint, tmp_path):
    """A caller's own attention takes the path through the blocks that the default, FlashAttention, takes."""

    def attend(qkv):
        return scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).contiguous()

    v1.set_attention_impl("custom", attend)
    try:
        subject = Subject(v1, plain, checkpoint, data_dir=tmp_path)
        with subject.graft.calibrating():
            subject.check({compiled.write_adapter(tmp_path / "a.safetensors", "dora", 8): 1})
        subject.check_removal()
    finally:
        v1.set_attention_impl("nunchaku-fp16")
