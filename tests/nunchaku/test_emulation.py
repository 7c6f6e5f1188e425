"""The emulation and the library's packing, against what the real kernels took and gave."""

import pytest
import torch

from loragraft.layers.nunchaku import packing
from tests.nunchaku import build, layouts
from tests.nunchaku.emulation import KernelFault
from tests.nunchaku.recordings import AWQ, LIMIT, MLP, SIGNED, error, recorded_layer, recording, under

W4A4 = [(SIGNED, ""), (MLP, "fc1."), (MLP, "fc2.")]


def test_emulated_signed_layer_matches_the_recording():
    data = recording(SIGNED)
    assert error(recorded_layer(data)(data["x"]), data["y"]) < LIMIT[SIGNED]


def test_emulated_fused_mlp_matches_the_recording():
    data = recording(MLP)
    fc1, fc2 = recorded_layer(under("fc1.", data)), recorded_layer(under("fc2.", data), True)
    assert error(build.fused_gelu_mlp(data["x"], fc1, fc2), data["y"]) < LIMIT[MLP]


def test_emulated_awq_layer_matches_the_recording():
    data = recording(AWQ)
    layer = recorded_layer(data)
    assert error(layer(data["x"]), data["y_gemm"]) < LIMIT[AWQ]
    assert error(layer(data["x"][:11]), data["y_gemv"]) < LIMIT[AWQ]


@pytest.mark.parametrize(("name", "prefix"), W4A4)
def test_packing_is_bit_exact(name, prefix):
    data = under(prefix, recording(name))
    packed, logical = under("packed.", data), under("logical.", data)
    for key, pack, unpack in [
        ("bias", packing.pack_vector, packing.unpack_vector),
        ("smooth_factor", packing.pack_vector, packing.unpack_vector),
        ("proj_up", packing.pack_up, packing.unpack_up),
        ("proj_down", packing.pack_down, packing.unpack_down),
    ]:
        assert torch.equal(pack(logical[key]), packed[key])
        assert torch.equal(unpack(packed[key]), logical[key])
    assert torch.equal(packing.unpack_scales(packed["wscales"]), logical["wscales"].float())
    assert torch.equal(packing.unpack_codes(packed["qweight"]), (logical["qweight"] % 16).byte())


def test_awq_codes_are_bit_exact():
    data = recording(AWQ)
    codes = packing.unpack_awq_codes(data["packed.qweight"])
    assert torch.equal(codes, data["logical.qweight"].byte())


def test_nvfp4_scales_follow_their_offsets():
    scales = torch.rand(256, 24, generator=torch.Generator().manual_seed(0))
    stored = layouts.write("fp4 scales", scales).view(24, 256).to(torch.float8_e4m3fn)
    assert torch.equal(packing.unpack_scales(stored), scales.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("precision", ["int4", "nvfp4"])
def test_built_layers_stand_for_their_linear(precision):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(256, 384).requires_grad_(False), torch.randn(40, 256)
    layer = build.w4a4(linear, precision)
    assert error(build.dense_weight(layer), linear.weight) < 0.12
    assert error(layer(x.bfloat16()), linear(x)) < 0.16


@pytest.mark.parametrize(
    ("rank", "spoil"),
    [
        (40, lambda factor: factor),
        (1040, lambda factor: factor),
        (32, lambda factor: factor.half()),
        (32, lambda factor: factor.T.contiguous().T),
    ],
)
def test_what_breaks_the_kernels_breaks_the_emulation(rank, spoil):
    layer = recorded_layer(recording(SIGNED))
    layer.rank = rank
    layer.proj_down.data = torch.zeros(384, rank, dtype=torch.bfloat16)
    layer.proj_up.data = spoil(torch.zeros(256, rank, dtype=torch.bfloat16))
    with pytest.raises(KernelFault):
        layer(torch.ones(1, 384, dtype=torch.bfloat16))
