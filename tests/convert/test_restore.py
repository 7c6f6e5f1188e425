"""Restore: what its file holds, which references it reads or refuses, and how it resumes."""

import copy
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import loragraft
from loragraft import AdapterError, Settings
from loragraft.files.tensors import TensorReader
from loragraft.solver import batched, driver, single
from tests.support.files import linears, write_lora
from tests.support.layers import KINDS
from tests.support.models import error, quantize, run_flux, snapshot, tiny_flux

Q = "transformer_blocks.0.attn.to_q"


def attach(model, **settings):
    return loragraft.attach(model, Settings(**{"capture": False} | settings))


def same_tensors(a, b):
    a, b = load_file(a), load_file(b)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def chain(seed=0):
    """Three wide layers, which SDNQ quantizes, around a norm."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = nn.Linear(128, 256), nn.LayerNorm(256), nn.Linear(256, 128), nn.Linear(128, 128)
    return nn.Sequential(*layers).requires_grad_(False)


@pytest.fixture
def small():
    """A graft on a quantized model, and its original."""
    model = quantize(chain(), add_skip_keys=False)
    yield attach(model), chain()


@pytest.mark.parametrize("bits", ["uint2", "uint4"])
def test_it_brings_the_model_nearer_on_unseen_inputs(bits, tmp_path):
    model, original = tiny_flux(bits), tiny_flux(None)
    graft, target = attach(model), run_flux(original)
    with graft.calibrating():
        for seed in range(1, 40):
            run_flux(model, seed)
    errors, before = [error(run_flux(model), target)], snapshot(model)
    for kind in ("off", "covariance"):
        graft.settings = Settings(calibration=kind, capture=False)
        report = graft.restore(original, tmp_path / f"{kind}.safetensors", rank=32)
        assert snapshot(model) == before and not report.warnings
        graft.apply({tmp_path / f"{kind}.safetensors": 1})
        errors.append(error(run_flux(model), target))
        graft.apply({})
    assert errors[1] < 0.9 * errors[0] and errors[2] < 0.9 * errors[1]


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.kind != "float" and "nvfp4" not in name])
def test_every_quantizer(kind, out):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        original = nn.Linear(256, 128).requires_grad_(False).to(KINDS[kind].dtype)
    layer, weight = KINDS[kind](original)
    model = nn.Sequential(layer, nn.LayerNorm(128))
    report = attach(model).restore(nn.Sequential(original, nn.LayerNorm(128)), out, rank=32)
    lost, tensors = original.weight.double() - weight.double(), load_file(out)
    left = error(tensors["0.lora_B.weight"].double() @ tensors["0.lora_A.weight"].double(), lost) ** 2
    energies = torch.linalg.svdvals(lost).square()
    # In 16 bits the layer's forward rounds its weight again, by a fair part of what 8 bits lost.
    slack = 0.01 if KINDS[kind].dtype == torch.float32 else 0.1
    assert left == pytest.approx(float(energies[32:].sum() / energies.sum()), abs=slack)
    assert report.layers[0].retained == pytest.approx(1 - left, abs=slack)


def test_awq_gains_are_not_mistaken_for_error(out, monkeypatch):
    """AWQ's own classes run in another environment; this is what its search does to a model."""
    original, scaled = chain(), chain()
    gains = torch.randn(256, generator=torch.Generator().manual_seed(0)).mul(0.5).exp()
    scaled[1].weight /= gains
    scaled[2].weight *= gains
    scaled[2].weight *= gains[:128, None]
    scaled[3].weight /= gains[:128]
    model = quantize(copy.deepcopy(scaled), "uint4", add_skip_keys=False)
    graft = attach(model)
    for layer in graft.model.layers:
        monkeypatch.setattr(layer, "kind", "awq" if layer.quantized else layer.kind, raising=False)
    x = torch.randn(64, 128)
    before = error(model(x), scaled(x))
    graft.restore(original, out, rank=128)
    graft.apply({out: 1})
    assert error(model(x), scaled(x)) < 0.2 * before


def test_convolutions_at_full_rank_are_exact_and_embeddings_are_named(out):
    def build():
        torch.manual_seed(0)
        return nn.ModuleDict({"conv": nn.Conv2d(64, 32, 3), "table": nn.Embedding(300, 64)}).requires_grad_(False)

    model, x = quantize(build(), quant_conv=True, quant_embedding=True, add_skip_keys=False), torch.randn(1, 64, 5, 5)
    graft = attach(model)
    report = graft.restore(build(), out)
    assert [(layer.name, layer.rank, layer.exact) for layer in report.layers] == [("conv", 32, True)]
    assert [each.key for each in report.skipped] == ["table"]
    graft.apply({out: 1})
    assert error(model["conv"](x), build()["conv"](x)) < 1e-5


def test_it_ignores_the_request_and_stacks_with_it(model, tmp_path, out):
    original, lora = tiny_flux(None), tmp_path / "a.safetensors"
    deltas = write_lora(lora, model, linears(model, "attn"), size=0.1)
    graft = attach(model, route="fold")
    graft.apply({lora: 1})
    graft.restore(original, out, rank=128)
    graft.apply({out: 1, lora: 1})
    for name, delta in deltas.items():
        original.get_submodule(name).weight += delta
    assert error(run_flux(model), run_flux(original)) < 1e-4


def as_published(model):
    """FLUX.1's blocks under their original, fused names, as in a single-file checkpoint."""
    state, published = model.state_dict(), {}
    double = {
        "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
        "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
        "img_attn.proj": ["attn.to_out.0"],
        "txt_attn.proj": ["attn.to_add_out"],
        "img_mod.lin": ["norm1.linear"],
        "txt_mod.lin": ["norm1_context.linear"],
        **{f"{s}_mlp.0": [f"{ff}.net.0.proj"] for s, ff in (("img", "ff"), ("txt", "ff_context"))},
        **{f"{s}_mlp.2": [f"{ff}.net.2"] for s, ff in (("img", "ff"), ("txt", "ff_context"))},
    }
    single = {"linear1": [*double["img_attn.qkv"], "proj_mlp"], "linear2": ["proj_out"]}
    single["modulation.lin"] = ["norm.linear"]
    for end in ("weight", "bias"):
        for theirs, ours, table in (("double", "", double), ("single", "single_", single)):
            for index in range(2):
                for name, parts in table.items():
                    rows = [state[f"{ours}transformer_blocks.{index}.{part}.{end}"] for part in parts]
                    published[f"{theirs}_blocks.{index}.{name}.{end}"] = torch.cat(rows)
        swapped = state[f"norm_out.linear.{end}"].roll(128, 0)
        published[f"final_layer.adaLN_modulation.1.{end}"] = swapped
    return {f"model.diffusion_model.{key}": value for key, value in published.items()}


@pytest.mark.parametrize("form", ["shards", "pipeline folder", "file", "original names", "pipeline"])
def test_every_form_of_a_reference_gives_the_same_file(form, model, tmp_path, out):
    original, graft, reference = tiny_flux(None), attach(model), tmp_path / "float"
    graft.restore(original, tmp_path / "live.safetensors", rank=4)
    if form == "pipeline":
        reference = types.SimpleNamespace(text_encoder=chain(), transformer=original)
    elif form in ("shards", "pipeline folder"):
        original.save_pretrained(reference if form == "shards" else reference / "transformer", max_shard_size="1MB")
        original.half().save_pretrained(reference, variant="fp16")
    else:
        reference = str(tmp_path / "float.SAFETENSORS")
        save_file(original.state_dict() if form == "file" else as_published(original), reference)
    graft.restore(reference, out, rank=4)
    assert same_tensors(out, tmp_path / "live.safetensors")


def test_a_checkpoint_is_read_one_layer_at_a_time(small, tmp_path, out, monkeypatch):
    graft, original = small
    save_file(original.state_dict(), tmp_path / "float.safetensors")
    events, read = [], TensorReader.read

    def watched(self, entries):
        events.extend(entry.key for entry in entries if len(entry.shape) == 2)
        return read(self, entries)

    monkeypatch.setattr(TensorReader, "read", watched)
    graft.restore(tmp_path / "float.safetensors", out, progress=lambda *counts: events.append(counts))
    assert events == ["0.weight", (1, 3), "2.weight", (2, 3), "3.weight", (3, 3)]


def test_a_reference_in_16_bits_and_a_component_that_it_lacks(out):
    pipeline = types.new_class("Pipeline")()
    pipeline.text_encoder, pipeline.transformer = quantize(chain(), add_skip_keys=False), tiny_flux()
    report = attach(pipeline).restore(tiny_flux(None).bfloat16(), out, rank=2)
    assert {layer.component for layer in report.layers} == {"transformer"}
    assert [each.key for each in report.skipped] == [f"text_encoder.{index}" for index in (0, 2, 3)]
    assert any("text_encoder" in warning for warning in report.warnings)


def test_ranks_by_pattern(model, out):
    ranks = {"*.attn.*": 8, "single_transformer_blocks": 0, Q: 2, "typo": 1}
    report = attach(model).restore(tiny_flux(None), out, rank=4, ranks=ranks)
    tensors = load_file(out)
    for name, rank in ((Q, 2), ("transformer_blocks.1.attn.to_q", 8), ("transformer_blocks.1.ff.net.2", 4)):
        assert len(tensors[f"transformer.{name}.lora_A.weight"]) == rank
    assert not any("single" in key for key in tensors)
    assert report.skipped and all(each.key.startswith("single") for each in report.skipped)
    assert any("'typo'" in warning for warning in report.warnings)
    assert any("not calibrated" in warning for warning in report.warnings)


def stop_at(count):
    def progress(done, total):
        if done == count:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    ("change", "again"), [(None, 1), ("damage", 2), ("rank", 3), ("reference", 3), ("calibration", 3), ("codes", 3)]
)
def test_a_stopped_run_resumes_unless_its_layers_are_stale(change, again, small, tmp_path, out, monkeypatch):
    graft, original = small
    with pytest.raises(KeyboardInterrupt):
        graft.restore(original, out, rank=8, progress=stop_at(2))
    (journal,) = out.parent.iterdir()
    assert not out.exists() and not list(out.parent.rglob("*.safetensors"))
    if change == "damage":
        first = next(journal.iterdir())
        first.write_bytes(first.read_bytes()[:-9])
    if change == "reference":
        original[0].weight *= 1.02
    if change == "codes":
        model = quantize(chain(), add_skip_keys=False, use_svd=True)
        graft = attach(model)
    if change == "calibration":
        with graft.calibrating():
            graft.model.roots[""](torch.randn(64, 128))
    rank, solved, solve = 4 if change == "rank" else 8, [], single.solve_one
    monkeypatch.setattr(single, "solve_one", lambda problem: solved.append(1) or solve(problem))
    resumed = graft.restore(original, out, rank=rank)
    assert len(solved) == again and list(out.parent.iterdir()) == [out]
    whole = graft.restore(original, tmp_path / "whole.safetensors", rank=rank)
    assert same_tensors(out, tmp_path / "whole.safetensors")
    assert [layer.retained for layer in resumed.layers] == [layer.retained for layer in whole.layers]


def test_layers_solved_in_batches_resume_and_give_the_same_file_as_one_by_one(model, tmp_path, out, monkeypatch):
    graft, original, sizes, solve = attach(model), tiny_flux(None), [], batched.solve_batch
    monkeypatch.setattr(driver, "_has_bfloat16", lambda device: True)
    monkeypatch.setattr(batched, "MAX_BATCH", 3)
    monkeypatch.setattr(batched, "solve_batch", lambda each, size: sizes.append(len(each)) or solve(each, size))
    options = {"rank": 8, "ranks": {"*": 0, "transformer_blocks.0": 8}}
    with pytest.raises(KeyboardInterrupt):
        graft.restore(original, out, progress=stop_at(4), **options)
    assert sizes == [3, 3]
    sizes.clear()
    resumed = graft.restore(original, out, **options)
    assert sum(sizes) == len(resumed.layers) - 4
    monkeypatch.setattr(driver, "WAITING_BYTES", 0)
    graft.restore(original, tmp_path / "one by one.safetensors", **options)
    assert same_tensors(out, tmp_path / "one by one.safetensors")


def fine_tuned(model):
    for parameter in model.parameters():
        parameter += 0.02 * parameter.std().clamp(min=0.05) * torch.randn_like(parameter)
    return model.state_dict()


def without(state, key):
    return {name: value for name, value in state.items() if name != key}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda: chain(seed=1).state_dict(), "not quantized differ"),
        (lambda: fine_tuned(chain()), "not quantized differ"),
        (lambda: chain().state_dict() | {"3.weight": chain(1)[3].weight}, "3 is unrelated"),
        (lambda: chain().state_dict() | {"3.weight": torch.full((128, 128), torch.nan)}, "3 holds NaN"),
        (lambda: chain().state_dict() | {"2.weight": torch.ones(128, 64)}, r"2 has the shape \[128, 64\]"),
        (lambda: without(chain().state_dict(), "2.weight"), "no weight for 2"),
        (lambda: quantize(chain(), add_skip_keys=False).state_dict(), "0 is quantized too"),
        (lambda: {"other.weight": torch.ones(4, 4)}, "none of the quantized layers"),
    ],
)
def test_another_model_is_refused_by_name(state, cause, small, tmp_path, out):
    save_file({key: value.contiguous() for key, value in state().items()}, tmp_path / "other.safetensors")
    with pytest.raises(AdapterError, match=f"other.safetensors: not this model's float original: .*{cause}"):
        small[0].restore(tmp_path / "other.safetensors", out)
    assert not list(out.parent.glob("*"))


def test_a_fine_tune_of_the_matrices_alone_is_refused(model, out):
    other = tiny_flux(None)
    for name in linears(other):
        other.get_submodule(name).weight *= 1.03
    with pytest.raises(AdapterError, match=r"FluxTransformer2DModel.*was not quantized, and yet it differs"):
        attach(model).restore(other, out)


def test_a_dequantized_copy_is_no_original(small, out):
    graft, twin = small
    for layer in graft.model.layers:
        twin.get_submodule(layer.name).weight.copy_(layer.weight().view(layer.shape))
    with pytest.raises(KeyboardInterrupt):
        graft.restore(twin, out, progress=stop_at(1))
    with pytest.raises(AdapterError, match="the very weights"):
        graft.restore(twin, out)
    assert not list(out.parent.iterdir())


def test_other_refusals(small, tmp_path, out):
    graft, original = small
    (tmp_path / "empty").mkdir()
    cases = {
        "no such file": tmp_path / "missing",
        r"no \.safetensors": tmp_path / "empty",
        "quantized too": graft.model.roots[""],
        "meta device": chain().to("meta"),
    }
    for cause, reference in cases.items():
        with pytest.raises(AdapterError, match=cause):
            graft.restore(reference, out)
    with pytest.raises(AdapterError, match="no quantized layer"):
        attach(original).restore(chain(), out)
    with pytest.raises(AdapterError, match="no layer is left"):
        graft.restore(original, out, ranks={"*": 0})
    with pytest.raises(ValueError, match="rank"):
        graft.restore(original, out, ranks={"0": -1})


def test_it_replaces_only_its_own_earlier_file_unasked(small, out):
    graft, original = small
    graft.restore(original, out, rank=2)
    graft.restore(original, out, rank=3)
    assert len(load_file(out)["0.lora_A.weight"]) == 3
    other = quantize(chain(), "uint3", add_skip_keys=False)
    with pytest.raises(FileExistsError):
        attach(other).restore(original, out)
    out.write_bytes(b"mine")
    with pytest.raises(FileExistsError):
        graft.restore(original, out)
    assert out.read_bytes() == b"mine"
    graft.restore(original, out, overwrite=True)


@pytest.mark.gpu
def test_on_a_gpu_restore_and_export_agree_with_the_cpu(tmp_path):
    found = {}
    for device in ("cpu", "cuda"):
        model = quantize(chain(), add_skip_keys=False).to(device)
        graft, path = attach(model), tmp_path / f"{device}.safetensors"
        with graft.calibrating():
            model(torch.randn(4, 64, 128, generator=torch.Generator().manual_seed(0)).to(device))
        restored = graft.restore(chain(), path, rank=32)
        graft.apply({path: 0.5})
        exported = graft.export(tmp_path / f"{device}-cut.safetensors", rank=8)
        found[device] = [layer.retained for layer in (*restored.layers, *exported.layers)]
    assert found["cuda"] == pytest.approx(found["cpu"], abs=0.03)
