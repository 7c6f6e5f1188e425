"""A denoiser with the built-in model's weights under their original names, and a text encoder. Neither draws."""

import os
import runpy
from pathlib import Path

import torch
from comfy import ops
from comfy.patcher_extension import WrappersMP, wrapped
from torch import nn
from torch.nn import functional

WEIGHTS = runpy.run_path(str(Path(__file__).parents[2] / "models" / "weights.py"))
QUANTIZERS = {"int8": ops.QuantizedTensor.of, "Q8_0": ops.GGMLTensor.of}


def fill(root, state, format):
    for key, weight in state.items():
        *parents, leaf, kind = key.split(".")
        if kind != "weight":
            continue
        holder = root
        for name in parents:
            if name not in holder._modules:
                holder.add_module(name, nn.ModuleList() if name.endswith("_blocks") else nn.Module())
            holder = holder._modules[name]
        if format == "fp8":
            weight = weight.to(torch.float8_e4m3fn)
        elif format != "float" and "_blocks." in key and weight.ndim == 2:
            weight = QUANTIZERS[format](weight)
        bias = state.get(key.replace(".weight", ".bias"))
        holder.add_module(leaf, ops.RMSNorm(weight) if bias is None else ops.Linear(weight, bias))


def _modulated(x, modulation, vector):
    return functional.layer_norm(x, (256,)) * (1 + modulation.lin(vector).unflatten(-1, (-1, 256)).mean(-2))


def _attended(qkv, norm):
    query, key, value = qkv.unflatten(-1, (3, 4, 64)).unbind(-3)
    scale = ops.fetched(norm.query_norm)[0]
    return (value * torch.sigmoid(functional.normalize(query, dim=-1) * scale * key)).flatten(-2)


class DoubleBlock(nn.Module):
    def forward(self, x, vector):
        for side in ("img", "txt"):
            attention, mlp = getattr(self, f"{side}_attn"), getattr(self, f"{side}_mlp")._modules
            h = _modulated(x, getattr(self, f"{side}_mod"), vector)
            x = x + attention.proj(_attended(attention.qkv(h), attention.norm))
            x = x + ops.linear_input_act(mlp["2"], mlp["0"](h), "gelu_tanh")
        return x


class SingleBlock(nn.Module):
    def forward(self, x, vector):
        qkv, hidden = self.linear1(_modulated(x, self.modulation, vector)).split([768, 1024], -1)
        return x + self.linear2(torch.cat([_attended(qkv, self.norm), functional.gelu(hidden)], -1))


class Flux(nn.Module):
    def __init__(self):
        super().__init__()
        self.double_blocks = nn.ModuleList([DoubleBlock(), DoubleBlock()])
        self.single_blocks = nn.ModuleList([SingleBlock(), SingleBlock()])

    def forward(self, x, timestep, context):
        extra = self.img_in.weight.shape[1] - 64  # a control image is fed if the weight is wider
        x = self.img_in(functional.pad(x, (0, extra), value=0.5))
        vector = self.vector_in.in_layer(context) * timestep
        for block in (*self.double_blocks, *self.single_blocks):
            x = block(x, vector)
        return self.final_layer.linear(functional.layer_norm(x, (256,)))


class BaseModel(nn.Module):
    manual_cast_dtype = None

    def __init__(self, format):
        super().__init__()
        self.diffusion_model = Flux()
        fill(self.diffusion_model, WEIGHTS["built_in"](Path(os.environ["TINY_FLUX"])), format)

    def get_dtype_inference(self):
        return torch.float32

    def memory_required(self, shape):
        return 1 << 20

    def apply_model(self, x, sigma, context, options):
        def forward(x, sigma, concat, context, control, options):
            return self.diffusion_model(x, sigma, context)

        return wrapped(forward, WrappersMP.APPLY_MODEL, options, self)(x, sigma, None, context, None, options)


class TextModel(nn.Module):
    manual_cast_dtype = torch.float32

    def __init__(self, format):
        super().__init__()
        generator, state = torch.Generator().manual_seed(0), {}
        for name, shape in (("fc1", (256, 128)), ("fc2", (128, 256))):
            stem = f"clip_l.transformer.text_model.encoder.layers.0.mlp.{name}"
            state[f"{stem}.weight"] = torch.randn(shape, generator=generator) / 16
            state[f"{stem}.bias"] = torch.zeros(shape[0])
        fill(self, state, format)

    def encode_token_weights(self, words):
        mlp = self.get_submodule("clip_l.transformer.text_model.encoder.layers.0.mlp")
        x = torch.randn(1, 1, 128, generator=torch.Generator().manual_seed(sum("".join(words).encode())))
        return mlp.fc2(functional.gelu(mlp.fc1(x)))
