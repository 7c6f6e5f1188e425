"""LayerIndex, splits and swaps agree with diffusers' checkpoint converters, on random deltas."""

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from torch import nn

from loragraft import adapters
from tests.adapters.converted import CASES, MINIMAX, checkpoint
from tests.adapters.helpers import assert_changes, attach, noise, pair, save
from tests.support import oracles
from tests.support.models import error

T0, S0 = "transformer_blocks.0", "single_transformer_blocks.0"


def model_of(state, class_name="Module"):
    """A module with the names and shapes of a state dict."""
    root = type(class_name, (nn.Module,), {})()
    for key, value in state.items():
        *path, leaf = key.split(".")
        holder = root
        for depth, name in enumerate(path, 1):
            if name not in holder._modules:
                weight = state.get(".".join([*path[:depth], "weight"]), torch.zeros(0))
                holder.add_module(name, oracles.linear(weight) if weight.ndim == 2 else nn.Module())
            holder = holder._modules[name]
        setattr(holder, leaf, nn.Parameter(torch.zeros_like(value)))
    return root


def as_diffs(state, spell):
    roles = {"weight": "diff", "scale": "diff", "bias": "diff_b"}
    keys = {key: key.rpartition(".") for key in state}
    return {
        f"{spell(module)}.{roles[leaf]}" if leaf in roles else f"{spell(key)}.diff": state[key]
        for key, (module, _, leaf) in keys.items()
    }


def assert_resolves_to(path, expected, class_name):
    """The file's deltas, on a model shaped like `expected`, are exactly `expected`."""
    with attach(model_of(expected, class_name)) as graft:
        adapter, found = adapters.resolve(path, graft.model.components), {}
        for site, delta in adapter.deltas():
            key = site.name if site.name in expected else f"{site.name}.weight"
            found[key] = sum(term.dense() for term in delta.terms).reshape(site.shape)
            found |= {} if delta.bias is None else {f"{site.name}.bias": delta.bias}
    assert adapter.skipped == []
    assert found.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(found[key], expected[key])] == []


@pytest.mark.parametrize("name", CASES)
def test_original_names_on_a_diffusers_model(name, tmp_path):
    keys, convert, class_name, _ = CASES[name]
    original = {key: noise(*shape) for key, shape in keys().items()}
    converted = convert(dict(original))
    assert sum(map(torch.numel, converted.values())) == sum(map(torch.numel, original.values()))
    for spell in ("diffusion_model.{}".format, lambda module: "lora_unet_" + module.replace(".", "_")):
        assert_resolves_to(save(tmp_path, as_diffs(original, spell)), converted, class_name)


# The others' converters fix a height, which their thin layers here do not show.
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("flux1", "chroma", "lumina2", "hunyuan-video")]
)
def test_diffusers_names_on_a_model_with_the_original_ones(name, tmp_path):
    keys, convert, class_name, _ = CASES[name]
    original = {key: noise(*shape) for key, shape in keys().items()}
    assert_resolves_to(save(tmp_path, as_diffs(convert(dict(original)), "transformer.{}".format)), original, class_name)


def test_ideogram_agrees_with_diffusers_lora_converter(tmp_path):
    from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_ideogram4_lora_to_diffusers as convert

    tensors = (
        pair("diffusion_model.layers.0.attention.qkv", 24, 8)[0] | pair("diffusion_model.layers.0.attention.o", 8, 8)[0]
    )
    converted = {key.removeprefix("transformer."): value for key, value in convert(dict(tensors)).items()}
    names = [key.removesuffix(".lora_A.weight") for key in converted if "lora_A" in key]
    expected = {name: converted[f"{name}.lora_B.weight"] @ converted[f"{name}.lora_A.weight"] for name in names}
    model = oracles.tree({name: nn.Linear(8, 8) for name in (*names, "llm_cond_proj")})
    assert len(assert_changes(model, {save(tmp_path, tensors): 1}, expected).layers) == 4


def test_diffsynth_interleaves_minimax_heads(tmp_path):
    fused = "blocks.0.attn.qkv_proj"
    tensors, delta = pair(fused, 3 * 256, 8, names=("lora_A.default.weight", "lora_B.default.weight"))
    expected = checkpoint("minimax_h3", config=MINIMAX, qkv_layout="interleaved")({f"{fused}.weight": delta})
    model = model_of(expected | {f"{T0}.adaln_proj.linear.weight": delta})
    assert_changes(model, {save(tmp_path, tensors): 1}, {k.removesuffix(".weight"): v for k, v in expected.items()})
    stacked = torch.cat([expected[f"{T0}.attn.to_{part}.weight"] for part in "qkv"])
    comfyuis = model_of({f"{fused}.weight": delta}, "MiniMaxH3Model")
    assert_changes(comfyuis, {save(tmp_path, tensors): 1}, {fused: stacked})


FUSED = {
    "double_blocks.0.img_attn.qkv": [f"{T0}.attn.to_{part}" for part in "qkv"],
    "single_blocks.0.linear1": [*(f"{S0}.attn.to_{part}" for part in "qkv"), f"{S0}.proj_mlp"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
}


def as_original(parts):
    """Weights, biases or outputs of diffusers' layers, rows first, as the original layer has them."""
    return converters.swap_scale_shift(parts[0], dim=0) if len(parts) == 1 else torch.cat(parts)


@torch.no_grad()
def outputs(model, names, x):
    return [model.get_submodule(name)(x).T for name in names]


def fused_twin(twin):
    layers = {name: [twin.get_submodule(part) for part in parts] for name, parts in FUSED.items()}
    return oracles.tree(
        {
            name: oracles.linear(as_original([p.weight for p in parts]), as_original([p.bias for p in parts]))
            for name, parts in layers.items()
        }
    )


EVERY_KIND = [*oracles.ONE_OF_EACH, "lokr-both", "dora-loha-input", "oft-rescaled", "peft-dora", "peft-ia3"]


@pytest.mark.parametrize("family", EVERY_KIND)
def test_fused_and_swapped_in_the_file(family, flux, tmp_path):
    twin = fused_twin(oracles.float_twin(flux, [part for parts in FUSED.values() for part in parts]))
    options = {"lora_dim": 16} if family == "boft" else {}  # 896 rows have no smaller butterfly
    oracle = oracles.write(family, tmp_path, twin, key=lambda name: "lora_unet_" + name.replace(".", "_"), **options)
    x = noise(5, 128)
    before = {name: as_original(outputs(flux, parts, x)) for name, parts in FUSED.items()}
    with attach(flux) as graft:
        assert len(graft.inspect(oracle.path).layers) == 8
        assert graft.apply({oracle.path: 0.6}).skipped == []
        for name, parts in FUSED.items():
            change = as_original(outputs(flux, parts, x)) - before[name]
            assert error(change.T, 0.6 * oracle.change(name, x)) < 1e-3, name


@pytest.mark.parametrize("family", EVERY_KIND)
def test_fused_and_swapped_in_the_model(family, flux, tmp_path):
    twin = oracles.float_twin(flux, [part for parts in FUSED.values() for part in parts])
    oracle, model, x = oracles.write(family, tmp_path, twin), fused_twin(twin), noise(5, 128)
    before = outputs(model, FUSED, x)
    with attach(model) as graft:
        assert len(graft.inspect(oracle.path).layers) == 3
        assert graft.apply({oracle.path: 0.6}).skipped == []
        for (name, parts), was, now in zip(FUSED.items(), before, outputs(model, FUSED, x), strict=True):
            assert error(now - was, 0.6 * as_original([oracle.change(part, x).T for part in parts])) < 1e-3, name
