"""Quantizing a model's transformer blocks in place, with each quantizer's own layers, for `speed_steps`."""

from collections.abc import Callable

import torch
from speed_models import DTYPE, targets
from torch import nn

GGUF_SCALES = {"Q4_K": (0, 7e-5, 7.5), "Q5_K": (0, 3e-5, 15.5), "Q6_K": (104, 8e-6, 0), "Q8_0": (0, 1.4e-4, 0)}
"""Which float16 of a block is its scale, a value that gives weights of the usual size, and an unsigned mean code."""


def to_cast_fp8(model: nn.Module) -> nn.Module:
    """Only the storage. The hooks can't be copied with a model, so each copy gets its own from `with_casting`."""
    for layer in targets(model).values():
        layer.to(torch.float8_e4m3fn)
    return model


def with_casting(model: nn.Module) -> nn.Module:
    from diffusers.hooks import apply_layerwise_casting

    for layer in targets(model).values():
        apply_layerwise_casting(layer, torch.float8_e4m3fn, DTYPE)
    return model


def to_scaled_fp8(model: nn.Module) -> nn.Module:
    from diffusers.quantizers.bfl.utils import BFLFP8RLinear

    def convert(linear: nn.Linear) -> nn.Module:
        layer = BFLFP8RLinear(linear.in_features, linear.out_features, compute_dtype=DTYPE, device="meta")
        layer.weight_scale = linear.weight.float().abs().amax(1) / 448
        codes = (linear.weight / layer.weight_scale[:, None]).to(torch.float8_e4m3fn)
        layer.weight = nn.Parameter(codes, requires_grad=False)
        return layer

    return _converted(model, convert)


def to_nf4(model: nn.Module) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    def convert(linear: nn.Linear) -> nn.Module:
        layer = Linear4bit(linear.in_features, linear.out_features, compute_dtype=DTYPE, device="meta")
        weight = Params4bit(linear.weight.data, quant_type="nf4", compress_statistics=False, module=layer)
        layer.weight = weight.to(linear.weight.device)
        return layer

    return _converted(model, convert)


def to_gguf(model: nn.Module, name: str) -> nn.Module:
    """Random blocks: the gguf package can't quantize to the K formats."""
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind, (place, scale, mean) = gguf.GGMLQuantizationType[name], GGUF_SCALES[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]

    def convert(linear: nn.Linear) -> nn.Module:
        layer = GGUFLinear(linear.in_features, linear.out_features, compute_dtype=DTYPE, device="meta")
        shape = (linear.out_features, linear.in_features // block, size)
        blocks = torch.randint(256, shape, dtype=torch.uint8, device=linear.weight.device)
        blocks.view(torch.float16)[..., place] = scale
        if mean:
            blocks.view(torch.float16)[..., place + 1] = scale * mean
        layer.weight = GGUFParameter(blocks.flatten(1), quant_type=kind)
        return layer

    return _converted(model, convert)


def _converted(model: nn.Module, convert: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    for name, linear in targets(model).items():
        layer = convert(linear)
        layer.bias = linear.bias
        model.set_submodule(name, layer)
    return model
