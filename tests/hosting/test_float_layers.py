"""Layers that aren't quantized, against the same module with the change merged into its weights."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import loragraft
from tests.support.models import error, snapshot


class CausalConv(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0)))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1, 3, 16))

    def forward(self, x):
        return x * self.table


CASES = {
    "linear without bias": (lambda: nn.Linear(16, 24, bias=False), (2, 3, 16)),
    "conv": (lambda: nn.Conv2d(8, 12, 3, stride=2, padding=1, padding_mode="circular"), (2, 8, 6, 6)),
    "unbatched grouped conv": (lambda: nn.Conv2d(8, 12, 3, groups=2, dilation=2), (8, 7, 7)),
    "3-d conv": (lambda: nn.Conv3d(4, 6, (1, 3, 3)), (1, 4, 2, 5, 5)),
    "transposed conv": (lambda: nn.ConvTranspose2d(8, 12, 3, stride=2, output_padding=1), (2, 8, 4, 4)),
    "conv with its own forward": (lambda: CausalConv(8, 12, 3), (2, 8, 6)),
    "embedding": (lambda: nn.Embedding(20, 16), None),
    "norm": (lambda: nn.LayerNorm(16), (2, 3, 16)),
    "loose parameter": (Table, (2, 3, 16)),
    "weights read by a parent": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 3, 16)),
}


@pytest.mark.parametrize("family", ["lora", "diff"])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_equals_the_merged_weights(case, family, tmp_path):
    torch.manual_seed(0)
    build, shape = CASES[case]
    model = nn.Sequential(build()).eval()
    merged, tensors = copy.deepcopy(model), {}
    for name, parameter in merged.named_parameters():
        module, leaf = name.rsplit(".", 1)
        change = torch.randn_like(parameter) * 0.1
        if leaf == "bias":
            tensors[f"{module}.diff_b"] = change
        elif family == "lora" and leaf == "weight" and parameter.ndim > 1:
            up = torch.randn(len(parameter), 2, *(1,) * (parameter.ndim - 2))
            down = torch.randn(2, *parameter.shape[1:]) * 0.1
            tensors |= {f"{module}.lora_up.weight": up, f"{module}.lora_down.weight": down}
            change = (up.flatten(1) @ down.flatten(1)).view_as(parameter)
        else:
            tensors[f"{module if leaf == 'weight' else name}.diff"] = change
        parameter += 0.7 * change
    save_file(tensors, path := tmp_path / "a.safetensors")
    x = torch.randn(shape) if shape else torch.randint(20, (2, 5))
    base, before = model(x), snapshot(model)

    graft = loragraft.attach(model, loragraft.Settings(mode="exact", capture=False))
    assert not graft.apply({path: 0.7}).skipped
    assert error(model(x) - base, merged(x) - base) < 1e-4
    graft.detach()
    assert torch.equal(model(x), base)
    assert snapshot(model) == before


@pytest.mark.parametrize(("up", "down", "size"), [(1e-6, 1e3, 3e3), (1e6, 1e-9, 1.0)])
@torch.no_grad()
def test_float16_neither_overflows_nor_flushes_lopsided_factors(up, down, size, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 64)).half()
    up, down, x = torch.randn(64, 4) * up * 10, torch.randn(4, 256) * down, (torch.randn(5, 256) * size).half()
    save_file({"0.lora_up.weight": up, "0.lora_down.weight": down}, path := tmp_path / "a.safetensors")
    base = model(x).float()
    loragraft.attach(model, loragraft.Settings(capture=False)).apply({path: 1.0})
    assert error(model(x).float() - base, x.float() @ (up @ down).T) < 5e-3


@pytest.mark.parametrize("use_dora", [False, True])
@torch.no_grad()
def test_a_linear_stored_transposed_matches_peft(tmp_path, use_dora):
    import peft
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    model, x = nn.Sequential(Conv1D(16, 16), Conv1D(24, 16)), torch.randn(3, 16)
    options = {"r": 2, "init_lora_weights": False, "fan_in_fan_out": True, "use_dora": use_dora}
    theirs = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["0", "1"], **options)).eval()
    theirs.save_pretrained(tmp_path)
    base = model(x)
    assert not loragraft.attach(model, loragraft.Settings(capture=False)).apply({tmp_path: 1.0}).skipped
    assert error(model(x) - base, theirs(x) - base) < 1e-4


def test_gradients_flow_through_a_branch(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8))
    up, down, x = torch.randn(8, 2), torch.randn(2, 8), torch.randn(3, 8, requires_grad=True)
    save_file({"0.lora_up.weight": up, "0.lora_down.weight": down}, path := tmp_path / "a.safetensors")
    with torch.inference_mode():
        loragraft.attach(model, loragraft.Settings(capture=False)).apply({path: 1.0})
    model(x).sum().backward()
    torch.testing.assert_close(x.grad, (model[0].weight + up @ down).sum(0).expand(3, 8))
