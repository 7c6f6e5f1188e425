"""Files that are unusual but sound, and groups that are reported while the rest is hosted."""

import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from loragraft import AdapterError, Use, adapters
from tests.adapters.helpers import KOHYA, assert_changes, attach, noise, pair, save
from tests.support import oracles
from tests.support.models import error, tiny_flux

T0 = "transformer_blocks.0"
Q, K, V = QKV = [f"{T0}.attn.to_{part}" for part in "qkv"]
FUSED = "double_blocks.0.img_attn.qkv"
EYE, ZERO = torch.eye(128), torch.zeros(128, 128)


def merged(*pairs):
    return {key: value for tensors, _ in pairs for key, value in tensors.items()}


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_any_float(dtype, flux, tmp_path):
    tensors = {key: value.to(dtype) for key, value in pair(Q)[0].items()}
    down, up = (value.float() for value in tensors.values())
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, {Q: up @ down})


@pytest.mark.parametrize(
    ("extras", "scale"),
    [
        ({"alpha": torch.tensor(2)}, 0.5),
        ({"alpha": torch.tensor([2.0], dtype=torch.bfloat16)}, 0.5),
        ({"alpha": 2.0, "scalar": 3.0}, 1.5),
        ({"alpha": 2.0, "scale": 3.0}, 3.0),
        ({"alpha": -2.0, "reshape_weight": torch.tensor([128, 128])}, -0.5),
    ],
)
def test_scales(extras, scale, flux, tmp_path):
    tensors, delta = pair(Q)
    path = save(tmp_path, tensors | {f"{Q}.{role}": value for role, value in extras.items()})
    assert_changes(flux, {path: 1.0}, {Q: scale * delta})


def test_alpha_zero_warns_and_mixed_ranks_keep_their_own_scale(flux, tmp_path):
    pairs = [pair(name, rank=rank) for name, rank in zip(QKV, (2, 8, 4), strict=True)]
    path = save(tmp_path, merged(*pairs) | {f"{Q}.alpha": 4, f"{K}.alpha": 4, f"{V}.alpha": 0}, ss_network_dim="64")
    report = assert_changes(flux, {path: 1.0}, {Q: 2 * pairs[0][1], K: pairs[1][1] / 2, V: ZERO})
    assert "alpha is 0" in report.warnings[0]


def test_a_whole_lokr_leaves_an_infinite_alpha_unread(flux, tmp_path):
    w1, w2 = noise(8, 4), noise(16, 32)
    path = save(tmp_path, {f"{Q}.lokr_w1": w1, f"{Q}.lokr_w2": w2, f"{Q}.alpha": torch.tensor(9999999999.0).half()})
    assert_changes(flux, {path: 1.0}, {Q: torch.kron(w1, w2)})


def test_zeros_cost_nothing_but_a_magnitude_still_acts(flux, tmp_path):
    tensors = merged(pair(Q), pair(K)) | {f"{V}.diff": ZERO, f"{V}.diff_b": ZERO[0]}
    tensors |= {f"{name}.lora_B.weight": torch.zeros(128, 4) for name in (Q, K)}
    assert "changes nothing" in assert_changes(flux, {save(tmp_path, tensors): 1.0}, {Q: ZERO}).warnings[0]
    weight = oracles.float_twin(flux, [K]).get_submodule(K).weight
    tensors[f"{K}.dora_scale"] = 1.5 * weight.norm(dim=1, keepdim=True)
    report = assert_changes(flux, {save(tmp_path, tensors): 1.0}, {Q: ZERO, K: weight / 2})
    assert [layer.name for layer in report.layers] == [K] and report.warnings == []


@pytest.mark.parametrize(
    ("family", "name", "role", "shape"),
    [
        ("dora", Q, "dora_scale", (-1,)),
        ("dora", Q, "magnitude", (1, -1)),
        ("dora", Q, "lora_magnitude_vector.default.weight", (-1,)),
        ("dora-input", f"{T0}.ff.net.2", "dora_scale", (-1,)),
    ],
)
def test_the_axis_of_a_magnitude(family, name, role, shape, flux, tmp_path):
    oracle = oracles.write(family, tmp_path, oracles.float_twin(flux, [name]), key=str)
    tensors = load_file(oracle.path)
    tensors[f"{name}.{role}"] = tensors.pop(f"{name}.dora_scale").reshape(shape)
    expected = oracle.change(name, torch.eye(flux.get_submodule(name).in_features)).T
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, {name: expected})


@pytest.mark.parametrize("family", ["dora", "dora-input"])
@pytest.mark.parametrize("parts", ["qkv", "qv"])
def test_a_fused_magnitude_beside_split_pairs(family, parts, flux, tmp_path):
    twin = oracles.float_twin(flux, QKV)
    fused = oracles.tree({FUSED: oracles.linear(torch.cat([twin.get_submodule(name).weight for name in QKV]))})
    oracle = oracles.write(family, tmp_path, fused, key=str)
    whole = load_file(oracle.path)
    tensors = {f"{FUSED}.dora_scale": whole[f"{FUSED}.dora_scale"]}
    for name, up in zip(QKV, whole[f"{FUSED}.lora_up.weight"].chunk(3), strict=True):
        if name[-1] in parts:
            tensors |= {f"{name}.{role}": whole[f"{FUSED}.{role}"] for role in ("alpha", "lora_down.weight")}
            tensors[f"{name}.lora_up.weight"] = up
    if "k" not in parts:
        oracle.adapted.get_submodule(FUSED).forward.__self__.lora_up.weight.data[128:256] = 0
    expected = dict(zip(QKV, oracle.change(FUSED, EYE).T.chunk(3), strict=True))
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, expected)


def test_a_block_diagonal_lora_keeps_its_scale_and_sheds_idle_ranks(flux, tmp_path):
    downs, ups = zip(*(pair("")[0].values() for _ in QKV), strict=True)
    tensors = {"lora_down.weight": torch.cat(downs), "lora_up.weight": torch.block_diag(*ups), "alpha": 4}
    path = save(tmp_path, {f"{FUSED}.{role}": value for role, value in tensors.items()})
    report = assert_changes(flux, {path: 1.0}, {n: up @ down / 3 for n, up, down in zip(QKV, ups, downs, strict=True)})
    assert [layer.rank for layer in report.layers] == [4, 4, 4]
    first = {name: up[:, :2] @ down[:2] / 3 for name, up, down in zip(QKV, ups, downs, strict=True)}
    assert_changes(flux, {path: Use(max_rank=2)}, first)


def test_unmerged_pieces_have_their_own_ranks(flux, tmp_path):
    ranks = (2, 4, 8)
    pairs = [
        pair(FUSED, rank=rank, names=(f"lora_down.{i}.weight", f"lora_up.{i}.weight")) for i, rank in enumerate(ranks)
    ]
    expected = {name: delta * 4 / rank for name, (_, delta), rank in zip(QKV, pairs, ranks, strict=True)}
    assert_changes(flux, {save(tmp_path, merged(*pairs) | {f"{FUSED}.alpha": 4}): 1.0}, expected)


def test_dylora_keeps_its_first_ranks_at_the_same_scale(flux, tmp_path):
    tensors = pair(Q, rank=8)[0]
    down, up = tensors.values()
    assert_changes(flux, {save(tmp_path, tensors | {f"{Q}.alpha": 4}): Use(max_rank=3)}, {Q: up[:, :3] @ down[:3] / 2})


def test_the_older_glora_layout(flux, tmp_path):
    name = f"{T0}.ff.net.0.proj"
    oracle = oracles.write("glora", tmp_path, oracles.float_twin(flux, [name]), key=str)
    other = {"a1": "a2", "a2": "a1", "b1": "b2", "b2": "b1"}
    tensors = {".".join(other.get(word, word) for word in k.split(".")): v for k, v in load_file(oracle.path).items()}
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, {name: oracle.change(name, EYE).T})


@pytest.mark.parametrize("stored_less", [0, 1])
def test_old_oft_holds_its_rotations_with_or_without_the_identity(stored_less, flux, tmp_path):
    oracle = oracles.write("oft", tmp_path, oracles.float_twin(flux, [Q]))
    rotations = oracle.adapted.get_submodule(Q).forward.__self__.get_r().detach()
    path = save(tmp_path, {f"{Q}.oft_diag": rotations - stored_less * torch.eye(rotations.shape[-1])})
    assert_changes(flux, {path: 1.0}, {Q: oracle.change(Q, EYE).T})


def test_onetrainers_scaled_oft(flux, tmp_path):
    oracle = oracles.write("peft-oft", tmp_path, oracles.float_twin(flux, [Q]))
    (triangles,) = load_file(oracle.path / "adapter_model.safetensors").values()
    path = save(tmp_path, {f"{Q}.oft_R.weight": triangles * 2 * 7**0.5, f"{Q}.oft_R.scaled_oft": True})
    assert_changes(flux, {path: 1.0}, {Q: oracle.change(Q, EYE).T})


def test_remainders_take_the_scale_and_diffs_do_not(flux, tmp_path):
    pairs, dense, diff = [pair(name) for name in QKV], noise(128, 128), noise(128, 128)
    sparse = (dense * (dense > 2)).to_sparse()
    tensors = merged(*pairs) | {f"{name}.alpha": 2 for name in QKV} | {f"{Q}.bias": dense, f"{V}.diff": diff}
    tensors |= {f"{K}.bias_indices": sparse.indices().short(), f"{K}.bias_values": sparse.values()}
    tensors |= {f"{K}.bias_size": torch.tensor(sparse.shape).short(), f"{V}.diff_b": diff[0]}
    q, k, v = (delta for _, delta in pairs)
    expected = {Q: (q + dense) / 2, K: (k + sparse) / 2, V: v / 2 + diff + diff[0][:, None]}
    assert_changes(flux, {save(tmp_path, tensors): 1.0}, expected)


def test_a_replacement_blends_by_strength(flux, tmp_path):
    new, old = noise(128, 128), oracles.float_twin(flux, [Q]).get_submodule(Q).weight
    assert_changes(flux, {save(tmp_path, {f"{Q}.set_weight": new}): 0.25}, {Q: (new - old) / 4})


@torch.no_grad()
def test_wans_modulation_diff(tmp_path):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    model, inputs = WanTransformer3DModel(**sizes), (noise(1, 16, 1, 4, 4), torch.ones(1), noise(1, 3, 8))
    block, head = noise(1, 6, 12), noise(1, 2, 12)
    with attach(model) as graft:
        tensors = {"diffusion_model.blocks.0.diff_m": block, "diffusion_model.head.diff_m": head}
        assert graft.apply({save(tmp_path, tensors): 0.5}).skipped == []
        found = model(*inputs).sample
    model.blocks[0].scale_shift_table += block / 2
    model.scale_shift_table += head / 2
    assert error(found, model(*inputs).sample) < 1e-5


@torch.no_grad()
def test_lora_on_an_embedding_and_1x1_convolutions_for_linears(tmp_path):
    model = oracles.tree({"table": nn.Embedding(10, 8), "dense": nn.Linear(8, 8), "point": nn.Conv2d(8, 8, 1)})
    (table, rows), (dense, first), (point, second) = pair("table", 10, 8), pair("dense", 8, 8), pair("point", 8, 8)
    path = save(tmp_path, table | point | {key: value[..., None, None] for key, value in dense.items()})

    def probe():
        eye = torch.eye(8)
        return model.table(torch.arange(10)), model.dense(eye).T, model.point(eye[..., None, None]).flatten(1).T

    before = probe()
    with attach(model) as graft:
        graft.apply({path: 1.0})
        assert all(
            error(now - was, d) < 1e-4 for now, was, d in zip(probe(), before, (rows, first, second), strict=True)
        )


def test_an_ordinary_adapter_on_a_control_models_wider_input(tmp_path):
    tensors, delta = pair("img_in", 128, 16)
    model = tiny_flux(None, config={"in_channels": 32})
    assert_changes(model, {save(tmp_path, tensors): 1.0}, {"x_embedder": nn.functional.pad(delta, (0, 16))})


@torch.no_grad()
def test_diffs_on_a_transposed_convolution(tmp_path):
    model, x, weight, bias = nn.ConvTranspose2d(4, 6, 2), noise(1, 4, 3, 3), noise(4, 6, 2, 2), noise(6)
    expected = nn.functional.conv_transpose2d(x, model.weight + weight, model.bias + bias)
    with attach(model) as graft:
        graft.apply({save(tmp_path, {"diff": weight, "diff_b": bias}): 1.0})
        assert error(model(x), expected) < 1e-5


def test_an_alpha_spelt_otherwise_than_its_factors(flux, tmp_path):
    tensors, delta = pair(f"transformer.{T0}.attn.to.q.lora", names=("down.weight", "up.weight"))
    path = save(tmp_path, tensors | {"lora_transformer_transformer_blocks_0_attn_to_q.alpha": 1})
    assert_changes(flux, {path: 1.0}, {Q: delta / 4})


def test_a_bias_spelt_otherwise_than_its_factors(flux, tmp_path):
    (tensors, delta), bias = pair(f"{T0}.attn.processor.to_q_lora", names=("down.weight", "up.weight")), noise(128)
    assert_changes(flux, {save(tmp_path, tensors | {f"{Q}.lora_B.bias": bias}): 1.0}, {Q: delta + bias[:, None]})


def test_terms_take_no_more_memory_than_the_file(flux, tmp_path):
    tensors = merged(pair(FUSED, 384), pair("single_blocks.0.linear1", 896))
    tensors |= {
        "double_blocks.1.img_attn.qkv.lokr_w1": noise(8, 4),
        "double_blocks.1.img_attn.qkv.lokr_w2": noise(48, 32),
    }
    path = save(tmp_path, {key: value.bfloat16() for key, value in tensors.items()})
    with attach(flux) as graft:
        deltas = [delta for _, delta in adapters.resolve(path, graft.model.components).deltas()]
    storages = [tensor.untyped_storage() for delta in deltas for term in delta.terms for tensor in term.tensors]
    assert sum({each.data_ptr(): each.nbytes() for each in storages}.values()) <= path.stat().st_size


@pytest.mark.parametrize("batch_bytes", [1, 5000, 2**30])
def test_batches_and_threads_change_no_value(batch_bytes, flux, tmp_path, monkeypatch):
    monkeypatch.setattr("loragraft.files.tensors.BATCH_BYTES", batch_bytes)
    monkeypatch.setattr("loragraft.files.tensors.THREAD_BYTES", 1)
    path = save(tmp_path, merged(*map(pair, QKV)))
    with attach(flux) as graft:
        deltas, stored = list(adapters.resolve(path, graft.model.components).deltas()), load_file(path)
    assert sorted(site.name for site, _ in deltas) == sorted(QKV)
    for site, delta in deltas:
        assert torch.equal(delta.terms[0].up, stored[f"{site.name}.lora_B.weight"])
        assert torch.equal(delta.terms[0].down, stored[f"{site.name}.lora_A.weight"])


def without(tensors, ending):
    return {key: value for key, value in tensors.items() if not key.endswith(ending)}


MISFITS = {
    "it has no up": lambda: without(pair(K)[0], "B.weight") | {f"{K}.alpha": 1},
    "factors that it belongs to": lambda: {f"{K}.alpha": 1, f"{V}.dora_scale": noise(128, 1)},
    "rank mismatch": lambda: pair(K)[0] | {f"{K}.lora_B.weight": noise(128, 3)},
    "shape mismatch: it is made for [128, 256]": lambda: pair(K, cols=256)[0],
    "has 64 values, not 128": lambda: pair(K)[0] | {f"{K}.diff_b": noise(64)},
    "no such layer": lambda: pair("transformer_blocks.7.attn.to_q")[0],
    "a fused copy": lambda: pair(FUSED, 384)[0],
    "a second group": lambda: pair(Q, names=("lora_A.second.weight", "lora_B.second.weight"))[0],
    "unknown meaning": lambda: pair(K)[0] | {f"{K}.lora_A.weight_scale": 0.1},
    "does not belong": lambda: pair(K)[0] | {f"{K}.lokr_w1": noise(4, 4)},
    "stored as int8": lambda: {key: value.char() for key, value in pair(K)[0].items()},
    "is empty": lambda: pair(K, rank=0)[0],
    "pieces are missing": lambda: pair(
        "double_blocks.1.img_attn.qkv", names=("lora_down.1.weight", "lora_up.1.weight")
    )[0],
    "T-LoRA": lambda: {f"{K}.q_layer.weight": noise(4, 128), f"{K}.lambda_layer": noise(1, 4), f"{K}.alpha": 1},
    "AdaLoRA": lambda: pair(K, names=("lora_A", "lora_B"))[0] | {f"{K}.lora_E": noise(4, 1)},
    "any known adapter family": lambda: {"step": 100, "optimizer.state.0.exp_avg": noise(3)},
    "only a norm's weight": lambda: {f"{K}.weight": noise(128, 128)},
    "does not lie within": lambda: (
        pair(K)[0] | {f"{K}.bias_indices": [[0], [128]], f"{K}.bias_values": [1.0], f"{K}.bias_size": [128, 128]}
    ),
    "textual inversion": lambda: {"bundle_emb.cat.clip_l": noise(2, 8)},
}


@pytest.mark.parametrize("reason", MISFITS)
def test_a_bad_group_is_reported_whole_and_the_rest_is_hosted(reason, flux, tmp_path):
    (good, delta), bad = pair(Q, names=("lora_A.first.weight", "lora_B.first.weight")), MISFITS[reason]()
    report = assert_changes(flux, {save(tmp_path, good | bad): 1.0}, {Q: delta, K: ZERO, V: ZERO}, skipped=bad)
    assert all(reason in each.reason for each in report.skipped)
    assert len(report.skipped) == len(bad) and len(report.warnings) == 1


def test_bundled_embeddings_are_given_to_the_host(tmp_path):
    vectors = noise(2, 8)
    path = save(tmp_path, pair(Q)[0] | {"bundle_emb.cat.string_to_param.*": vectors})
    assert torch.equal(adapters.bundled_embeddings(path)["cat"]["string_to_param.*"], vectors)
    assert adapters.describe(path).embeddings == ["cat"]


@pytest.mark.parametrize(("name", "zipped"), [("a.pt", True), ("a.CKPT", False), ("a.bin", True)])
def test_pickles(name, zipped, flux, tmp_path):
    tensors, delta = pair(Q, names=KOHYA)
    tensors = {key: nn.Parameter(value.T.contiguous().T) for key, value in tensors.items()}
    content = {"state_dict": tensors | {f"{Q}.alpha": 2}, "epoch": 3, 7: "seven", (1, 2): None}
    torch.save(content, tmp_path / name, _use_new_zipfile_serialization=zipped)
    try:
        torch.load(tmp_path / name, weights_only=True)
    except pickle.UnpicklingError:  # torch 2.16 no longer reads the old format safely
        with pytest.raises(AdapterError, match="not in the zip format"):
            assert_changes(flux, {tmp_path / name: 1.0}, {})
        return
    assert_changes(flux, {tmp_path / name: 1.0}, {Q: delta / 2}, skipped=["epoch", "7", "tuple"])


@pytest.mark.parametrize("name", ["UPPER.SAFETENSORS", "猫 и кот (v2) 🎨.safetensors", "short.sft", "misnamed.pt"])
def test_any_name_and_symbolic_links(name, flux, tmp_path):
    tensors, delta = pair(Q)
    path = save(tmp_path, tensors, name)
    assert_changes(flux, {str(path): 1.0}, {Q: delta})
    if os.name == "posix":
        (tmp_path / "link.safetensors").symlink_to(path)
        assert_changes(flux, {tmp_path / "link.safetensors": 1.0}, {Q: delta})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["held.safetensors", "held.pt"])
def test_no_file_stays_open_or_mapped(name, flux, tmp_path):
    tensors, path = merged(pair(Q), pair(K)), tmp_path / name
    torch.save(tensors, path) if name.endswith(".pt") else save(tmp_path, tensors, name)
    with attach(flux) as graft:
        graft.apply({path: 1.0})
        unfinished = adapters.resolve(path, graft.model.components).deltas()
        next(unfinished)
        assert name not in Path("/proc/self/maps").read_text()
        assert path not in [each.resolve() for each in Path("/proc/self/fd").iterdir()]
