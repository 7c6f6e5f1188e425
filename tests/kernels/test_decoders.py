"""Every decoder against its quantizer's own dequantizer, in each of the kernels that decode."""

import copy
from itertools import cycle

import pytest
import torch
from sdnq.common import dtype_dict

import loragraft
from loragraft.kernels.codes import GGUF_FORMATS, ROTATIONS
from loragraft.layers.sdnq.codes import DECODABLE, SDNQReader
from tests.kernels.cases import DEVICE, Case, gguf_case, other_case
from tests.support import layers
from tests.support.files import write_lora
from tests.support.models import error, snapshot

pytestmark = pytest.mark.usefixtures("kernels")

BF16, F16 = torch.bfloat16, torch.float16


def check(case, *more):
    """A vector takes the kernel that multiplies, a LoRA walks strips where they fit, and a narrow LoKr takes tiles."""
    route = case.layer.routes[0]
    eye, step = torch.eye(case.size[1], device=DEVICE, dtype=case.dtype), torch.finfo(case.dtype).eps
    size, x = float(case.base.std()), case.noise(1, case.size[1])
    changes = [case.low_rank(4, size), case.gain(0)]
    with case.hosting(route, changes), case.without_own_forward():
        assert error(case.module(x), case.expected_output(changes, x)) < 0.6 * step
    if case.module.bias is not None:
        case.module.bias.data = torch.zeros_like(case.module.bias)
    for changes in ([case.low_rank(4, size)], [case.kronecker((2, case.size[1] // 8), strength=size)], *more):
        with case.hosting(route, changes), case.without_own_forward():
            found, expected = case.module(eye).T, case.expected(changes)
            assert error(found, expected) < 0.45 * step
            assert (found - expected).abs().max() < step * expected.abs().max()


@pytest.mark.parametrize(("name", "dtype"), [*zip(GGUF_FORMATS, cycle([BF16, F16]))])
def test_gguf(name, dtype):
    columns = 768 if name == "Q6_K" else 512 if name[-1] in "KS" else 192  # 3 blocks: rows start inside a word
    case = gguf_case(10, columns, name, dtype)
    in_strips = [[case.hadamard(2, 2, float(case.base.std()))]] if name in ("Q4_K", "Q5_K") else []  # their LoRA isn't
    check(case, *in_strips)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
def test_gguf_rows_that_end_inside_a_tile(name):
    check(gguf_case(6, 96, name, BF16))


@pytest.mark.parametrize(
    ("weights_dtype", "dtype"),
    [
        *((f"{sign}int{bits}", BF16 if sign else F16) for sign in ("u", "") for bits in (2, 3, 5, 6, 7)),
        *((name, BF16) for name in ("float8_e4m3fn", "float6_e3m2fn", "float4_e2m1fn")),
        *((name, F16) for name in ("float8_e5m2", "float5_e2m3fnu")),
    ],
)
def test_sdnq(weights_dtype, dtype):
    check(Case(10, 128, weights_dtype, dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"weights_dtype": "int5", "group_size": 24},
        {"weights_dtype": "uint2", "group_size": 12},
        {"weights_dtype": "uint4", "group_size": -2},
        {"weights_dtype": "float8_e4m3fn", "group_size": -2},
    ],
    ids=str,
)
def test_sdnq_groups(options):
    check(Case(6, 72, **options))


def test_every_sdnq_format_is_described_as_sdnq_describes_it():
    for name, (bits, exponent) in DECODABLE.items():
        assert (dtype_dict[name]["num_bits"], dtype_dict[name]["exponent"]) == (bits, exponent)


@pytest.mark.parametrize("name", [name for name, (_, exponent) in DECODABLE.items() if exponent])
def test_every_code_of_every_sdnq_float(name):
    from loragraft.kernels import launch

    case = Case(4, 256, name, group_size=-1)
    codes = case.module.weight.data.view(torch.uint8)
    codes.copy_(torch.randperm(codes.numel(), generator=case.generator, device=DEVICE).view(codes.shape))
    expected = case.layer.weight()
    found = launch.adapted_weight(*SDNQReader().read(case.module), *[None] * 6, (0,) * 4, 0, 1, torch.float32)
    finite = expected.isfinite()  # torch's two formats spend some codes on NaN and infinity
    torch.testing.assert_close(found[finite], expected[finite], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("size", "dtype"), [*zip(ROTATIONS, cycle([BF16, F16]))])
def test_sdnq_hadamard(size, dtype):
    options = {"use_hadamard": True, "hadamard_group_size": size, "use_svd": size in (32, 256), "svd_rank": 4}
    case = Case(10, max(96, 2 * size), dtype=dtype, **options)
    assert case.module.sdnq_dequantizer.hadamard_group_size == size
    assert error(case.base, layers.read_off(case.module.cpu(), dtype).to(DEVICE)) < 0.02
    case.module.to(DEVICE)
    check(case)


@pytest.mark.parametrize("gain", [0, 1])
def test_gains_act_on_the_weight_after_its_rotation(gain):
    case = Case(10, 256, use_hadamard=True, use_svd=True, svd_rank=4)
    changes, x = [case.low_rank(4, 0.1), case.gain(gain), case.hadamard(2, 2, 0.1)], case.noise(8, 256)
    with case.hosting(case.layer.routes[0], changes), case.without_own_forward():
        assert error(case.module(x), case.expected_output(changes, x)) < 5e-3


def bitsandbytes_case(rows, columns, quant_type, nested, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    case = other_case(rows, columns, lambda linear: layers.bnb_4bit(linear, quant_type, nested), dtype)
    state = copy.copy(case.module.weight.quant_state)
    state.dtype = torch.float32
    case.base = functional.dequantize_4bit(case.module.weight.data, state).double()
    return case


@pytest.mark.parametrize(("quant_type", "nested", "dtype"), [("nf4", True, BF16), ("fp4", False, F16)])
def test_bitsandbytes(quant_type, nested, dtype):
    case = bitsandbytes_case(10, 128, quant_type, nested, dtype)
    check(case, [case.kronecker((2, 2), strength=0.1)])


@pytest.mark.parametrize(("storage", "dtype"), [(torch.float8_e4m3fn, BF16), (torch.float8_e5m2, F16)])
def test_cast_fp8(storage, dtype):
    check(other_case(10, 128, lambda linear: layers.fp8_cast(linear, storage), dtype))


def test_scaled_fp8():
    check(other_case(10, 128, layers.fp8_bfl, BF16))


@torch.no_grad()
def test_layerwise_casting_rests_while_the_kernel_reads_fp8_and_returns_on_removal(tmp_path):
    case = other_case(16, 64, layers.fp8_cast, BF16)
    x, before = case.noise(4, 64), snapshot(case.model)
    bare, codes = case.module(x), case.module.weight.data
    write_lora(path := tmp_path / "a.safetensors", case.model, ["to_q"])
    graft = loragraft.attach(case.model, loragraft.Settings(capture=False))
    assert [row.route for row in graft.apply({path: 1.0}).layers] == ["fused"]
    fused = case.module(x)
    assert case.module.weight.data_ptr() == codes.data_ptr() and not torch.equal(fused, bare)
    case.module.weight.data = codes.T.contiguous().T  # which the kernels can't read: the layer must cast after all
    assert error(case.module(x), fused) < 1e-2 and case.module.weight.dtype == codes.dtype
    case.module.weight.data = codes
    graft.apply({})
    assert torch.equal(case.module(x), bare) and snapshot(case.model) == before


@pytest.mark.gpu
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_gguf_at_real_sizes(name):
    check(gguf_case(3000, 3840, name, BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"weights_dtype": "int6"}, {"weights_dtype": "uint3"}, {"use_hadamard": True}])
def test_sdnq_at_real_sizes(options):
    check(Case(3000, 3840, **options))


@pytest.mark.gpu
def test_bitsandbytes_at_real_sizes():
    check(bitsandbytes_case(1000, 1920, "nf4", True, BF16))
