"""A model that changes, is shared or passes a layer by: the result is right, or a warning says why it isn't."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import loragraft
from loragraft import Settings, Use
from loragraft.graft import ShellGraft
from loragraft.host import Host
from loragraft.routes.intercept import interceptors
from loragraft.routes.retry import RetryFromRam
from tests.calibration.support import Pipeline, calibrate, correlated, mlp, seeded
from tests.support.files import linears, write_lora
from tests.support.models import error, run_flux, snapshot, tiny_flux
from tests.trust.mixed import Mixed, adapters

QUIET = Settings(capture=False)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


def merged(model, changes):
    twin = copy.deepcopy(model)
    for name, change in changes.items():
        twin.get_parameter(name if name in twin.state_dict() else f"{name}.weight").add_(change)
    return twin


def tiny_wan():
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
    return seeded(lambda: WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, **sizes))


@pytest.mark.parametrize("patched", [False, True], ids=["own forward", "someone else's forward"])
def test_two_threads_inside_a_changed_table_both_get_it_once(path, patched):
    model, inputs = tiny_wan(), (torch.randn(1, 4, 1, 4, 4), torch.tensor([500]), torch.randn(1, 3, 16))
    changes = {"blocks.0.scale_shift_table": torch.randn(1, 6, 24), "scale_shift_table": torch.randn(1, 2, 24)}
    save_file(
        {"blocks.0.diff_m": changes["blocks.0.scale_shift_table"], "head.diff_m": changes["scale_shift_table"]}, path
    )
    base, expected = model(*inputs).sample, merged(model, changes)(*inputs).sample
    if patched:
        model.blocks[0].forward = lambda *args, own=model.blocks[0].forward: own(*args)
    before, table = snapshot(model), model.blocks[0].scale_shift_table
    graft = loragraft.attach(model, QUIET)
    assert not graft.apply({path: 1.0}).skipped
    both_inside = threading.Barrier(2, timeout=20)

    def meet(*_):
        both_inside.wait()
        assert model.blocks[0].scale_shift_table is table

    with model.blocks[0].ffn.register_forward_hook(meet), ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda _: model(*inputs).sample, range(6)))
    assert max(error(output, expected) for output in outputs) < 1e-5 < error(base, expected)
    graft.detach()
    assert torch.equal(model(*inputs).sample, base) and snapshot(model) == before


def test_a_forward_with_a_changed_weight_keeps_its_state(path):
    class Counting(nn.LayerNorm):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = nn.Sequential(Counting(8))
    save_file({"0.diff": torch.ones(8)}, path)
    loragraft.attach(model, QUIET).apply({path: 1.0})
    model(model(torch.randn(8)))
    assert model[0].calls == 2


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("names", [["shared"], ["encoder.embed_tokens"], ["shared", "encoder.embed_tokens"]])
def test_a_diff_on_a_tied_table_acts_once(path, names, offloaded):
    from accelerate import cpu_offload
    from transformers import T5Config, T5EncoderModel

    model = seeded(lambda: T5EncoderModel(T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=16, num_layers=1)))
    change, ids = torch.randn(32, 16), torch.arange(8)[None]
    save_file({f"{name}.diff": change.clone() for name in names}, path)
    expected = merged(model, {"shared": change})(ids)[0]
    report = loragraft.attach(cpu_offload(model, "cpu") if offloaded else model, QUIET).apply({path: 1.0})
    assert error(model(ids)[0], expected) < 1e-5
    assert not any("never called" in warning for warning in report.warnings)


def test_a_lora_reaches_a_pool_that_reads_its_childrens_weights(path):
    from diffusers.models.embeddings import HunyuanDiTAttentionPool

    model, x = seeded(lambda: nn.Sequential(HunyuanDiTAttentionPool(4, 16, 2))), torch.randn(2, 4, 16)
    base, expected = model(x), merged(model, write_lora(path, model, linears(model), size=0.2))(x)
    report = loragraft.attach(model).apply({path: 1.0})
    assert error(model(x) - base, expected - base) < 1e-4 and not report.warnings


@pytest.mark.parametrize(("gain", "route"), [(1, "branch"), (2, "dense")])
def test_a_linear_with_its_own_forward_branches_if_that_is_the_plain_product(path, gain, route):
    class Casting(nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight.to(x.dtype) * gain, self.bias.to(x.dtype))

    model, x = nn.Sequential(Casting(16, 24)), torch.randn(3, 16)
    base, expected = model(x), merged(model, write_lora(path, model, ["0"]))(x)
    assert loragraft.attach(model, QUIET).apply({path: 1.0}).layers[0].route == route
    assert error(model(x) - base, expected - base) < 1e-4


class Block(nn.Module):
    """It reads one layer's weight without calling it, and uses one of its two experts."""

    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(8, 8), nn.Linear(8, 8)
        self.experts = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])

    def forward(self, x):
        return self.experts[0](functional.linear(self.called(x), self.read.weight))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block(), Block()])

    def forward(self, x, depth=3):
        for block in self.blocks[:depth]:
            x = block(x)
        return x


def test_a_layer_that_never_ran_is_said_once_and_later_steps_are_not_watched(path, caplog):
    model, x = Blocks(), torch.randn(2, 8)
    write_lora(path, model, linears(model))
    graft = ShellGraft(Host({"": model}), QUIET)
    report = graft.apply({path: 1.0})
    assert not report.warnings and not graft.never_ran()
    model(x)
    assert not any("forward" in vars(block) for block in model.blocks)
    assert [type(each) for each in interceptors(model)] == [RetryFromRam]
    model(x)
    (warning,) = graft.never_ran()
    assert "'a.safetensors'" in warning and "3 of its layers" in warning and "blocks.0.read" in warning
    assert report.warnings == graft.apply({path: 0.5}).warnings == caplog.messages == [warning]


def test_a_layer_that_a_compiled_model_never_ran_is_said_without_compiling_again(path, caplog):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    model, counter = Blocks(), CompileCounter()
    write_lora(path, model, linears(model))
    compiled, graft = torch.compile(model, backend=counter, fullgraph=True), ShellGraft(Host({"": model}), QUIET)
    for _ in range(2):
        graft.apply({path: 1.0})
        compiled(compiled(torch.randn(2, 8)))
        (warning,) = graft.never_ran()
        graft.apply({})
    assert "3 of its layers" in warning and warning in caplog.messages and counter.frame_count == 1


def test_skipped_blocks_idle_experts_and_an_interrupt_are_no_fault(path, caplog):
    high, low, x = Blocks(), Blocks(), torch.randn(2, 8)
    write_lora(path, high, [name for name in linears(high) if "read" not in name])
    path.with_stem("b").write_bytes(path.read_bytes())
    graft = ShellGraft(Host({"transformer": high, "transformer_2": low}), QUIET)
    graft.apply({path: Use(component="transformer"), path.with_stem("b"): Use(component="transformer_2")})
    high(x, depth=1)
    with high.blocks[1].called.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        high(x)
    assert not graft.never_ran() and not caplog.messages


def test_two_pipelines_that_share_an_encoder_both_hear_of_it(path):
    encoder = mlp()
    pipelines = [Pipeline(unet=mlp(seed), text_encoder=encoder) for seed in (1, 2)]
    first, second = (loragraft.attach(pipeline, QUIET) for pipeline in pipelines)
    write_lora(path, nn.ModuleDict({"text_encoder": encoder}), ["text_encoder.0"])
    write_lora(own := path.with_stem("own"), nn.ModuleDict({"unet": mlp()}), ["unet.0"])
    assert not first.apply({own: 1.0}).warnings and not second.apply({}).warnings
    (warning,) = first.apply({path: 1.0}).warnings
    assert "also changes" in warning and "'text_encoder'" in warning
    for request in ({}, {path: 1.0}):
        assert "'a.safetensors' is on as well" in second.apply(request).warnings[0]
    first.apply({})
    assert not second.apply({}).warnings


def test_attaching_around_the_same_denoiser_names_the_adapters_that_come_off(path, caplog):
    model = mlp()
    write_lora(path, model, ["0"])
    loragraft.attach(Pipeline(unet=model), QUIET)
    loragraft.attach(Pipeline(unet=model), QUIET).apply({path: 1.0})
    assert not caplog.messages
    loragraft.attach(Pipeline(unet=model), QUIET)
    assert "takes off 'a.safetensors'" in caplog.text


@pytest.mark.parametrize("control", [False, True])
def test_attaching_to_a_deep_copy_starts_from_the_base(path, control):
    model, channels = tiny_flux(), 32 if control else 16
    write_lora(path, tiny_flux(None, config={"in_channels": channels}), ["x_embedder", *linears(model, "attn")])
    save_file(load_file(path) | {"transformer_blocks.0.attn.norm_q.diff": torch.randn(32)}, both := path.with_stem("b"))
    base, before = run_flux(model), snapshot(model)
    loragraft.attach(model).apply({both: 1.0})
    twin, adapted = copy.deepcopy(model), run_flux(model, channels=channels)
    graft = loragraft.attach(twin, QUIET)
    graft.apply({})
    assert torch.equal(run_flux(twin), base) and snapshot(twin) == before and twin.config.in_channels == 16
    graft.apply({both: 1.0})
    assert torch.equal(run_flux(twin, channels=channels), adapted)
    assert torch.equal(run_flux(model, channels=channels), adapted)


def write_dora(path, model):
    """On the model's first layer. Returns the weight that it makes of any base weight."""
    (change,), magnitudes = write_lora(path.with_stem("lora"), model, ["0"], size=0.2).values(), torch.rand(128) + 0.5
    save_file(load_file(path.with_stem("lora")) | {"0.lora_magnitude_vector": magnitudes}, path)
    return lambda weight: magnitudes[:, None] * functional.normalize(weight + change, dim=1)


@pytest.mark.parametrize("between", ["removed", "left on", "at another strength"])
@pytest.mark.parametrize("change", ["load_state_dict", "through .data, as fuse_lora"])
def test_weights_changed_in_place_are_another_checkpoint(path, tmp_path, change, between):
    model, x = mlp(), correlated(40)
    dora = write_dora(path, model)
    graft = loragraft.attach(model, Settings(capture=False, data_dir=tmp_path / "data"))
    calibrate(graft, model, x)
    old_file = graft.calibrator.status().path
    old_bytes = old_file.read_bytes()
    graft.apply({path: 0.5 if between == "at another strength" else 1.0})
    if between == "removed":
        graft.apply({})
    if change == "load_state_dict":
        model.load_state_dict(mlp(1).state_dict())
    else:
        model[0].weight.data += 0.02 * torch.randn(128, 96)
    assert graft.apply({path: 1.0}).calibration is None
    assert error(model[0](x), functional.linear(x, dora(model[0].weight), model[0].bias)) < 1e-5
    calibrate(graft, model, x)
    assert graft.calibrator.status().path != old_file and old_file.read_bytes() == old_bytes


def test_a_host_that_patches_weights_says_where_the_originals_are(path):
    model, x, backup = mlp(), correlated(40), {}

    class Patching(Host):
        def original(self, module, name):
            return backup.get((module, name))

    expected = functional.linear(x, write_dora(path, model)(model[0].weight), model[0].bias)
    fingerprint = loragraft.attach(model, QUIET).calibrator.fingerprint
    backup[model[0], "weight"], model[0].weight = model[0].weight, nn.Parameter(torch.randn(128, 96))
    graft = ShellGraft(Patching({"": model}), QUIET)
    prepared = graft.prepare({path: 1.0})
    model[0].weight = backup.pop((model[0], "weight"))
    assert graft.prepare({path: 1.0}).model is prepared.model and graft.calibrator.fingerprint == fingerprint
    graft.mount(prepared)
    assert error(model[0](x), expected) < 1e-5


def test_a_class_made_anew_under_the_same_name_is_no_other_model():
    model = mlp()

    def patch():
        model[1].__class__ = type("Patched", (nn.GELU,), {})

    patch()
    graft = loragraft.attach(model, QUIET)
    known = graft.model
    patch()
    graft.apply({})
    assert graft.model is known


@pytest.mark.parametrize("leaves", [("to_q", "to_k", "to_v"), ("to_qkv",)])
def test_fused_projections_follow_block_weights_and_are_exported(path, leaves, caplog):
    model = tiny_flux(None)
    model.fuse_qkv_projections()
    names = [f"transformer_blocks.0.attn.{leaf}" for leaf in leaves]
    changes = write_lora(path, model, names, size=0.2)
    fused = {"transformer_blocks.0.attn.to_qkv": torch.cat(list(changes.values()))}
    base, expected = run_flux(model), run_flux(merged(model, fused))
    graft = loragraft.attach(model, QUIET)
    for pattern in ("*.attn.to_?", "*.attn.to_qkv"):
        graft.apply({path: Use(blocks={pattern: 0})})
        assert torch.equal(run_flux(model), base)
    graft.apply({path: 1.0})
    assert error(run_flux(model) - base, expected - base) < 1e-3 and not caplog.messages
    graft.export(exported := path.with_stem("exported"))
    plain = tiny_flux(None)
    loragraft.attach(plain, QUIET).apply({exported: 1.0})
    assert error(run_flux(plain) - base, expected - base) < 1e-3


@pytest.mark.parametrize("route", ["auto", "branch", "fold"])
@pytest.mark.parametrize("family", ["locon", "lokr", "dora", "oft"])
def test_sdnq_with_an_adapter_runs_outside_no_grad(tmp_path, family, route):
    model, x = Mixed(["sdnq-uint4", "sdnq-int8-matmul"]), torch.randn(1, 40, 128)
    for block in model.blocks:
        block.norm.requires_grad_()
    loragraft.attach(model, Settings(route=route)).apply({adapters(tmp_path, [family], 2)[family]: 1.0})
    expected = model(x)
    with torch.enable_grad():
        assert error(model(x).detach(), expected) < 1e-5


def test_changed_norms_and_tables_compile_into_one_graph(path):
    torch.compiler.reset()
    model, inputs = tiny_wan(), (torch.randn(1, 4, 1, 4, 4), torch.tensor([500]), torch.randn(1, 3, 16))
    changes = {"blocks.0.scale_shift_table": torch.randn(1, 6, 24), "blocks.1.attn1.norm_q": torch.randn(24)}
    save_file({f"{name}.diff": change for name, change in changes.items()}, path)
    expected, tables = merged(model, changes)(*inputs).sample, snapshot(model)[0]
    loragraft.attach(model, QUIET).apply({path: 1.0})
    found = torch.compile(model, backend="eager", fullgraph=True)(*inputs).sample
    assert error(found, expected) < 1e-5 and snapshot(model)[0] == tables


def test_a_request_made_while_a_real_step_cache_skips_blocks_is_no_fault(path, caplog):
    from diffusers import FirstBlockCacheConfig

    model, last_block_calls = tiny_flux(None), []
    write_lora(path, model, linears(model))
    model.enable_cache(FirstBlockCacheConfig(threshold=1e9))
    model.single_transformer_blocks[-1].proj_out.register_forward_hook(lambda *_: last_block_calls.append(1))
    graft = ShellGraft(Host({"": model}), QUIET)
    with model.cache_context("cond"):
        run_flux(model)
        graft.apply({path: 1.0})
        run_flux(model)
    assert last_block_calls == [1] and not graft.never_ran() and not caplog.messages


def test_a_dora_is_prepared_afresh_after_diffusers_fuses_a_lora(path):
    from peft import LoraConfig

    model, name = tiny_flux(None), "transformer_blocks.1.attn.to_k"
    write_lora(lora := path.with_stem("lora"), model, [name])
    save_file(load_file(lora) | {f"{name}.lora_magnitude_vector": torch.ones(128)}, path)
    graft = loragraft.attach(model, QUIET)
    graft.apply({path: 1.0})
    graft.apply({})
    model.add_adapter(LoraConfig(r=4, target_modules=[name], init_lora_weights=False))
    model.fuse_lora()
    model.unload_lora()
    graft.apply({path: 1.0})
    layer = model.get_submodule(name)
    assert error((layer(torch.eye(128)) - layer.bias).norm(dim=0), torch.ones(128)) < 1e-5


@pytest.mark.parametrize("regional", [False, True])
def test_watching_diffusers_blocks_breaks_no_graph_and_compiles_nothing_twice(path, regional):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    model, counter = tiny_flux(None), CompileCounter()
    expected = run_flux(merged(model, write_lora(path, model, linears(model, "to_q"))))
    graft = ShellGraft(Host({"": model}), QUIET)
    (model.compile_repeated_blocks if regional else model.compile)(backend=counter, fullgraph=True)
    run_flux(model)
    bare = counter.frame_count
    for _ in range(2):
        graft.apply({path: 1.0})
        assert error(run_flux(model), expected) < 1e-5 and not graft.never_ran()
        graft.apply({})
    assert counter.frame_count == 2 * bare
