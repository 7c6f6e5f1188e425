"""SDNQ's own layers, in float32, on both routes. It runs against whichever `sdnq` is imported: see vendored_sdnq.py."""

import copy
import inspect
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import loragraft
from loragraft.layers.discovery import discover
from loragraft.layers.sdnq.decoder import SDNQDecoder
from tests.support.models import error, snapshot

LIMIT = 2e-3
ROUTES = pytest.mark.parametrize("route", ["fold", "branch"])

LAYERS = {
    "linear": (partial(nn.Linear, 256, 96), (2, 20, 256)),
    "linear without bias": (partial(nn.Linear, 192, 96, bias=False), (40, 192)),
    "conv 3x3": (partial(nn.Conv2d, 64, 96, 3, padding=1), (2, 64, 6, 6)),
    "conv 1x1": (partial(nn.Conv2d, 128, 96, 1), (2, 128, 6, 6)),
    "conv grouped": (partial(nn.Conv2d, 128, 128, 3, groups=2, stride=2), (2, 128, 9, 9)),
    "conv reflecting": (partial(nn.Conv2d, 64, 64, 3, padding=2, dilation=2, padding_mode="reflect"), (1, 64, 6, 6)),
    "conv 1d": (partial(nn.Conv1d, 64, 64, 4), (2, 64, 40)),
    "conv 3d": (partial(nn.Conv3d, 64, 64, (1, 2, 2)), (1, 64, 3, 5, 5)),
    "transposed": (partial(nn.ConvTranspose2d, 96, 64, 2, stride=2, output_padding=1), (2, 96, 5, 5)),
    "transposed grouped": (partial(nn.ConvTranspose2d, 128, 128, 2, groups=2), (2, 128, 5, 5)),
    "embedding": (partial(nn.Embedding, 100, 256), (2, 20)),
}
MATMUL = {"use_quantized_matmul": True, "use_quantized_matmul_conv": True}
OPTIONS = {
    "uint4": {},
    "int8": {"weights_dtype": "int8"},
    "svd": {"use_svd": True, "svd_rank": 8},
    "hadamard": {"use_hadamard": True},
    "svd, hadamard": {"use_svd": True, "svd_rank": 8, "use_hadamard": True},
    "codebook": {"use_codebook": True},
    "quantized scales": {"scale_dtype": "uint8"},
    "int8 matmul": {"weights_dtype": "int8", **MATMUL},
    "uint4 matmul": MATMUL,
}
WIDTHS = [f"{sign}int{bits}" for bits in range(2, 17) for sign in ("", "u")]
FLOATS = ["uint1", "float8_e4m3fn", "float8_e5m2", "float16", "float6_e3m2fn", "float4_e2m1fn", "float3_e1m1fn"]


def quantized(layer, dtype=torch.float32, **options):
    """The float layer, a model that holds it quantized as `layer`, and an input."""
    import sdnq

    if missing := options.keys() - inspect.signature(sdnq.SDNQConfig).parameters.keys():
        pytest.skip(f"sdnq {sdnq.__version__} has no {missing.pop()}")
    make, shape = LAYERS[layer]
    if layer.startswith("transposed"):  # SDNQ's quantizer cuts their groups along the wrong axis, and raises
        options["group_size"] = -1
    everything = {"quant_conv": True, "quant_embedding": True, "add_skip_keys": False, "minimum_allowed_numel": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        plain = make().requires_grad_(False).to(dtype)
        x = torch.randint(100, shape) if layer == "embedding" else torch.randn(shape).to(dtype)
        model = nn.ModuleDict({"layer": copy.deepcopy(plain)})
        config = sdnq.SDNQConfig(**{"weights_dtype": "uint4", **everything, **options})
        model, model.quantization_config = sdnq.apply_sdnq_to_module(model, config)
    dequantizer = model.layer.sdnq_dequantizer
    if layer == "linear":  # SDNQ drops an option that a layer can't take, and the test would pass for nothing
        assert all(getattr(dequantizer, name) == options[name] for name in options if hasattr(dequantizer, name))
    return plain, model, x


def write_pair(path, plain, size=0.05):
    """A rank-4 LoRA of `size` times the weight's norm. Returns its change of the weight."""
    weight, generator = plain.weight.float(), torch.Generator().manual_seed(1)
    up, down = torch.randn(len(weight), 4, generator=generator), torch.randn(4, *weight.shape[1:], generator=generator)
    up *= size * weight.norm() / (up @ down.flatten(1)).norm()
    if isinstance(plain, nn.Embedding):
        tensors = {"layer.lora_embedding_A": up.T.contiguous(), "layer.lora_embedding_B": down.T.contiguous()}
    else:
        tensors = {"layer.lora_up.weight": up.view(*up.shape, *[1] * (weight.ndim - 2)), "layer.lora_down.weight": down}
    save_file(tensors, path)
    return (up @ down.flatten(1)).view(weight.shape)


def with_weight(plain, weight, bias=False):
    layer = copy.deepcopy(plain).float()
    layer.weight.copy_(weight.reshape(layer.weight.shape))
    if not bias:
        layer.bias = None
    return layer


def attach(model, route):
    return loragraft.attach(model, loragraft.Settings(route=route, capture=False))


def check_hosting(tmp_path, route, plain, model, x, size=0.05):
    """The change is the pair's, the stored tensors never move, and removal is bit-exact. Returns the route taken."""
    path = tmp_path / "pair.safetensors"
    expected = with_weight(plain, write_pair(path, plain, size))(x)
    base, before = model.layer(x), snapshot(model)
    graft = attach(model, route)
    for strength in (1.0, -0.5):
        (row,) = graft.apply({path: strength}).layers
        assert error(model.layer(x) - base, strength * expected) < LIMIT
        assert row.exact and snapshot(model)[0] == before[0]
    graft.apply({})
    assert torch.equal(model.layer(x), base) and snapshot(model) == before
    return row.route


@ROUTES
@pytest.mark.parametrize("weights_dtype", WIDTHS + FLOATS)
def test_every_bit_width(tmp_path, route, weights_dtype):
    plain, model, x = quantized("linear", weights_dtype=weights_dtype)
    assert check_hosting(tmp_path, route, plain, model, x) == route
    (layer,) = discover(model).layers
    assert error(with_weight(plain, layer.weight(), bias=True)(x), model.layer(x)) < 1e-5


@ROUTES
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_and_option(tmp_path, route, layer, options):
    plain, model, x = quantized(layer, **OPTIONS[options])
    folds = layer.startswith("linear") or not model.layer.sdnq_dequantizer.use_quantized_matmul
    assert check_hosting(tmp_path, route, plain, model, x) == (route if folds else "branch")


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_dense_weight_is_what_the_forward_uses(layer, options):
    plain, model, x = quantized(layer, **OPTIONS[options])
    (found,) = discover(model).layers
    limit = 2e-2 if model.layer.sdnq_dequantizer.use_quantized_matmul else 1e-5  # its input is rounded to 8 bits
    assert error(with_weight(plain, found.weight(), bias=True)(x), model.layer(x)) < limit


@ROUTES
@pytest.mark.parametrize("rows", [1, 31, 32, 33])
@pytest.mark.parametrize("extras", ["uint4", "svd", "hadamard", "svd, hadamard"])
@pytest.mark.parametrize(
    ("weights", "matmul"), [("int8", "int8"), ("uint4", "int8"), ("float8_e4m3fn", "float8_e4m3fn")]
)
def test_quantized_matmul_on_both_sides_of_32_rows(tmp_path, route, rows, extras, weights, matmul):
    options = {"weights_dtype": weights, "quantized_matmul_dtype": matmul, **MATMUL, **OPTIONS[extras]}
    plain, model, x = quantized("linear", **options)
    assert check_hosting(tmp_path, route, plain, model, x.flatten(0, 1)[:rows]) == route


@pytest.mark.parametrize("size", [4, 16, 32, 64, 128, 256])
def test_a_fold_follows_each_hadamard_block(tmp_path, size):
    """Powers of 4 have another matrix than the other powers of 2."""
    assert check_hosting(tmp_path, "fold", *quantized("linear", use_hadamard=True, hadamard_group_size=size)) == "fold"


@ROUTES
@pytest.mark.parametrize("options", ["uint4", "svd", "hadamard"])
def test_a_tenth_of_a_quantization_step_is_kept(tmp_path, route, options):
    plain, model, x = quantized("linear", **OPTIONS[options])
    size = 0.1 * model.layer.scale.abs().mean() / plain.weight.square().mean().sqrt()
    assert check_hosting(tmp_path, route, plain, model, x, size) == route


@ROUTES
def test_an_embedding_scale_applies_to_the_change_too(tmp_path, route):
    plain, model, ids = quantized("embedding")
    model.layer.scalar_embed_scale = 16.0  # as Gemma's has
    change, base = write_pair(tmp_path / "a.safetensors", plain), model.layer(ids)
    attach(model, route).apply({tmp_path / "a.safetensors": 1.0})
    assert error(model.layer(ids) - base, 16 * change[ids]) < LIMIT


@ROUTES
@pytest.mark.parametrize("options", ["uint4", "svd, hadamard"])
def test_bfloat16_output_is_within_its_rounding(tmp_path, route, options):
    plain, model, x = quantized("linear", torch.bfloat16, **OPTIONS[options])
    change = write_pair(tmp_path / "a.safetensors", plain, size=0.2)
    weight = with_weight(plain, discover(model).layers[0].weight(), bias=True)
    noise = error(model.layer(x), weight(x.float()))
    attach(model, route).apply({tmp_path / "a.safetensors": 1.0})
    assert error(model.layer(x), weight(x.float()) + x.float() @ change.T) < 2 * noise < 1e-2


@ROUTES
def test_matmul_may_be_switched_under_an_adapter(tmp_path, route):
    from sdnq.loader import apply_sdnq_options_to_model

    plain, model, x = quantized("linear", weights_dtype="int8", **OPTIONS["svd"])
    change, graft = write_pair(tmp_path / "a.safetensors", plain), attach(model, route)
    graft.apply({tmp_path / "a.safetensors": 1.0})
    apply_sdnq_options_to_model(model, use_quantized_matmul=True)
    assert model.layer.sdnq_dequantizer.use_quantized_matmul
    hosted = model.layer(x)
    graft.apply({})
    assert error(hosted - model.layer(x), x @ change.T) < LIMIT


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options",
    [
        *({"weights_dtype": name} for name in (*WIDTHS[:16], *FLOATS, "float5_e2m3fnu")),
        *(OPTIONS[name] for name in ("svd", "hadamard", "svd, hadamard", "codebook", "quantized scales")),
        {"group_size": -1},
        {"dequantize_fp32": False},
    ],
    ids=str,
)
@torch.no_grad()
def test_the_in_place_route_starts_from_the_bits_that_sdnq_decodes(options, device):
    _, model, _ = quantized("linear", torch.bfloat16, **options)
    layer, x = model.layer.to(device), torch.eye(256, dtype=torch.bfloat16, device=device)
    weight, bias, up, down = SDNQDecoder().decode(layer, x)
    assert torch.equal(nn.functional.linear(x, weight if up is None else weight.addmm_(up, down), bias), layer(x))


@pytest.mark.skipif("SDNEXT_DIR" not in os.environ, reason="SDNEXT_DIR names no SD.Next checkout")
def test_the_copy_that_sdnext_vendors(request):
    """In a process of its own, as each copy registers itself with diffusers and transformers."""
    arguments = ["-q", "-p", "tests.layers.vendored_sdnq", "-k", "not sdnext_vendors", __file__]
    run = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=request.config.rootpath, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()[-4000:]
