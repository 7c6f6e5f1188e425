"""Adapter files written by lycoris-lora and PEFT, with those libraries' own forwards as the truth.

    oracle = write("loha", tmp_path, float_twin(model, names))
    graft.apply({oracle.path: 0.6})
    model.get_submodule(name)(x) - base_output  ==  0.6 * oracle.change(name, x)

Every family is linear in its strength, so the libraries are only ever run at strength 1.
"""

import copy
import logging
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

os.environ.setdefault("LYCORIS_KERNEL_BACKEND", "torch")

# name: (LyCORIS' module class, its options)
LYCORIS = {
    "locon": ("LoConModule", {}),
    "locon-tucker": ("LoConModule", {"use_tucker": True}),
    "locon-rs": ("LoConModule", {"rs_lora": True}),
    "locon-scalar": ("LoConModule", {"use_scalar": True}),
    "loha": ("LohaModule", {}),
    "loha-tucker": ("LohaModule", {"use_tucker": True}),
    "lokr": ("LokrModule", {"factor": 4}),
    "lokr-whole": ("LokrModule", {"factor": 4, "full_matrix": True}),
    "lokr-both": ("LokrModule", {"factor": 8, "decompose_both": True, "lora_dim": 2, "alpha": 1}),
    "lokr-tucker": ("LokrModule", {"factor": 4, "use_tucker": True}),
    "lokr-unbalanced": ("LokrModule", {"factor": 4, "unbalanced_factorization": True}),
    "dora": ("LoConModule", {"weight_decompose": True, "wd_on_out": True}),
    "dora-input": ("LoConModule", {"weight_decompose": True, "wd_on_out": False}),
    "dora-loha": ("LohaModule", {"weight_decompose": True, "wd_on_out": True}),
    "dora-loha-input": ("LohaModule", {"weight_decompose": True, "wd_on_out": False}),
    "dora-lokr": ("LokrModule", {"factor": 4, "weight_decompose": True, "wd_on_out": True}),
    "dora-lokr-input": ("LokrModule", {"factor": 4, "weight_decompose": True, "wd_on_out": False}),
    "oft": ("DiagOFTModule", {"lora_dim": 8}),
    "oft-bounded": ("DiagOFTModule", {"lora_dim": 8, "constraint": 1e-3}),
    "oft-rescaled": ("DiagOFTModule", {"lora_dim": 8, "rescaled": True}),
    "boft": ("ButterflyOFTModule", {"lora_dim": 8}),
    "boft-bounded-rescaled": ("ButterflyOFTModule", {"lora_dim": 8, "constraint": 1e-3, "rescaled": True}),
    "glora": ("GLoRAModule", {}),
    "ia3": ("IA3Module", {}),
    "ia3-input": ("IA3Module", {"train_on_input": True}),
    "full": ("FullModule", {}),
}
_LORA = {"r": 4, "lora_alpha": 6}
# name: (PEFT's config class, its options)
PEFT = {
    "peft-lora": ("LoraConfig", _LORA),
    "peft-rslora": ("LoraConfig", _LORA | {"use_rslora": True}),
    "peft-lora-bias": ("LoraConfig", _LORA | {"lora_bias": True}),
    "peft-dora": ("LoraConfig", _LORA | {"use_dora": True}),
    "peft-loha": ("LoHaConfig", {"r": 4, "alpha": 6}),
    "peft-lokr": ("LoKrConfig", {"r": 2, "alpha": 3, "decompose_factor": 4}),
    "peft-lokr-whole": ("LoKrConfig", {"r": 512, "alpha": 256, "decompose_factor": 4}),
    "peft-oft": ("OFTConfig", {"oft_block_size": 8}),
    "peft-oft-cayley": ("OFTConfig", {"oft_block_size": 8, "use_cayley_neumann": False}),
    "peft-oft-shared": ("OFTConfig", {"oft_block_size": 8, "block_share": True}),
    "peft-ia3": ("IA3Config", {"feedforward_modules": []}),
    "peft-ia3-input": ("IA3Config", {"feedforward_modules": "all"}),
}
FAMILIES = (*LYCORIS, *PEFT)
ONE_OF_EACH = (
    *("locon", "loha", "lokr", "lokr-whole", "dora", "dora-input", "dora-lokr", "oft", "boft", "glora"),
    *("ia3", "ia3-input", "full", "peft-lora-bias", "peft-oft"),
)


@dataclass
class Oracle:
    path: Path
    base: nn.Module
    adapted: nn.Module

    @torch.no_grad()
    def change(self, name, x):
        """What the adapter adds to the named layer's output, at strength 1."""
        x = x.float() if x.is_floating_point() else x
        return self.adapted.get_submodule(name)(x) - self.base.get_submodule(name)(x)


def tree(layers):
    """A module that holds each layer at its dotted path."""
    root = nn.Module()
    for name, layer in layers.items():
        *parents, leaf = name.split(".")
        holder = root
        for part in parents:
            if part not in holder._modules:
                holder.add_module(part, nn.Module())
            holder = holder._modules[part]
        holder.add_module(leaf, layer)
    return root


def linear(weight, bias=None):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().float().clone(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().float().clone(), requires_grad=False)
    return layer


@torch.no_grad()
def float_twin(model, names):
    """The named linears of a float32 model as plain ones, their weights read off their forwards."""
    layers = {}
    for name in names:
        layer = model.get_submodule(name)
        bias = layer(torch.zeros(1, layer.in_features))[0]
        weight = (layer(torch.eye(layer.in_features)) - bias).T.contiguous()
        layers[name] = linear(weight, bias if bias.any() else None)
    return tree(layers)


def write(family, folder, base, seed=0, size=0.05, key=None, **options):
    """An adapter on every leaf of `base`, a float module. Each trainable value gets noise of `size`.

    `key` spells a module's path in a LyCORIS file. PEFT writes a folder.
    """
    adapted = copy.deepcopy(base).requires_grad_(False)
    names = [name for name, module in adapted.named_modules() if name and not module._modules]
    path = Path(folder) / f"{family}-{seed}"
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        if family in PEFT:
            _by_peft(family, path, adapted, names, size, options)
        else:
            path = path.with_suffix(".safetensors")
            _by_lycoris(family, path, adapted, names, size, key or _lycoris_key, options)
    return Oracle(path, base, adapted.eval())


def _lycoris_key(name):
    return "lycoris_" + name.replace(".", "_")


@torch.no_grad()
def _train(module, size):
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            # Products of four factors need larger ones to have any effect.
            parameter += torch.randn_like(parameter) * (size**0.5 if "hada" in name or "scalar" in name else size)


def _by_lycoris(family, path, model, names, size, key, options):
    from lycoris import modules

    logging.getLogger("LyCORIS").setLevel(logging.ERROR)
    class_name, defaults = ("NormModule", {}) if family == "norm" else LYCORIS[family]
    sizes = {} if family == "norm" else {"lora_dim": 4, "alpha": 2}
    tensors = {}
    for name in names:
        module = getattr(modules, class_name)(key(name), model.get_submodule(name), **sizes | defaults | options)
        module.apply_to()
        _train(module.requires_grad_(True).eval(), size)
        tensors |= {f"{key(name)}.{role}": value.detach().contiguous() for role, value in module.state_dict().items()}
    save_file(tensors, path)


def _by_peft(family, path, model, names, size, options):
    import peft

    class_name, defaults = PEFT[family]
    options = defaults | options
    if options.get("feedforward_modules") == "all":
        options["feedforward_modules"] = names
    wrapped = peft.get_peft_model(model, getattr(peft, class_name)(target_modules=names, **options))
    _train(wrapped, size)
    wrapped.save_pretrained(path, save_embedding_layers=False)
