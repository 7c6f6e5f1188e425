"""Layers and outputs recorded from the real kernels (nunchaku 3a3cc3d, on an H200, bfloat16)."""

from pathlib import Path

from safetensors.torch import load_file

from tests.nunchaku.build import diffusers_layers

SIGNED, MLP, AWQ = "svdq_int4_signed", "svdq_int4_unsigned_mlp", "awq_w4a16"
LIMIT = {SIGNED: 6e-3, MLP: 1e-2, AWQ: 5e-4}


def recording(name):
    return load_file(Path(__file__).parent / "golden" / f"{name}.safetensors")


def under(prefix, tensors):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def recorded_layer(tensors, unsigned=False):
    rows, columns = tensors["logical.qweight"].shape
    if "packed.wzeros" in tensors:
        layer = diffusers_layers().AWQW4A16Linear(columns, rows)
    else:
        layer = diffusers_layers().SVDQW4A4Linear(columns, rows, act_unsigned=unsigned)
    layer.load_state_dict(under("packed.", tensors))
    return layer


def error(actual, expected):
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return float((actual - expected).norm() / expected.norm())
