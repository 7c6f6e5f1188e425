"""Where the planner takes the fused route, and how its forward copes with what hosts do to a layer."""

import copy
import logging
import sys
from unittest.mock import Mock, patch

import pytest
import torch

import loragraft
from loragraft.deltas import BlockDiagonal, Dense, Relative
from loragraft.kernels import devices, estimates
from loragraft.kernels.codes import INTEGERS, CodeReader, StoredWeight
from loragraft.kernels.route import Fused
from loragraft.layers.discovery import Model
from loragraft.layers.sdnq.fused import SDNQFused
from loragraft.routes.branch import Branch
from tests.kernels.cases import DEVICE, Case
from tests.support import oracles
from tests.support.files import write_lora
from tests.support.models import error, snapshot

pytestmark = pytest.mark.usefixtures("kernels")

LAUNCH = "loragraft.kernels.launch"


def routes(case, path, **settings):
    graft = loragraft.attach(case.model, loragraft.Settings(capture=False, **settings))
    return [row.route for row in graft.apply({path: 1.0}).layers]


@pytest.fixture
def lora(tmp_path):
    def write(case, rank=4):
        write_lora(tmp_path / "a.safetensors", case.model, [case.layer.name], rank)
        return tmp_path / "a.safetensors"

    return write


@pytest.mark.parametrize("family", ["locon", "loha", "lokr", "dora", "dora-input", "dora-lokr", "oft"])
def test_every_family_matches_its_trainer(family, tmp_path):
    case = Case(128, 128, dtype=torch.float16)
    trained = oracles.write(
        family, tmp_path, oracles.tree({"to_q": oracles.linear(case.base.float().cpu(), case.layer.bias().cpu())})
    )
    x, before = case.noise(8, 128), snapshot(case.model)
    bare, graft = case.module(x), loragraft.attach(case.model, loragraft.Settings(capture=False, mode="exact"))
    (row,) = graft.apply({trained.path: 0.5}).layers
    assert error((case.module(x) - bare).cpu(), 0.5 * trained.change("to_q", x.float().cpu())) < 0.05
    assert row.route == ("branch" if family == "oft" else "fused")
    graft.apply({})
    assert torch.equal(case.module(x), bare) and snapshot(case.model) == before


@pytest.mark.parametrize(
    "options",
    [
        {"weights_dtype": "uint1"},
        {"weights_dtype": "int16"},
        {"weights_dtype": "uint3", "group_size": 4},
        {"use_hadamard": True, "hadamard_group_size": 512},
        {"use_codebook": True},
        {"scale_dtype": "uint8"},
        {"dtype": torch.float32},
    ],
    ids=str,
)
def test_other_layouts_branch(options, lora):
    case = Case(64, 512, **options)
    assert routes(case, lora(case)) == ["branch"]


class RowScaledLinear(torch.nn.Module):
    """A quantizer that loragraft has never heard of: int8 codes with a scale for each row, and no forward."""

    def __init__(self, codes, scales):
        super().__init__()
        self.out_features, self.in_features = codes.shape
        self.codes, self.scales = torch.nn.Buffer(codes), torch.nn.Buffer(scales)
        self.bias, self.compute_dtype = None, torch.bfloat16


class RowScaledReader(CodeReader):
    def dtype(self, module, x):
        return module.compute_dtype

    def decodable(self, module):
        return True

    def read(self, module):
        return StoredWeight(INTEGERS, *module.codes.shape, module.codes, module.scales)


def test_a_description_of_the_codes_is_all_that_a_quantizer_needs():
    case = Case(64, 128)
    codes, scales = case.noise(64, 128, size=20).to(torch.int8), case.noise(64, 1, size=1e-3).float()
    module, case.base = RowScaledLinear(codes, scales), codes.double() * scales
    (case.layer,) = Model({"": torch.nn.Sequential(module)}).layers
    changes, x = [case.low_rank(4), case.kronecker((4, 4))], case.noise(8, 128)
    with case.hosting(Fused(RowScaledReader()), changes):
        assert error(module(x), x.double() @ case.expected(changes).T) < 5e-3


def test_other_terms_are_declined():
    case = Case(64, 128)
    rotation = Relative(case.size, BlockDiagonal(case.noise(4, 16, 16)))
    both_sides = Relative(case.size, case.gain(0).term.left, case.gain(1).term.right)
    for term in (Dense(case.noise(64, 128)), rotation, both_sides):
        assert SDNQFused().cost(case.layer, [case.low_rank(4).term, term]) is None


def test_asking_for_the_branch_gets_it(lora):
    case = Case(64, 128)
    assert routes(case, lora(case)) == ["fused"]
    assert routes(case, lora(case), route="branch") == ["branch"]


def test_another_extensions_forward_still_runs(lora):
    case = Case(64, 128)
    own = case.module.forward
    case.module.forward = lambda x: own(x) + 100
    assert routes(case, lora(case)) == ["branch"]
    assert case.module(case.noise(2, 128)).mean() > 90


def test_without_triton_it_branches(lora, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    case = Case(64, 128)
    assert routes(case, lora(case)) == ["branch"]


def test_a_triton_that_fails_is_named_once(lora, monkeypatch, caplog):
    from loragraft.kernels import launch

    monkeypatch.setattr(launch, "adapted_weight", Mock(side_effect=RuntimeError("Failed to find C compiler")))
    case = Case(64, 128)
    with caplog.at_level(logging.WARNING, "loragraft"):
        assert routes(case, lora(case)) == routes(case, lora(case)) == ["branch"]
    assert caplog.text.count("C compiler") == 1


def test_a_full_card_is_not_taken_for_a_broken_triton(lora, monkeypatch):
    from loragraft.kernels import launch

    case = Case(64, 128)
    with monkeypatch.context() as full:
        full.setattr(launch, "adapted_weight", Mock(side_effect=RuntimeError("CUDA error: out of memory")))
        with pytest.raises(RuntimeError, match="out of memory"):
            routes(case, lora(case))
    assert routes(case, lora(case)) == ["fused"]


def test_a_cpu_has_no_kernels(monkeypatch):
    monkeypatch.undo()
    assert not devices.runs_kernels(torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("transformer_blocks.3.norm1_context.linear", 1),
        ("single_transformer_blocks.3.norm.linear", 1),
        ("transformer_blocks.0.img_mod.1", 1),
        ("layers.2.adaLN_modulation.0", 1),
        ("mid_block.resnets.0.time_emb_proj", 1),
        ("transformer_blocks.3.attn.to_out.0", estimates.TOKENS),
        ("text_model.encoder.layers.0.mlp.fc1", estimates.TOKENS),
    ],
)
def test_layers_that_read_one_vector_are_known_by_name(name, tokens):
    assert estimates.expected_tokens(name) == tokens


def test_few_tokens_take_the_factors_beside_and_the_rest_in_the_kernel():
    case = Case(384, 384)
    changes, x, bias = [case.low_rank(200), case.gain(0)], case.noise(2, 2, 384), case.noise(384)
    assert estimates.cheaper_beside(256, case.size, 4)
    with case.hosting(SDNQFused(), changes, bias), case.without_own_forward():
        assert error(case.module(x), case.expected_output(changes, x) + bias) < 5e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(136,), (2, 1, 136)])
def test_a_vector_meets_every_term_and_no_dense_weight(shape, dtype):
    case = Case(97, 136, dtype=dtype, name="modulation", use_svd=True, svd_rank=5)
    changes = [case.hadamard(4, 20), case.low_rank(70), case.kronecker((1, 4)), case.gain(0), case.gain(0, -0.1)]
    x = case.noise(*shape)
    with case.hosting(SDNQFused(), changes), case.without_own_forward(), patch(f"{LAUNCH}.adapted_weight", None):
        assert error(case.module(x), case.expected_output(changes, x)) < torch.finfo(dtype).eps


@pytest.mark.parametrize("tokens", [5, 150])
@pytest.mark.parametrize(
    "options",
    [
        {"weights_dtype": "uint4"},
        {"weights_dtype": "int4", "group_size": -1, "bias": False},
        {"weights_dtype": "int8", "dtype": torch.float16},
        {"weights_dtype": "uint8"},
        {"weights_dtype": "int6", "use_hadamard": True},
        {"weights_dtype": "uint4", "use_svd": True},
    ],
    ids=str,
)
def test_with_quantized_matmul_the_adapter_is_not_quantized(options, tokens):
    case = Case(144, 160, use_quantized_matmul=True, **options)
    assert case.module.sdnq_dequantizer.use_quantized_matmul
    changes, x = [case.low_rank(8), case.low_rank(30, -0.2)], case.noise(1, tokens, 160)
    expected = case.module(x) + x.double() @ (case.expected(changes) - case.base).T
    with case.hosting(SDNQFused(), changes):
        found = case.module(x)
        if tokens >= 32:
            with case.without_own_forward():
                assert torch.equal(found, case.module(x))
    assert found.shape == expected.shape
    assert error(found, expected) < 0.6 * torch.finfo(case.dtype).eps


BESIDE_INT8 = {
    "row gains": lambda case: [case.low_rank(8), case.gain(0), case.gain(0, -0.3)],
    "column gains": lambda case: [case.low_rank(8), case.gain(1)],
    "a kronecker": lambda case: [case.kronecker((4, 4))],
    "odd kroneckers": lambda case: [case.kronecker((12, 32)), case.kronecker((3, 2), rank=4), case.low_rank(4)],
    "a small hadamard": lambda case: [case.hadamard(2, 2), case.gain(0)],
}


@pytest.fixture
def consumer_card(monkeypatch):
    monkeypatch.setattr(devices, "has_full_rate_floats", lambda device: False)


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        *((stack, {"use_svd": True, "svd_rank": 5}) for stack in BESIDE_INT8),
        ("row gains", {"weights_dtype": "uint8", "dtype": torch.float16}),
        ("row gains", {"use_svd": True, "use_hadamard": True}),
        ("a kronecker", {"weights_dtype": "int8", "dtype": torch.float16}),
    ],
    ids=str,
)
def test_other_terms_join_the_int8_product_unquantized(stack, options, consumer_card):
    case = Case(144, 160, use_quantized_matmul=True, **options)
    changes, x = BESIDE_INT8[stack](case), case.noise(2, 35, 160)
    gains = [change for change in changes if isinstance(change.term, Relative)]
    shares = 1 + sum(change.strength * 0.5 * change.term.tensors[0].double() for change in gains)
    on_input = stack == "column gains"
    seen = torch.addcmul(x, x, (shares - 1).to(x.dtype)) if on_input else x
    base = (case.module(seen).double() - case.module.bias) * (1 if on_input else shares)
    others = sum(change.strength * change.matrix for change in changes if not isinstance(change.term, Relative))
    expected = base + case.module.bias + x.double() @ others.T
    with case.hosting(SDNQFused(), changes), case.without_own_forward(), patch(f"{LAUNCH}.adapted_weight", None):
        assert error(case.module(x), expected) < 0.7 * torch.finfo(case.dtype).eps


@pytest.mark.parametrize(
    "stack", [lambda case: [case.hadamard(16, 16)], lambda case: [case.gain(0), case.gain(1)]], ids=["loha", "gains"]
)
def test_what_int8_cannot_carry_cheaply_goes_into_a_dense_weight(stack, consumer_card):
    case = Case(144, 160, use_quantized_matmul=True, use_svd=True)
    changes, x = stack(case), case.noise(40, 160)
    with case.hosting(SDNQFused(), changes), case.without_own_forward(), patch(f"{LAUNCH}.adapted_product", None):
        assert error(case.module(x), case.expected_output(changes, x)) < 3e-3


@pytest.mark.parametrize("matmul", [False, True])
def test_an_empty_stack_leaves_the_layers_result(matmul):
    case = Case(144, 128, use_quantized_matmul=matmul, use_svd=True)
    inputs = [case.noise(tokens, 128) for tokens in (1, 40)]
    bare = [case.module(x) for x in inputs]
    assert SDNQFused().speeds_up(case.layer)
    with case.hosting(SDNQFused(), []), case.without_own_forward():
        assert all(error(case.module(x), y) < 6e-3 for x, y in zip(inputs, bare, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns", "tokens"), [(3072, 3072, 4608), (3072, 15360, 1100), (1296, 1040, 33)])
def test_quantized_matmul_at_real_sizes(rows, columns, tokens):
    case = Case(rows, columns, use_quantized_matmul=True)
    changes, x = [case.low_rank(32, 0.05)], case.noise(tokens, columns)
    expected = case.module(x) + x.double() @ (case.expected(changes) - case.base).T
    with case.hosting(SDNQFused(), changes), case.without_own_forward():
        assert error(case.module(x), expected) < 4e-3


def test_it_branches_once_the_layer_no_longer_fits():
    from sdnq.loader import apply_sdnq_options_to_model

    case = Case(64, 128)
    changes = [case.low_rank(4), case.kronecker((4, 4), 3), case.hadamard(2, 5), case.gain(0)]
    x = case.noise(40, 128)
    with case.hosting(SDNQFused(), changes):
        apply_sdnq_options_to_model(case.model, use_quantized_matmul=True)
        assert case.module.sdnq_dequantizer.use_quantized_matmul
        assert error(case.module(x), case.expected_output(changes, x)) < 8e-3
        apply_sdnq_options_to_model(case.model, dtype=torch.float32, use_quantized_matmul=False)
        assert error(case.module.float()(x.float()), case.expected_output(changes, x)) < 1e-5


def test_a_copy_of_the_model_has_its_own_tensors():
    case = Case(64, 128)
    changes, x = [case.kronecker((4, 4)), case.low_rank(4)], case.noise(3, 128)
    with case.hosting(SDNQFused(), changes) as strengths:
        expected, twin = case.module(x), copy.deepcopy(case.module)
        strengths.set([0.0, 0.0])
    assert torch.equal(twin(x), expected)


def test_fused_is_estimated_below_the_branch_at_real_sizes():
    case = Case(64, 128)
    case.layer.size = case.size = (3072, 3072)
    for change in (case.low_rank(32), case.low_rank(256), case.kronecker((16, 16)), case.hadamard(32, 32)):
        assert SDNQFused().cost(case.layer, [change.term]) < min(0.05, Branch().cost(case.layer, [change.term]))


@pytest.mark.gpu
def test_a_new_stack_or_shape_compiles_nothing():
    from loragraft.kernels import strips, weight

    def run(case, changes):
        with case.hosting(SDNQFused(), changes):
            case.module(case.noise(4096, case.size[1]))
        return [len(each.adapted_weight.device_caches[DEVICE.index][0]) for each in (strips, weight)]

    small, large = Case(640, 1280), Case(3000, 3072)
    compiled = run(small, [small.low_rank(4), small.kronecker((8, 8))])
    assert run(large, [large.low_rank(100), large.kronecker((8, 8)), large.kronecker((2, 2))]) == compiled
    compiled = run(small, [small.low_rank(4)])
    assert run(large, [large.low_rank(8), large.low_rank(20)]) == compiled
