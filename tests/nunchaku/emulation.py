"""Nunchaku's kernels in torch, with their 16-bit roundings and their calling convention.

Where the real ones abort the process or return garbage, these raise `KernelFault`.
"""

import torch
import torch.nn.functional as F

from tests.nunchaku.layouts import from_nibbles, read, to_nibbles

GELU_SHIFT = 0.171875
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class KernelFault(BaseException):
    """Not an `Exception`: nothing can catch the real fault either."""


def require(condition, what):
    if not condition:
        raise KernelFault(what)


def _check(name, tensor, like, *shape):
    if tensor is not None:
        require(tensor.dtype == like.dtype, f"{name} is {tensor.dtype}, not {like.dtype}")
        require(tensor.device == like.device, f"{name} is on {tensor.device}")
        require(tensor.is_contiguous(), f"{name} is not contiguous")
        require(tensor.shape == shape, f"{name} is {tuple(tensor.shape)}, not {shape}")


def _check_factor(name, factor, like, size, lora_act):
    rank = lora_act.shape[1]
    require(0 < rank <= 1024 and rank % 16 == 0, f"{name} has rank {rank}")
    _check(name, factor, like, size, rank)


def decode(nibbles, fp4=False, unsigned=False):
    if fp4:
        return E2M1.to(nibbles.device)[nibbles.long()]
    return nibbles.float() if unsigned else (nibbles.float() + 8) % 16 - 8


def encode(z, fp4=False, unsigned=False):
    """Codes (rows, columns) and float32 scales (rows, groups) of a matrix."""
    groups = z.float().unflatten(1, (-1, 16 if fp4 else 64))
    peak = groups.abs().amax(-1, keepdim=True)
    scales = (peak / 6).clamp(max=448) if fp4 else peak * (1 / (15 if unsigned else 7))
    scaled = (groups * (1 / scales)).nan_to_num(0, 0, 0)
    if fp4:
        levels = E2M1[:8].to(z.device)
        codes = torch.bucketize(scaled.abs(), (levels[1:] + levels[:-1]) / 2) + 8 * (scaled < 0)
    else:
        codes = scaled.round().clamp(*((0, 15) if unsigned else (-8, 7)))
    return codes.flatten(1), scales[..., 0]


def _prepare(x, codes_out, scales_out, down, lora_act, smooth, fp4, unsigned=False):
    rows, width = x.shape
    _check_factor("proj_down", down, x, width, lora_act)
    _check("smooth_factor", smooth, x, width)
    shifted = x + GELU_SHIFT if unsigned else x
    codes, scales = encode(shifted / read("vector", smooth), fp4, unsigned)
    padding = (0, 0, 0, len(codes_out) - rows)
    codes_out.copy_(F.pad(from_nibbles(codes), padding))
    scales_out.copy_(F.pad(scales, padding).T)
    lora_act.copy_(F.pad(x.float() @ read("down", down, down.shape[1], width).float().T, padding))


def quantize_w4a4_act_fuse_lora(x, codes, scales, down, lora_act, smooth, fuse_glu, fp4):
    require(x.dtype in (torch.bfloat16, torch.float16), f"the input is {x.dtype}")
    require(x.is_contiguous() and not fuse_glu, "the input is strided")
    with torch.no_grad():
        _prepare(x, codes, scales, down, lora_act, smooth, fp4)


def _product(act, ascales, qweight, wscales, unsigned, fp4, alpha, dtype):
    width, height = act.shape[1] * 2, len(qweight)
    require(width % 128 == 0 and height % 128 == 0, "widths must be multiples of 128")
    x = decode(to_nibbles(act), fp4, unsigned)
    weight = decode(read("codes", to_nibbles(qweight)), fp4)
    if fp4:
        scales = read("fp4 scales", wscales.float(), height, width // 16)
        x = x * ascales.float().T.repeat_interleave(16, 1)
        return (x @ (weight * scales.repeat_interleave(16, 1)).T * float(alpha)).to(dtype)
    scales = read("scales", wscales, height, width // 64)
    total = x.new_zeros(len(x), height, dtype=dtype)
    for group, (xs, ws) in enumerate(zip(x.split(64, 1), weight.split(64, 1), strict=True)):
        scale = ascales[group][:, None] * scales[:, group]
        total = (total.float() + (xs @ ws.T).to(dtype).float() * scale.float()).to(dtype)
    return total


def _norm_and_rotate(y, norm_q, norm_k, rotary):
    rows = len(y)
    tiles = rotary.reshape(-1, 16, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    sin, cos = tiles.reshape(-1, 1, 64, 2)[:rows].unbind(-1)
    q, k, v = y.view(rows, 3, -1, 128).float().unbind(1)

    def rotate(heads, weight):
        a, b = F.rms_norm(heads, (128,), weight.float(), 1e-6).unflatten(-1, (64, 2)).unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

    return torch.stack([rotate(q, norm_q), rotate(k, norm_k), v], 1).flatten(1).to(y.dtype)


@torch.no_grad()
def gemm_w4a4(
    act, qweight, out, next_act, ascales, wscales, next_scales, pool, lora_act, up, next_down,
    next_lora_act, norm_q, norm_k, rotary, bias, next_smooth, out_vk, out_linear_attention,
    unsigned, lora_scales, silu, fp4, alpha, wcscales, out_q, out_k, out_v, tokens,
):  # fmt: skip
    require(out_q is None and out_vk is None and not silu, "this epilogue is not emulated")
    like = out if out is not None else next_smooth
    height = len(qweight)
    _check_factor("proj_up", up, like, height, lora_act)
    _check("bias", bias, like, height)
    _check("wcscales", wcscales, like, height)
    require(len(lora_scales) * 16 >= up.shape[1], "ranks without a scale")
    require(fp4 or alpha is None or alpha == 1, "INT4 takes no scale of the whole weight")
    require(not (fp4 and unsigned), "NVFP4 is never unsigned")
    require(len(act) == len(lora_act) and len(act) % 256 == 0, "rows are not padded to 256")
    require(rotary is None or (rotary.dtype, rotary.numel()) == (torch.float32, 128 * len(act)), "another rotation")
    rows = len(act if out is None else out)
    require(len(act) - 256 < rows <= len(act), "the output has other rows")
    y = _product(act[:rows], ascales[:, :rows], qweight, wscales, unsigned, fp4, alpha, like.dtype)
    y = y.float() * (1 if wcscales is None else read("vector", wcscales).float())
    y = (y + (0 if bias is None else read("vector", bias).float())).to(like.dtype)
    hidden = lora_act[:rows] * lora_act.new_tensor(lora_scales).repeat_interleave(16)
    y = (y.float() + hidden.to(y.dtype).float() @ read("up", up).float().T).to(y.dtype)
    if next_act is not None:
        y = F.gelu(y.float(), approximate="tanh").to(y.dtype)
        _prepare(y, next_act, next_scales, next_down, next_lora_act, next_smooth, fp4, not fp4)
    else:
        out.copy_(y if rotary is None else _norm_and_rotate(y, norm_q, norm_k, rotary))


def _awq_weight(x, qweight, scales, zeros):
    require(x.dtype == scales.dtype, f"the input is {x.dtype}, not {scales.dtype}")
    codes = read("awq codes", to_nibbles(qweight), len(qweight) * 4, x.shape[-1]).float()
    weight = codes.unflatten(1, (-1, 64)) * scales.T[..., None].float() + zeros.T[..., None].float()
    return weight.flatten(1).to(x.dtype)


@torch.no_grad()
def gemv_awq(x, qweight, scales, zeros, rows, height, width, group_size):
    require(0 < rows <= 8 and x.numel() == rows * width, "the vector kernel takes 1 to 8 rows")
    products = x[..., None, :] * _awq_weight(x, qweight, scales, zeros)
    return products.float().sum(-1).to(x.dtype)


@torch.no_grad()
def awq_gemm_w4a16_g64_int32(x, qweight, scales, zeros):
    return (x.float() @ _awq_weight(x, qweight, scales, zeros).float().T).to(x.dtype)
