"""A fold lives in parameters, which offloaders keep records of and `state_dict` hands out."""

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import apply_group_offloading
from safetensors.torch import load_file

from tests.nunchaku import build, flavours, stand_ins
from tests.nunchaku.recordings import error
from tests.nunchaku.support import attach, dora, linear, lora, noise, pair, state, write

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
CPU = torch.device("cpu")


class Blocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = linear(128, 128).bfloat16()
        layers = [build.w4a4(linear(128, 128, bias=seed != 1, seed=seed)) for seed in range(3)]
        self.blocks = torch.nn.ModuleList([*layers, build.awq(linear(128, 128))])

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return x


def group(kind, **options):
    return lambda model, folder: apply_group_offloading(
        model, DEVICE, CPU, kind, 2, **{k: str(folder) if "disk" in k else v for k, v in options.items()}
    )


def balanced(model, folder):
    devices = {"first": DEVICE, "blocks.0": DEVICE, "blocks.1": "disk", "blocks.2": "disk", "blocks.3": "disk"}
    accelerate.dispatch_model(model, devices, main_device=DEVICE, offload_dir=folder)


MODES = {
    "model": lambda model, folder: accelerate.cpu_offload_with_hook(model, DEVICE),
    "sequential": lambda model, folder: accelerate.cpu_offload(model, DEVICE),
    "dispatched": balanced,
    "blocks": group("block_level"),
    "leaves": group("leaf_level"),
    "disk": group("block_level", offload_to_disk_path=True),
    "streamed blocks": group("block_level", use_stream=True),
    "streamed leaves": group("leaf_level", use_stream=True),
    "streamed disk": group("leaf_level", use_stream=True, offload_to_disk_path=True),
}


@pytest.fixture
def requests(tmp_path):
    blocks = Blocks().blocks
    first = dora("blocks.2", build.dense_weight(blocks[2]), 0)[0] | {"blocks.1.diff_b": noise(128)}
    second = dora("blocks.1", build.dense_weight(blocks[1]), 1)[0]
    for index in (0, 2, 3):
        second |= pair(f"blocks.{index}", noise(128, 20, seed=index) / 20, noise(20, 128) / 11)
    first, second = write(tmp_path / "a.safetensors", first), write(tmp_path / "b.safetensors", second)
    return [{first: 1}, {first: 0.5}, {first: 1, second: 1}, {second: 1}, {}]


@torch.no_grad()
def output(model):
    return model(noise(5, 128).to(DEVICE, torch.bfloat16))


@pytest.mark.parametrize("first", ["offload", "adapter"])
@pytest.mark.parametrize("mode", [pytest.param(m, marks=[pytest.mark.gpu] * ("streamed" in m)) for m in MODES])
def test_offload_changes_no_result(tmp_path, requests, mode, first):
    model, plain = Blocks(), Blocks().to(DEVICE)
    graft, reference = attach(model), attach(plain)
    if first == "adapter":
        graft.apply(requests[0])
    MODES[mode](model, tmp_path / "offload")
    for request in requests:
        graft.apply(request)
        reference.apply(request)
        # With one group of 128 inputs there is no atomic sum, but the DoRA's norms may come from another device.
        assert error(output(model), output(plain)) <= (0 if DEVICE == CPU else 2e-2)
    assert torch.equal(output(model), output(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["blocks", "disk", "streamed blocks", "streamed disk"])
def test_folded_tensors_leave_the_gpu_with_their_layer(tmp_path, requests, mode):
    model = Blocks()
    MODES[mode](model, tmp_path / "offload")
    attach(model).apply(requests[2])
    output(model)
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_sequential_offload_can_be_lifted_at_any_time(requests):
    model, plain = Blocks(), Blocks()
    graft, before = attach(model), state(model)
    graft.apply(requests[0])
    accelerate.cpu_offload(model, DEVICE)
    remove_hook_from_module(model, recurse=True)
    accelerate.cpu_offload(model, DEVICE)
    graft.apply(requests[3])
    remove_hook_from_module(model, recurse=True)
    attach(plain).apply(requests[3])
    assert error(output(model.to(DEVICE)), output(plain.to(DEVICE))) <= (0 if DEVICE == CPU else 2e-2)
    graft.apply({})
    assert state(model)[0] == before[0]


def test_state_dict_has_no_adapter_in_it(requests):
    model = Blocks()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    attach(model).apply(requests[2])
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_pickling_a_fold_says_so(tmp_path, requests):
    model = Blocks()
    attach(model).apply(requests[0])
    with pytest.warns(UserWarning, match="keeps its folded adapters"):
        torch.save(model.blocks[2], tmp_path / "layer.pt")


def test_a_saved_model_has_no_adapter_in_it(tmp_path):
    source = flavours.float_model("flux")
    model = stand_ins.flux_v2(source)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    attach(model).apply({write(tmp_path / "a.safetensors", lora(source)[0]): 1})
    model.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(saved, before, rtol=0, atol=0)
