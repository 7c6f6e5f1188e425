"""Files from strangers: each bad one gets an AdapterError with its name and the cause, and changes nothing."""

import json
import os
import random
import re
import tracemalloc
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from loragraft import AdapterError, adapters
from loragraft.adapters import patterns
from tests.adapters.helpers import attach, hollow_file, noise, pair, raw_file, save
from tests.support import oracles
from tests.support.models import tiny_flux

Q, K, V = (f"transformer_blocks.0.attn.to_{part}" for part in "qkv")


def written(folder, content, name="bad.safetensors"):
    (folder / name).write_bytes(content)
    return folder / name


def lora(folder, extras=(), **metadata):
    return save(folder, pair(K)[0] | pair(Q)[0] | {f"{Q}.{role}": v for role, v in dict(extras).items()}, **metadata)


def configured(folder, **fields):
    return lora(folder, lora_adapter_metadata=json.dumps(fields))


def pickled(folder, content):
    torch.save(content, folder / "bad.pt")
    return folder / "bad.pt"


def beside(folder, text):
    (folder / "adapter_config.json").write_text(text)
    return save(folder, pair(Q)[0], "adapter_model.safetensors")


def inflating(folder):
    with zipfile.ZipFile(folder / "bad.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bad/data.pkl", bytes(1 << 20))
    return folder / "bad.pt"


def entry(shape, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, stop]}


def header_of(text):
    return len(text).to_bytes(8, "little") + text


def with_one(value, dtype=torch.float32):
    return {
        "lora_B.weight": noise(128, 4).index_put_((torch.tensor(77), torch.tensor(2)), torch.tensor(value)).to(dtype)
    }


BAD = [
    ("no such file", lambda at: at / "missing.safetensors"),
    ("a folder without", lambda at: at),
    ("cannot be read|no such file", lambda at: at / ("long" * 100)),
    ("is empty", lambda at: written(at, b"")),
    ("cut short", lambda at: written(at, lora(at).read_bytes()[:5])),
    ("cut short", lambda at: written(at, lora(at).read_bytes()[:100])),
    ("cut short", lambda at: written(at, lora(at).read_bytes()[:-1])),
    ("HTML page", lambda at: written(at, b"\n<!DOCTYPE html><title>Log in</title>")),
    ("Git LFS pointer", lambda at: written(at, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n")),
    ("not a safetensors file", lambda at: written(at, b"\x89PNG\r\n\x1a\n" + bytes(100))),
    ("cut short", lambda at: written(at, (1 << 42).to_bytes(8, "little") + b"{}")),
    ("claims 4,398,046,511", lambda at: raw_file(at, {f"{Q}.diff": entry([1 << 20, 1 << 20], 1 << 42)})),
    ("claims the shape", lambda at: raw_file(at, {f"{Q}.diff": entry([1 << 20, 1 << 20], 4)}, bytes(4))),
    ("impossible shape", lambda at: raw_file(at, {f"{Q}.diff": entry([-1, -1], 4)}, bytes(4))),
    ("overlap", lambda at: raw_file(at, {"a.diff": entry([1], 4), "b.diff": entry([1], 4)}, bytes(4))),
    ("malformed", lambda at: raw_file(at, {"a.diff": [1]})),
    ("not valid JSON", lambda at: written(at, header_of(b'{"a":' + b"[" * 100_000))),
    ("too many entries", lambda at: written(at, header_of(b'{"a":[' + b"[]," * 2_000_000 + b"0]}"))),
    ("50,001 keys", lambda at: raw_file(at, dict.fromkeys(map(str, range(50_001)), 0))),
    ("characters; the limit", lambda at: raw_file(at, {"a." * 5000: entry([], 4)}, bytes(4))),
    ("no tensors", lambda at: raw_file(at, {})),
    ("whole checkpoint", lambda at: save(at, tiny_flux(None).state_dict())),
    (
        "converted for Nunchaku",
        lambda at: save(at, pair("transformer_blocks.0.qkv_proj", names=("lora_down", "lora_up"))[0]),
    ),
    ("PEFT's BOFT", lambda at: save(at, {f"{Q}.boft_R": noise(1, 4, 32, 32), f"{Q}.boft_s": noise(128, 1)})),
    ("PEFT's VERA", lambda at: beside(at, '{"peft_type": "VERA"}')),
    ("Activated LoRA", lambda at: beside(at, '{"alora_invocation_tokens": [1]}')),
    ("adapter_config.json is not valid JSON", lambda at: beside(at, '{"r": 4')),
    ("lora_B.weight' holds NaN", lambda at: lora(at, with_one(float("nan")))),
    ("lora_B.weight' holds NaN", lambda at: lora(at, with_one(float("nan"), torch.bfloat16))),
    ("lora_B.weight' holds NaN", lambda at: lora(at, with_one(float("nan"), torch.float8_e4m3fn))),
    ("lora_B.weight' holds NaN or infinity", lambda at: lora(at, with_one(-float("inf"), torch.float16))),
    ("lora_B.weight' holds 1e\\+30", lambda at: lora(at, with_one(1e30))),
    ("alpha' holds NaN or infinity", lambda at: lora(at, {"alpha": float("inf")})),
    ("alpha' holds 1e\\+10", lambda at: lora(at, {"alpha": 9999999999.0})),
    ("an alpha is one number", lambda at: lora(at, {"alpha": [1.0, 2.0]})),
    ("made for \\[16777216, 16777216\\]", lambda at: hollow_file(at, {f"{Q}.lokr_w{n}": (4096, 4096) for n in (1, 2)})),
    (
        "made for \\[128, 100000000\\]",
        lambda at: hollow_file(at, {"img_in.lora_A": (1, 10**8), "img_in.lora_B": (128, 1)}),
    ),
    ("64 times as large", lambda at: hollow_file(at, {f"{Q}.lora_A": (10**7, 128), f"{Q}.lora_B": (128, 10**7)})),
    ("not valid JSON", lambda at: lora(at, lora_adapter_metadata="{")),
    ("not a finite number", lambda at: configured(at, lora_alpha="16")),
    ("not a finite number", lambda at: configured(at, lora_alpha=10**400)),
    ("neither true nor false", lambda at: configured(at, lora_alpha=2, use_rslora="no")),
    ("not a mapping", lambda at: configured(at, alpha_pattern=["to_q"])),
    ("is not valid", lambda at: configured(at, alpha_pattern={"to_q)(": 1})),
    *(
        ("too long to match", lambda at, slow=slow: configured(at, alpha_pattern={slow: 1}))
        for slow in (
            "(.*)*x",
            r"(\w|.)+x",
            "(.?){30}x",
            "((a{99}){99}){99}",
            "a{999999999}",
            "(?x)(.*) *x",
        )
    ),
    ("pickles are read only as", lambda at: written(at, pickled(at, pair(Q)[0]).read_bytes())),
    ("cut short or damaged", lambda at: written(at, pickled(at, pair(Q)[0]).read_bytes()[:-50], "cut.pt")),
    ("not named tensors", lambda at: pickled(at, [noise(2)])),
    ("claims 4,000,000,000,000 bytes", lambda at: pickled(at, {f"{Q}.diff": noise(1, 1).expand(10**6, 10**6)})),
    ("has no values", lambda at: pickled(at, {k: v.to("meta") for k, v in pair(Q, rank=1)[0].items()})),
    ("unpacks to more", inflating),
]


@pytest.mark.parametrize(("cause", "make"), BAD)
@torch.no_grad()
def test_refused_by_name_and_the_last_request_stands(cause, make, flux, tmp_path):
    good, path, x = save(tmp_path, pair(K)[0], "good.safetensors"), make(tmp_path), noise(2, 128)
    with attach(flux) as graft:
        graft.apply({good: 1.0})
        before = flux.get_submodule(K)(x)
        tracemalloc.start()
        try:
            with pytest.raises(AdapterError, match=f"{re.escape(path.name)}.*({cause})"):
                graft.apply({path: 1.0})
            assert tracemalloc.get_traced_memory()[1] < 32 << 20
        finally:
            tracemalloc.stop()
        assert torch.equal(flux.get_submodule(K)(x), before)


def test_a_pickle_never_runs_its_code(flux, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with attach(flux) as graft, pytest.raises(AdapterError, match=r"bad\.pt.*would run code"):
        graft.apply({pickled(tmp_path, pair(Q)[0] | {"trap": Trap()}): 1.0})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("step", [".*", ".?"])
def test_a_match_that_would_never_end_is_interrupted(step, flux, tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    path = configured(tmp_path, alpha_pattern={step * 30 + r"(.)\1\1\1": 1})
    with attach(flux) as graft, pytest.raises(AdapterError, match="takes too long to match"):
        graft.apply({path: 1.0})


@pytest.mark.parametrize(
    ("listed", "tail"), [({}, bytes(8)), ({"__metadata__": {"epoch": 1}}, b""), ({"odd": entry([0], 0, "NEW")}, b"")]
)
def test_a_flaw_that_leaves_the_tensors_whole_is_no_refusal(listed, tail, tmp_path):
    path = raw_file(tmp_path, {f"{Q}.diff": entry([1], 4), **listed}, bytes(4) + tail)
    assert adapters.describe(path).families == {"diff": 1}


def test_many_slow_patterns_share_one_budget(flux, tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.02)
    path = configured(tmp_path, alpha_pattern={f".*.*.*{n}x": 1 for n in range(5000)})
    with attach(flux) as graft, pytest.raises(AdapterError, match="patterns take more than"):
        graft.apply({path: 1.0})


@pytest.mark.skipif(os.name == "nt", reason="Windows replaces no file that is being read")
def test_a_file_replaced_in_mid_read_is_not_mixed_with_its_successor(flux, tmp_path, monkeypatch):
    monkeypatch.setattr("loragraft.files.tensors.BATCH_BYTES", 1)
    tensors = pair(K)[0] | pair(Q)[0] | pair(V)[0]  # the second is read while the first is given out
    with attach(flux) as graft:
        deltas = adapters.resolve(save(tmp_path, tensors), graft.model.components).deltas()
    next(deltas)
    save(tmp_path, tensors | {f"{Q}.alpha": 1.0})
    with pytest.raises(AdapterError, match="changed while"):
        list(deltas)


def test_a_fault_on_a_reading_thread_is_the_same_refusal(flux, tmp_path, monkeypatch):
    monkeypatch.setattr("loragraft.files.tensors.THREAD_BYTES", 1)
    with attach(flux) as graft:
        adapter = adapters.resolve(path := lora(tmp_path), graft.model.components)
    path.unlink()
    with pytest.raises(AdapterError, match=f"{path.name}.*cannot be read"):
        next(adapter.deltas())


def test_patterns_agree_with_pefts():
    from peft.utils.other import get_pattern_key

    rng = random.Random(0)
    words = ["blocks", "0", "10", "attn", "to_q", "to_out", "net"]
    pieces = [*words, *words, r"\d+", ".*", "(0|10)", "to_[qk]", "(net)?"]
    for _ in range(500):
        listed = [
            rng.choice(["", "^"]) + rng.choice([".", r"\."]).join(rng.sample(pieces, rng.randint(1, 2)))
            for _ in range(6)
        ]
        name = ".".join(rng.choices(words, k=3))
        assert (patterns.ModulePatterns(listed, patterns.MatchBudget()).first_match(name) or name) == get_pattern_key(
            listed, name
        )


def hosted_or_refused(graft, path, keys=None):
    """Nothing but AdapterError may escape, and what is hosted is finite."""
    try:
        foreseen, report = graft.inspect(path), graft.apply({path: 1.0})
    except AdapterError as refusal:
        assert path.name in str(refusal)
        return False
    assert {each.key for each in foreseen.skipped} <= {each.key for each in report.skipped} <= set(
        keys or ()
    ) or not keys
    return True


@torch.no_grad()
def test_fuzzed_keys_and_shapes(flux, tmp_path):
    twin, rng = oracles.float_twin(flux, [Q]), random.Random(0)
    files = [
        oracles.write(family, tmp_path, twin, key=str).path
        for family in (*oracles.ONE_OF_EACH, "lokr-both", "peft-ia3")
    ]
    samples = [load_file(adapters.files_of(path)[0]) for path in files]
    roles = sorted({key.partition("to_q.")[2] for sample in samples for key in sample})
    roles += ["lora_mid.weight", "hada_t1", "lokr_t2", "bm.weight", "scale", "scalar", "bias", "oft_diag", "rescale"]
    roles += ["set_weight", "magnitude", "lora_up.0.weight", "oft_blocks.0", "base_layer.bias", "lora_up.².weight", ""]
    modules = [
        Q,
        Q,
        Q,
        "img_in",
        "final_layer.adaLN_modulation.1",
        "double_blocks.0.img_attn.qkv",
        Q[:-4] + "norm_q",
        "",
        ".",
    ]
    hosted = 0
    with attach(flux) as graft:
        for round_ in range(int(os.environ.get("FUZZ_ROUNDS", 250))):
            module = rng.choice(modules)
            tensors = {key.replace(Q, module): value for key, value in rng.choice(samples).items()}
            for _ in range(rng.randint(1, 2)):
                shape = rng.choices([1, 1, 2, 4, 4, 16, 32, 128, 128, 384], k=rng.randint(0, 2)) + [1] * rng.choice(
                    [0, 0, 2]
                )
                key = rng.choice([*tensors, f"{module}.{rng.choice(roles)}", f"{module}.{rng.choice(roles)}"])
                old = tensors.pop(key, noise(1))
                if rng.random() < 0.8:
                    tensors[key] = rng.choice([noise(*shape), noise(*shape), old.flatten(), old[None], old * 0])
            hosted += hosted_or_refused(graft, save(tmp_path, tensors, f"{round_}.safetensors"), tensors)
            assert flux.get_submodule(Q)(noise(1, 128)).isfinite().all()
    assert hosted > 10


def test_fuzzed_metadata(flux, tmp_path):
    rng = random.Random(0)
    fields = ["r", "lora_alpha", "alpha", "alpha_pattern", "rank_pattern", "use_rslora", "peft_type", "coft", "eps"]
    fields += [
        "num_cayley_neumann_terms",
        "use_cayley_neumann",
        "init_lora_weights",
        "modules_to_save",
        "feedforward_modules",
    ]
    values = [None, True, 0, -1, 3, 1e-320, 1e308, float("nan"), 10**30, "", "LORA", "pissa", "\ud800", [], [[]], {}]
    tensors = pair(Q)[0] | {f"{K}.lokr_w1": noise(4, 4), f"{K}.lokr_w2": noise(32, 32)}
    tensors |= {"proj_out.oft_R.weight": noise(1, 6), Q[:-1] + "v.ia3_l": noise(1, 128, 1, 1)}
    hosted = 0
    with attach(flux) as graft:
        for round_ in range(int(os.environ.get("FUZZ_ROUNDS", 100))):
            pattern = "".join(
                rng.choices([*"().*+?[]{}|^$\\1,", "to_q", r"\d", "(?", "{9999999999}"], k=rng.randint(0, 6))
            )
            choices = [*values, *[{pattern: rng.choice(values)}] * 8]
            config = {rng.choice(["", "transformer."]) + name: rng.choice(choices) for name in rng.sample(fields, 3)}
            path = save(tmp_path, tensors, f"{round_}.safetensors", lora_adapter_metadata=json.dumps(config))
            hosted += hosted_or_refused(graft, path)
    assert hosted > 10


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_fuzzed_bytes(suffix, flux, tmp_path):
    rng, hosted = random.Random(0), 0
    sound = (lora(tmp_path) if suffix != ".pt" else pickled(tmp_path, pair(Q)[0])).read_bytes()
    with attach(flux) as graft:
        for round_ in range(int(os.environ.get("FUZZ_ROUNDS", 80))):
            damaged = bytearray(sound)
            damaged[rng.randrange(600)] = rng.choice([rng.randrange(256), *b'0123456789"[]-.'])
            hosted += hosted_or_refused(graft, written(tmp_path, damaged, f"{round_}{suffix}"))
    assert hosted > 0
