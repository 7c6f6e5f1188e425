"""What can't run on a CPU or be installed: GPU kernels under real layer classes, and two layer classes."""

import importlib
from functools import cache
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional


class SelfCastingLinear(nn.Linear):
    """ComfyUI's way: an fp8 weight that the forward casts to the input's dtype, times any `scale_weight`."""

    def forward(self, x):
        weight = self.weight.to(x.dtype)
        return functional.linear(x, weight if self.scale_weight is None else weight * self.scale_weight, self.bias)


class HomeMadeLinear(nn.Module):
    """Nobody's format: transposed codes, and a bias under another name."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_buffer("step", linear.weight.abs().max() / 31)
        self.register_buffer("codes", (linear.weight.T / self.step).round().to(torch.int8).contiguous())
        self.register_buffer("offset", torch.zeros(self.out_features) if linear.bias is None else linear.bias.clone())

    def forward(self, x):
        return x @ self.codes.to(x.dtype) * self.step + self.offset


@cache
def finegrained_fp8():
    """transformers' module. Its Triton matmul becomes its own dequantizer and a float product."""
    module = importlib.import_module("transformers.integrations.finegrained_fp8")

    def matmul(x, weight, scales, block_size, dtype, activation_scale):
        return functional.linear(x, module._dequantize_fp8_weight(weight, scales, block_size, dtype))

    module.load_finegrained_fp8_kernel = lambda: SimpleNamespace(matmul=matmul)
    return module


@cache
def higgs():
    """transformers' module. FLUTE's kernel becomes one with a rotation and a packing of its own."""
    module = importlib.import_module("transformers.integrations.higgs")

    def qgemm_v2(x, packed, scales, table, table2, workspace, metadata, hadamard_size):
        assert x.dtype == scales.dtype and x.shape[-1] % hadamard_size == 0
        return functional.linear(x[..., : packed.shape[1]].float(), _decode_higgs(packed, scales, table)).to(x.dtype)

    module.qgemm_v2 = qgemm_v2
    return module


def fill_higgs(layer, weight):
    """Returns the weight that the layer then stands for."""
    groups = _rotate(weight.float()).unflatten(1, (-1, layer.group_size))
    scales, table = groups.std(-1, keepdim=True), torch.linspace(-2.5, 2.5, 16)
    codes = ((groups / scales).flatten(1)[..., None] - table).abs().argmin(-1).unflatten(0, (4, -1))
    layer.weight.copy_(sum(part << 4 * index for index, part in enumerate(codes)).to(torch.int16))
    layer.scales.copy_(scales[..., 0])
    layer.tables.copy_(table)
    layer.tables2.zero_()
    layer.workspace = torch.empty(0)
    return _decode_higgs(layer.weight, layer.scales, layer.tables)


def _decode_higgs(packed, scales, table):
    codes = torch.cat([packed.long() >> 4 * index & 15 for index in range(4)])
    return _rotate(table.float()[codes] * scales.float().repeat_interleave(codes.shape[1] // scales.shape[1], 1))


def _rotate(rows):
    return (rows.unflatten(-1, (-1, 4)) @ (0.5 - torch.eye(4, device=rows.device))).flatten(-2)


@cache
def gptqmodel_class(name):
    """The GEMM class demands CUDA: its two kernels become GPTQModel's own torch dequantizer."""
    file = {"TorchLinear": "torch", "AwqTorchLinear": "torch_awq", "AwqGEMMLinear": "gemm_awq"}[name]
    module = importlib.import_module(f"gptqmodel.nn_modules.qlinear.{file}")
    kind = getattr(module, name)
    if name == "AwqGEMMLinear":
        from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

        def dequantize(codes, scales, zeros, *_):
            return dequantize_gemm(codes, zeros, scales, 4, len(codes) // len(scales))

        module.awq_dequantize_weights = dequantize
        module._awq_cuda_gemm_forward = lambda x, codes, scales, zeros, *_, **__: x @ dequantize(codes, scales, zeros)
        kind.validate = classmethod(lambda *_, **__: (True, None))
    return kind
