"""Adapter files and checks shared by the Nunchaku tests."""

import copy

import torch
from safetensors.torch import save_file

import loragraft
from tests.nunchaku import flavours


def attach(model, checkpoint=None, **settings):
    return loragraft.attach(model, loragraft.Settings(**{"capture": False} | settings), checkpoint=checkpoint)


def holding(**layers):
    return torch.nn.ModuleDict(layers)


def linear(columns, rows, bias=True, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return torch.nn.Linear(columns, rows, bias=bias).requires_grad_(False)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def write(path, tensors):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
    return path


def pair(name, up, down):
    return {f"{name}.lora_B.weight": up, f"{name}.lora_A.weight": down}


def lora(source, names=None, rank=4, seed=0):
    """Tensors of a LoRA about as large as the weights, on a float model's block linears, and the changes it means."""
    tensors, changes = {}, {}
    for index, (name, layer) in enumerate(flavours.block_linears(source).items()):
        if names is None or name in names:
            rows, columns = layer.weight.shape
            up, down = noise(rows, rank, seed=seed + 2 * index), noise(rank, columns, seed=seed + 2 * index + 1)
            up, down = up / (4 * rank) ** 0.5, down / columns**0.5
            tensors |= pair(name, up, down)
            changes[f"{name}.weight"] = up @ down
    return tensors, changes


def merged(source, changes, strength=1.0):
    model = copy.deepcopy(source)
    for name, change in changes.items():
        model.get_parameter(name).add_(change, alpha=strength)
    return model


def state(model):
    """Every parameter's bytes, read past `state_dict`, which hides a fold, and every attribute and hook."""
    tensors = dict(model.named_parameters())
    engines = [module.m for module in model.modules() if hasattr(module, "m")]
    for engine in engines:
        tensors |= engine.tensors()
    values = {k: (t.shape, t.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()) for k, t in tensors.items()}
    modules = {
        name: (sorted(vars(module)), getattr(module, "rank", None), len(module._state_dict_hooks))
        for name, module in model.named_modules()
    }
    return values, modules, [engine.scales() for engine in engines]


def dora(name, weight, axis, seed=0):
    """A LyCORIS DoRA, and the weight that it stands for."""
    rows, columns = weight.shape
    up, down = noise(rows, 4, seed=seed) * 0.1, noise(4, columns, seed=seed + 1) * 0.05
    norms = (weight + up @ down).norm(dim=1 - axis, keepdim=True)
    magnitude = norms * (1 + 0.15 * noise(*norms.shape, seed=seed + 2))
    key = "lycoris_" + name.replace(".", "_")
    tensors = {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down, f"{key}.dora_scale": magnitude}
    return tensors, (weight + up @ down) * magnitude / norms


def lokr(source, names=None, factor=4, size=0.5):
    """Tensors of a full-rank LoKr on a float model's block linears, and the changes it means."""
    tensors, changes = {}, {}
    for index, (name, layer) in enumerate(flavours.block_linears(source).items()):
        if names is None or name in names:
            rows, columns = layer.weight.shape
            w1, w2 = noise(factor, factor, seed=2 * index), noise(rows // factor, columns // factor, seed=2 * index + 1)
            key, w1 = "lycoris_" + name.replace(".", "_"), w1 * size / columns**0.5
            tensors |= {f"{key}.lokr_w1": w1, f"{key}.lokr_w2": w2}
            changes[f"{name}.weight"] = torch.kron(w1, w2)
    return tensors, changes
