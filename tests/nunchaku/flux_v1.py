"""FLUX v1 in outline: blocks that Python can reach only through `loadDict`."""

import copy
from contextlib import contextmanager

import torch
from torch import nn

from tests.nunchaku.emulation import require

LAYERS = {
    "attn.to_qkv": "qkv_proj",
    "attn.add_qkv_proj": "qkv_proj_context",
    "attn.to_out.0": "out_proj",
    "attn.to_out": "out_proj",
    "attn.to_add_out": "out_proj_context",
    "ff.net.0.proj": "mlp_fc1",
    "ff.net.2": "mlp_fc2",
    "ff_context.net.0.proj": "mlp_context_fc1",
    "ff_context.net.2": "mlp_context_fc2",
}
TENSORS = {"proj_down": "lora_down", "proj_up": "lora_up", "smooth_factor": "smooth"}


def _awq_branch(layer, args, output):
    if not len(layer.lora_down):
        return output
    return output + args[0] @ layer.lora_down.T @ layer.lora_up.T * layer.lora_scale


class QuantizedFluxModel:
    """The C++ object's loading rules (src/Linear.cpp), over the blocks of a V2 model."""

    def __init__(self, v2):
        self.v2, self.slots, self.scale = v2, {}, 1
        for name, module in v2.named_modules():
            if "transformer_blocks." not in name:
                continue
            stack, index, *rest = name.split(".", 2)
            path = "".join(rest)
            prefix = f"{stack}.{index}.{LAYERS.get(path, path.removeprefix('attn.'))}"
            for key, _ in module.named_parameters(recurse=False):
                self.slots[f"{prefix}.{TENSORS.get(key, key)}"] = module, key
            if hasattr(module, "wzeros"):
                module.lora_down = module.bias.new_empty(0, module.in_features)
                module.lora_up = module.bias.new_empty(module.out_features, 0)
                module.register_forward_hook(_awq_branch)
                self.slots |= {f"{prefix}.{key}": (module, key) for key in ("lora_down", "lora_up")}

    def tensors(self):
        tensors = {key: getattr(*slot).detach() for key, slot in self.slots.items()}
        return tensors | {"scale": torch.tensor([[float(self.scale)]])}

    def loadDict(self, tensors, partial):
        for key in tensors.keys() & self.slots.keys():
            (module, name), tensor = self.slots[key], tensors[key]
            target = getattr(module, name)
            require(tensor.is_contiguous() and tensor.dtype == target.dtype, f"{key} can't be copied")
            require("lora" in key or tensor.shape == target.shape, f"{key} has another shape")
            require(name != "lora_down" or len(tensor) % 8 == 0, f"{key} is not aligned")
            if name == "lora_up" and not tensor.numel():
                tensor = target[:, :0]
            target.data = tensor.to(target.device, copy=True)
            if name == "proj_down":
                module.rank = tensor.shape[1]

    def setLoraScale(self, skipped, scale):
        assert skipped == 32
        self.scale = scale

    @contextmanager
    def scaled(self):
        """For a forward: the kernels scale every tile of ranks past the first two, and AWQ's whole channel."""
        ups = {m.proj_up: m.proj_up.data for m in self.v2.modules() if hasattr(m, "proj_up")}
        for module in self.v2.modules():
            module.lora_scale = self.scale
        for parameter, up in ups.items():
            parameter.data = up.clone()
            parameter.data.view(len(up) // 16, -1)[:, 16 * 32 :] *= self.scale
        yield
        for parameter, up in ups.items():
            parameter.data = up

    def isBF16(self):
        return True

    def reset(self):
        pass


def python_part(engine):
    """What `from_pretrained` keeps: vectors, factors, and the codes' shapes."""
    kept = {}
    for key, tensor in engine.tensors().items():
        if key.endswith("qweight"):
            kept[key] = tensor.to("meta")
        elif key.endswith("lora_up") and not tensor.numel():
            kept[key] = tensor[: len(tensor) // 4].cpu()  # its placeholder takes qweight's rows
        elif tensor.ndim == 1 or "lora" in key:
            kept[key] = tensor.to("cpu", copy=True)
    return kept


class NunchakuFluxTransformerBlocks(nn.Module):
    def __init__(self, engine):
        super().__init__()
        self.m, self.dtype, self.device = engine, torch.bfloat16, "cpu"

    def forward(self, hidden_states, encoder_hidden_states, **shared):
        with self.m.scaled():
            for block in [*self.m.v2.transformer_blocks, *self.m.v2.single_transformer_blocks]:
                encoder_hidden_states, hidden_states = block(
                    hidden_states=hidden_states, encoder_hidden_states=encoder_hidden_states, **shared
                )
        return encoder_hidden_states, hidden_states


def around(v2):
    class NunchakuFluxTransformer2dModel(type(v2)):
        def update_lora_params(self, tensors):
            require(any(".mlp_fc" in key for key in tensors), "taken for a diffusers LoRA")
            require(all("transformer_blocks" in key for key in tensors), "taken for a float layer's")
            require(all(tensor.ndim == 2 for tensor in tensors.values()), "vectors are dropped")
            self.transformer_blocks[0].m.loadDict(tensors, True)

        def set_lora_strength(self, strength):
            self.transformer_blocks[0].m.setLoraScale(32, strength)

    model, engine = copy.deepcopy(v2), QuantizedFluxModel(v2)
    model.__class__ = NunchakuFluxTransformer2dModel
    model.transformer_blocks = nn.ModuleList([NunchakuFluxTransformerBlocks(engine)])
    model.single_transformer_blocks = nn.ModuleList()
    model._quantized_part_sd = python_part(engine)
    return model
