"""LayerIndex, splits and swaps agree with diffusers' checkpoint converters, on random deltas."""

import functools

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from torch import nn

from loragraft import adapters
from tests.adapters import originals
from tests.adapters.helpers import assert_changes, attach, noise, pair, save
from tests.support import oracles
from tests.support.models import error

T0, S0 = "transformer_blocks.0", "single_transformer_blocks.0"
MINIMAX = {"num_attention_heads": 2, "attention_head_dim": 128}


def _unet(attention, **config):
    kinds = ["CrossAttn" * attends for attends in attention]
    config |= {
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        "block_out_channels": [32] * len(kinds),
        "layers_per_block": 2,
    }

    def convert(keys):
        return converters.convert_ldm_unet_checkpoint(
            {f"model.diffusion_model.{k}": v for k, v in keys.items()}, config
        )

    return functools.partial(originals.unet, attention), convert, "UNet2DConditionModel", config


def _converter(name):
    return getattr(converters, f"convert_{name}_to_diffusers")


def _checkpoint(name):
    return _converter(f"{name}_transformer_checkpoint")


def _sd3(keys):
    return {k: v for k, v in _checkpoint("sd3")(keys | {"pos_embed": None}).items() if v is not None}


# the original's keys, its converter, diffusers' class, a config that has those layers
CASES = {
    "sd15": _unet((1, 1, 1, 0), addition_embed_type=None),
    "sdxl": _unet(
        (0, 1, 1), addition_embed_type="text_time", addition_time_embed_dim=8, projection_class_embeddings_input_dim=8
    ),
    "flux1": (
        originals.flux1,
        _checkpoint("flux"),
        "FluxTransformer2DModel",
        {"guidance_embeds": True, "num_layers": 2, "num_single_layers": 2},
    ),
    "chroma": (
        originals.chroma,
        _checkpoint("chroma"),
        "ChromaTransformer2DModel",
        {"num_layers": 2, "num_single_layers": 2},
    ),
    "flux2": (
        originals.flux2,
        _checkpoint("flux2"),
        "Flux2Transformer2DModel",
        {"num_layers": 2, "num_single_layers": 2},
    ),
    "flux3": (
        originals.flux3,
        _checkpoint("flux3"),
        "Flux3Transformer2DModel",
        {"num_layers": 2, "num_single_layers": 2},
    ),
    "sd3": (
        originals.sd3,
        _sd3,
        "SD3Transformer2DModel",
        {"num_layers": 2, "dual_attention_layers": (0,), "qk_norm": "rms_norm"},
    ),
    "qwen21": (originals.qwen21, _checkpoint("qwen_image21"), "QwenImage21Transformer2DModel", {"num_layers": 1}),
    "z-image": (originals.z_image, _checkpoint("z_image"), "ZImageTransformer2DModel", {"n_layers": 4}),
    "lumina2": (originals.lumina2, _converter("lumina2"), "Lumina2Transformer2DModel", {"num_layers": 4}),
    "wan": (
        originals.wan,
        _converter("wan_transformer"),
        "WanTransformer3DModel",
        {"num_layers": 2, "image_dim": 8, "added_kv_proj_dim": 8},
    ),
    "krea2": (originals.krea2, _checkpoint("krea2"), "Krea2Transformer2DModel", {"num_layers": 2}),
    "anima": (originals.anima, _checkpoint("cosmos"), "CosmosTransformer3DModel", {"num_layers": 2}),
    "minimax": (
        originals.minimax,
        functools.partial(_checkpoint("minimax_h3"), config=MINIMAX),
        "MiniMaxH3Transformer3DModel",
        {"num_layers": 2},
    ),
}


def model_of(state):
    """A module with the names and shapes of a state dict."""
    root = nn.Module()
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


def assert_resolves_to(path, expected):
    """The file's deltas, on a model shaped like `expected`, are exactly `expected`."""
    with attach(model := model_of(expected)) as graft:
        adapter, found = adapters.resolve(path, graft.model.components), {}
        for site, delta in adapter.deltas():
            key = site.name if site.name in model.state_dict() else f"{site.name}.weight"
            found[key] = sum(term.dense() for term in delta.terms).reshape(site.shape)
            found |= {} if delta.bias is None else {f"{site.name}.bias": delta.bias}
    assert adapter.skipped == []
    assert found.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(found[key], expected[key])] == []


@pytest.mark.parametrize("name", CASES)
def test_original_names_on_a_diffusers_model(name, tmp_path):
    keys, convert, class_name, config = CASES[name]
    original = {key: noise(*shape) for key, shape in keys().items()}
    converted = convert(dict(original))
    assert sum(map(torch.numel, converted.values())) == sum(map(torch.numel, original.values()))
    with torch.device("meta"):
        assert set(converted) - set(getattr(diffusers, class_name)(**config).state_dict()) == set()
    for spell in ("diffusion_model.{}".format, lambda module: "lora_unet_" + module.replace(".", "_")):
        assert_resolves_to(save(tmp_path, as_diffs(original, spell)), converted)


# The others' converters fix a height, which their thin layers here do not show.
@pytest.mark.parametrize(
    "name", ["sd15", "sdxl", "flux2", "flux3", "sd3", "qwen21", "z-image", "wan", "krea2", "anima", "minimax"]
)
def test_diffusers_names_on_a_model_with_the_original_ones(name, tmp_path):
    keys, convert, *_ = CASES[name]
    original = {key: noise(*shape) for key, shape in keys().items()}
    assert_resolves_to(save(tmp_path, as_diffs(convert(dict(original)), "transformer.{}".format)), original)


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
    expected = _checkpoint("minimax_h3")({f"{fused}.weight": delta}, MINIMAX, qkv_layout="interleaved")
    model = model_of(expected | {f"{T0}.adaln_proj.linear.weight": delta})
    assert_changes(model, {save(tmp_path, tensors): 1}, {k.removesuffix(".weight"): v for k, v in expected.items()})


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
