"""Tiny float models, and their weights moved into any Nunchaku flavour of the same model.

The float weights are ones that quantize without loss: low-rank where a W4A4 layer will hold them,
on the 4-bit grid where an AWQ layer will. A flavour then computes what its float model computes, to
16-bit rounding, and an adapter that lands on the wrong rows or columns shows at the output.
"""

import re

import diffusers
import torch
from torch import nn

from tests.nunchaku import build

BLOCK = re.compile(r"(transformer_blocks|layers|refiner)\.\d+\.")
MODULATION = re.compile(r"(norm1?(_context)?\.linear|_mod\.1)$")
JOINED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "add_qkv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "feed_forward.net.0.proj": ("feed_forward.w3", "feed_forward.w1"),
    "feed_forward.net.2": ("feed_forward.w2",),
}
HEAD = {"attention_head_dim": 128, "num_attention_heads": 1, "in_channels": 16, "joint_attention_dim": 32}
CONFIGS = {
    "flux": (
        "FluxTransformer2DModel",
        dict(HEAD, num_layers=1, num_single_layers=1, pooled_projection_dim=32),
    ),
    "flux2": ("Flux2Transformer2DModel", dict(HEAD, num_layers=1, num_single_layers=1)),
    "qwen": ("QwenImageTransformer2DModel", dict(HEAD, num_layers=4, out_channels=4)),
    "z-image": (
        "ZImageTransformer2DModel",
        {
            "dim": 384, "n_heads": 3, "n_kv_heads": 3, "n_layers": 1, "n_refiner_layers": 1, "in_channels": 4,
            "cap_feat_dim": 32, "axes_lens": [128, 16, 16],
        },
    ),
    "sdxl": (
        "UNet2DConditionModel",
        {
            "block_out_channels": (32, 128), "layers_per_block": 1, "cross_attention_dim": 32,
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "use_linear_projection": True,
            "up_block_types": ("UpBlock2D", "UpBlock2D"), "attention_head_dim": 2,
        },
    ),
}  # fmt: skip


def float_model(architecture, **overrides):
    name, config = CONFIGS[architecture]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(diffusers, name)(**config | overrides).requires_grad_(False).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("pad_token"):
                parameter.normal_()
            elif "stream_modulation" in name:  # or FLUX.2's gates would all but close its blocks
                parameter.mul_(20)
        for name, linear in block_linears(model).items():
            rows, columns = linear.weight.shape
            if MODULATION.search(name):
                codes = torch.randint(16, (rows, columns))
                codes[:, 0::64], codes[:, 1::64] = 0, 15
                linear.weight.copy_((codes - 7.5) / 32)
            else:
                low_rank = torch.randn(rows, 8) @ torch.randn(8, columns)
                linear.weight.copy_(low_rank / (24 * columns) ** 0.5)
    return model


def block_linears(model):
    modules = model.named_modules()
    return {name: m for name, m in modules if isinstance(m, nn.Linear) and BLOCK.search(name)}


def run(architecture, model):
    """The model's output, as float32 on the CPU, on fixed inputs."""
    generator = torch.Generator().manual_seed(1)
    like = next(p for p in model.parameters() if p.is_floating_point())
    device = getattr(model, "runs_on", torch.device("cpu"))

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, like.dtype)

    time = torch.full((1,), 0.5, device=device)
    if architecture == "sdxl":
        inputs = {"sample": noise(1, 4, 16, 16), "encoder_hidden_states": noise(1, 8, 32)}
        inputs["timestep"] = time
    elif architecture == "z-image":
        inputs = {"x": [noise(4, 1, 16, 16)], "t": time, "cap_feats": [noise(32, 32)]}
    else:
        inputs = {"hidden_states": noise(1, 64, 16), "encoder_hidden_states": noise(1, 32, 32)}
        inputs["timestep"] = time / 4 / 1.953125  # 64 once the model multiplies by 1000
        axes = 4 if architecture == "flux2" else 3
        ids = torch.randint(8, (96, axes), generator=generator).float().to(device)
        if architecture == "qwen":
            inputs["img_shapes"] = [(1, 8, 8)]
            if "txt_seq_lens" in type(model).forward.__code__.co_varnames:
                inputs["txt_seq_lens"] = [32]
        else:
            inputs |= {"img_ids": ids[:64], "txt_ids": ids[64:], "guidance": None}
        if architecture == "flux":
            inputs["pooled_projections"] = noise(1, 32)
    with torch.no_grad():
        return model(**inputs, return_dict=False)[0][0].float().cpu()


def _source(name, layer, linears):
    """Weight and bias of a flavour's layer, from the float model's linears."""
    for suffix, members in JOINED.items():
        if name.endswith(suffix):
            parts = [linears[name.removesuffix(suffix) + member] for member in members]
            bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
            return torch.cat([part.weight for part in parts]), bias
    if not name.startswith("single") or MODULATION.search(name):
        return linears[name].weight, linears[name].bias
    block, leaf = name[: BLOCK.search(name).end()], name.rpartition(".")[2]
    if leaf in ("qkv_proj", "mlp_fc1"):
        whole = linears.get(block + "proj_mlp") or linears[block + "attn.to_qkv_mlp_proj"]
        rows = slice(layer.out_features) if leaf == "qkv_proj" else slice(-layer.out_features, None)
        return whole.weight[rows], whole.bias
    whole = linears.get(block + "proj_out") or linears[block + "attn.to_out"]
    if leaf == "mlp_fc2":
        return whole.weight[:, -layer.in_features :], None
    return whole.weight[:, : layer.in_features], whole.bias


def _modulation(weight, bias, adds_one):
    pieces = len(weight) // weight.shape[1]
    bias = bias.view(pieces, -1).clone()
    if adds_one:
        bias[1::3] += 1
    return weight.unflatten(0, (pieces, -1)).transpose(0, 1).flatten(0, 1), bias.T.flatten()


def fill(model, source, adds_one=True):
    """Load a flavour from its float model. `adds_one`: its blocks expect the scales' +1 in there."""
    linears, state = block_linears(source), source.state_dict()
    for name, parameter in model.named_parameters():
        if name in state and state[name].shape == parameter.shape:
            parameter.data = state[name].to(parameter.dtype)
    for name, layer in model.named_modules():
        if hasattr(layer, "wzeros"):
            build.fill_awq(layer, *_modulation(*_source(name, layer, linears), adds_one))
        elif hasattr(layer, "qweight"):
            build.fill_w4a4(layer, *_source(name, layer, linears))
        elif isinstance(layer, nn.Linear) and ".feed_forward.net." in name:
            layer.weight.data = _source(name, layer, linears)[0].to(layer.weight.dtype)
    return model.eval()
