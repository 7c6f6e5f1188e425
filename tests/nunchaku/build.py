"""diffusers' real Nunchaku layers, on the emulated kernels, and a quantizer to fill them."""

import importlib
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.nunchaku import emulation
from tests.nunchaku.layouts import from_nibbles, read, to_nibbles, write


@cache
def diffusers_layers():
    """diffusers' layer module, which would download its kernels on import."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("diffusers.utils.constants.DIFFUSERS_TRUST_REMOTE_KERNELS", True)
        importlib.import_module("diffusers.quantizers.nunchaku")
        patches.setattr("diffusers.utils.is_kernels_available", lambda: True)
        patches.setattr("diffusers.utils.is_kernels_version", lambda *_: True)
        kernels = SimpleNamespace(get_kernel=lambda *_, **__: SimpleNamespace(ops=emulation))
        patches.setitem(sys.modules, "kernels", kernels)
        return importlib.import_module("diffusers.quantizers.nunchaku.utils")


def _store(layer, name, values):
    parameter = getattr(layer, name)
    parameter.data = values.reshape(parameter.shape).to(parameter.dtype).contiguous()


def fill_w4a4(layer, weight, bias=None, smooth=None):
    """SVDQuant: smooth, take the leading singular pairs out, round the rest to 4 bits."""
    dtype, rank, fp4 = layer.proj_up.dtype, layer.proj_up.shape[1], layer.precision == "nvfp4"
    if smooth is None:
        smooth = 1.25 + 0.5 * torch.arange(weight.shape[1]).sin()
    smooth = smooth.to(dtype).float()
    weight = weight.detach().float() * smooth
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    up, down = left[:, :rank] * values[:rank], right[:rank]
    rest = weight - up @ down
    if fp4:
        # Both outer scales are set away from 1, so that ignoring one shows.
        rows = (rest.abs().amax(1) / 16).clamp(min=1e-8).to(dtype).float()
        rest = rest / rows[:, None] / 0.25
        _store(layer, "wcscales", write("vector", rows))
        if isinstance(layer.wtscale, float):
            layer.wtscale = 0.25
        else:
            _store(layer, "wtscale", torch.tensor(0.25))
    codes, scales = emulation.encode(rest, fp4)
    _store(layer, "qweight", from_nibbles(write("codes", codes)).view(torch.int8))
    _store(layer, "wscales", write("fp4 scales" if fp4 else "scales", scales))
    _store(layer, "smooth_factor", write("vector", smooth))
    _store(layer, "proj_up", write("up", up))
    _store(layer, "proj_down", write("down", down / smooth))
    if hasattr(layer, "smooth_factor_orig"):
        _store(layer, "smooth_factor_orig", layer.smooth_factor.clone())
    if layer.bias is not None:
        bias = torch.zeros(len(weight)) if bias is None else bias.detach().float()
        if layer.act_unsigned:
            bias = bias - emulation.GELU_SHIFT * _quantized_part(layer).sum(1)
        _store(layer, "bias", write("vector", bias))
    return layer


def fill_awq(layer, weight, bias=None):
    groups = weight.detach().float().unflatten(1, (-1, 64))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).clamp(min=1e-8)
    codes = ((groups - low) / scales).round().flatten(1)
    _store(layer, "qweight", from_nibbles(write("awq codes", codes)).view(torch.int32))
    _store(layer, "wscales", scales[..., 0].T)
    _store(layer, "wzeros", low[..., 0].T)
    if bias is not None:
        _store(layer, "bias", bias.detach().clone())
    return layer


def w4a4(linear, precision="int4", rank=32, dtype=torch.bfloat16, unsigned=False, smooth=None):
    """A `torch.nn.Linear` with widths in multiples of 128, as a W4A4 layer."""
    layer = diffusers_layers().SVDQW4A4Linear(
        linear.in_features,
        linear.out_features,
        rank=rank,
        bias=linear.bias is not None,
        precision=precision,
        group_size=16 if precision == "nvfp4" else 64,
        torch_dtype=dtype,
        act_unsigned=unsigned,
    )
    return fill_w4a4(layer, linear.weight, linear.bias, smooth)


def awq(linear, dtype=torch.bfloat16):
    layer = diffusers_layers().AWQW4A16Linear(
        linear.in_features, linear.out_features, bias=linear.bias is not None, torch_dtype=dtype
    )
    return fill_awq(layer, linear.weight, linear.bias)


def _quantized_part(layer):
    fp4 = layer.precision == "nvfp4"
    codes = emulation.decode(read("codes", to_nibbles(layer.qweight.data)), fp4)
    groups, rows = layer.wscales.shape
    scales = read("fp4 scales" if fp4 else "scales", layer.wscales.data.float(), rows, groups)
    weight = codes * scales.repeat_interleave(16 if fp4 else 64, 1)
    if layer.wcscales is not None:
        weight = weight * read("vector", layer.wcscales.data).float()[:, None]
    weight = weight / read("vector", layer.smooth_factor.data).float()
    return weight * float(layer.wtscale) if fp4 else weight


def dense_weight(layer):
    """The float32 weight that a layer's tensors stand for now, a fold included."""
    if hasattr(layer, "wzeros"):
        like = layer.wscales.new_empty(layer.in_features)
        return emulation._awq_weight(like, layer.qweight, layer.wscales, layer.wzeros).float()
    down = read("down", layer.proj_down.data, *reversed(layer.proj_down.shape))
    return _quantized_part(layer) + read("up", layer.proj_up.data).float() @ down.float()


def dense_bias(layer):
    """The float32 bias that a W4A4 layer stands for, without what cancels the unsigned shift."""
    bias = 0 if layer.bias is None else read("vector", layer.bias.data).float()
    shift = emulation.GELU_SHIFT if layer.act_unsigned else 0
    return bias + shift * _quantized_part(layer).sum(1)


class KernelSteps:
    """The two halves of a forward, which nunchaku's and nunchaku_lite's layers have as methods and diffusers' lack."""

    def quantize(self, x):
        return _quantize(self, x)

    def forward_quant(self, codes, scales, lora_act, output):
        _gemm(self, (codes, scales, lora_act), output)
        return output


def fused_gelu_mlp(x, fc1, fc2):
    """Two layers and a GELU as Nunchaku's own classes run them: neither `forward` is called."""
    shape, x = x.shape, x.reshape(-1, fc1.in_features)
    hidden, out = _buffers(x, fc2), x.new_empty(len(x), fc2.out_features)
    _gemm(fc1, _quantize(fc1, x), None, hidden, fc2)
    _gemm(fc2, hidden, out)
    return out.view(*shape[:-1], -1)


def fused_qkv_norm_rottary(x, proj, norm_q, norm_k, rotary_emb):
    """A QKV layer, its norms and the rotation in one kernel, under nunchaku's spelling. No `forward` is called."""
    rows = x.view(-1, x.shape[-1])
    out = x.new_empty(len(rows), proj.out_features)
    _gemm(proj, _quantize(proj, rows), out, epilogue=(norm_q.weight, norm_k.weight, rotary_emb))
    return out.view(*x.shape[:-1], -1)


def pack_rotary(sin_cos):
    """(1, tokens, 64, 1, 2) as the kernel reads it: padded to 256 tokens, in tiles of 16 tokens by 4 pairs."""
    padded = torch.nn.functional.pad(sin_cos.flatten(2), (0, 0, 0, -sin_cos.shape[1] % 256))
    return padded.view(-1, 2, 8, 16, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(1, -1, 128)


def _quantize(layer, x):
    codes, scales, lora_act = _buffers(x, layer)
    fp4 = layer.precision == "nvfp4"
    emulation.quantize_w4a4_act_fuse_lora(x, codes, scales, layer.proj_down, lora_act, layer.smooth_factor, False, fp4)
    return codes, scales, lora_act


def _buffers(x, layer):
    rows = len(x) + -len(x) % 256
    return (
        x.new_empty(rows, layer.in_features // 2, dtype=torch.uint8),
        layer.wscales.new_empty(len(layer.wscales), rows),
        x.new_empty(rows, layer.proj_down.shape[1], dtype=torch.float32),
    )


def _gemm(layer, act, out, following=(None,) * 3, next_layer=None, epilogue=(None,) * 3):
    next_down, next_smooth = (None, None) if next_layer is None else (next_layer.proj_down, next_layer.smooth_factor)
    emulation.gemm_w4a4(
        act[0], layer.qweight, out, following[0], act[1], layer.wscales, following[1], None,
        act[2], layer.proj_up, next_down, following[2], *epilogue, layer.bias, next_smooth,
        None, None, layer.act_unsigned, [1.0] * (layer.proj_up.shape[1] // 16), False,
        layer.precision == "nvfp4", layer.wtscale, layer.wcscales, None, None, None, 0,
    )  # fmt: skip
