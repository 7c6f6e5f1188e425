"""Small adapter files, each returned with its dense change per module path."""

import torch
from safetensors.torch import save_file


def _noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(*shape, generator=generator)


def _shapes(model, names):
    modules = dict(model.named_modules())
    return {name: (modules[name].out_features, modules[name].in_features) for name in names}


def linears(model, containing=""):
    return [name for name, module in model.named_modules() if hasattr(module, "in_features") and containing in name]


def write_lora(path, model, names, rank=4, seed=0, size=0.02):
    noise, tensors, deltas = _noise(seed), {}, {}
    for name, (rows, cols) in _shapes(model, names).items():
        up, down = noise(rows, rank) * size, noise(rank, cols) / cols**0.5
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        deltas[name] = up @ down
    save_file(tensors, path)
    return deltas


def write_lokr(path, model, names, factor=4, seed=0, size=0.02):
    noise, tensors, deltas = _noise(seed), {}, {}
    for name, (rows, cols) in _shapes(model, names).items():
        w1, w2 = noise(factor, factor), noise(rows // factor, cols // factor) * size / cols**0.5
        key = "lycoris_" + name.replace(".", "_")
        tensors |= {f"{key}.lokr_w1": w1, f"{key}.lokr_w2": w2}
        deltas[name] = torch.kron(w1, w2)
    save_file(tensors, path)
    return deltas
