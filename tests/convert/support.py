"""Files in kohya's names for the small FLUX, built by hand, and a way to see what a file does."""

import torch
from safetensors.torch import save_file

import loragraft
from tests.support.models import changes

QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
FUSED = {
    "double_blocks.0.img_attn.qkv": [f"transformer_blocks.0.{leaf}" for leaf in QKV],
    "double_blocks.1.img_mlp.2": ["transformer_blocks.1.ff.net.2"],
    "single_blocks.1.linear1": [f"single_transformer_blocks.1.{leaf}" for leaf in (*QKV, "proj_mlp")],
}


def write_kohya_flux(path, model, rank=8, dtype=torch.float32, **metadata):
    """A LoRA whose ranks fall off in strength. Returns the dense change by diffusers' module path."""
    generator, tensors, deltas = torch.Generator().manual_seed(5), {}, {}
    for name, parts in FUSED.items():
        layers = [model.get_submodule(part) for part in parts]
        heights = [layer.out_features for layer in layers]
        up = (torch.randn(sum(heights), rank, generator=generator) * 0.8 ** torch.arange(rank) / 10).to(dtype)
        down = (torch.randn(rank, layers[0].in_features, generator=generator) / 10).to(dtype)
        stem = "lora_unet_" + name.replace(".", "_")
        tensors |= {f"{stem}.lora_up.weight": up, f"{stem}.lora_down.weight": down, f"{stem}.alpha": torch.tensor(2.0)}
        deltas |= zip(parts, (up.float() @ down.float() * 2 / rank).split(heights), strict=True)
    save_file(tensors, path, metadata)
    return deltas


def effect(model, path, names):
    """What the file adds to each named linear. All of it must be used."""
    graft, reports = loragraft.attach(model, loragraft.Settings(mode="exact", capture=False)), []
    found = changes(model, names, lambda: reports.append(graft.apply({path: 1})))
    graft.detach()
    assert not reports[0].skipped and not reports[0].warnings
    return found
