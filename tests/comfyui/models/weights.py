"""FLUX.1's weights under their original names."""

import torch
from safetensors.torch import load_file

OUTSIDE = {
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "time_in.in_layer": ["time_text_embed.timestep_embedder.linear_1"],
    "time_in.out_layer": ["time_text_embed.timestep_embedder.linear_2"],
    "vector_in.in_layer": ["time_text_embed.text_embedder.linear_1"],
    "vector_in.out_layer": ["time_text_embed.text_embedder.linear_2"],
    "final_layer.linear": ["proj_out"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
}
DOUBLE = {
    "img_mod.lin": ["norm1.linear"],
    "txt_mod.lin": ["norm1_context.linear"],
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "img_attn.proj": ["attn.to_out.0"],
    "txt_attn.proj": ["attn.to_add_out"],
    "img_mlp.0": ["ff.net.0.proj"],
    "img_mlp.2": ["ff.net.2"],
    "txt_mlp.0": ["ff_context.net.0.proj"],
    "txt_mlp.2": ["ff_context.net.2"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
}
SINGLE = {
    "modulation.lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    "linear2": ["proj_out"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
}


def built_in(folder):
    """The built-in model's transformer."""
    source = load_file(folder / "transformer" / "diffusion_pytorch_model.safetensors")
    layers = dict(OUTSIDE)
    for ours, theirs, table in (("double", "", DOUBLE), ("single", "single_", SINGLE)):
        for block in range(2):
            for name, parts in table.items():
                layers[f"{ours}_blocks.{block}.{name}"] = [
                    f"{theirs}transformer_blocks.{block}.{part}" for part in parts
                ]
    state = {}
    for name, parts in layers.items():
        for kind in ("weight",) if name.endswith("_norm") else ("weight", "bias"):
            tensor = torch.cat([source[f"{part}.{kind}"] for part in parts]).float()
            state[f"{name}.{kind}"] = tensor.roll(len(tensor) // 2, 0) if "adaLN" in name else tensor  # shift first
    return state


def full_size_linears(double=2, single=4):
    """The shapes of the linears in some of FLUX.1's blocks."""
    sides = {"mod.lin": (18432, 3072), "attn.qkv": (9216, 3072), "attn.proj": (3072, 3072)}
    sides |= {"mlp.0": (12288, 3072), "mlp.2": (3072, 12288)}
    singles = {"modulation.lin": (9216, 3072), "linear1": (21504, 3072), "linear2": (3072, 15360)}
    shapes = {
        f"double_blocks.{i}.{side}_{name}": shape
        for i in range(double)
        for side in ("img", "txt")
        for name, shape in sides.items()
    }
    return shapes | {f"single_blocks.{i}.{name}": shape for i in range(single) for name, shape in singles.items()}


def random_blocks():
    """Two double and four single blocks at full size, made on the GPU."""
    sizes = [(3072, 64), (3072, 4096), (3072, 256), (3072, 3072), (3072, 768), (3072, 3072), (64, 3072), (6144, 3072)]
    state = {}
    for name, (rows, columns) in (dict(zip(OUTSIDE, sizes, strict=True)) | full_size_linears()).items():
        state[f"{name}.weight"] = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) * 0.02
        state[f"{name}.bias"] = torch.zeros(rows, dtype=torch.bfloat16)
        if name.endswith(("qkv", "linear1")):
            for norm in ("query_norm", "key_norm"):
                state[f"{name.rpartition('.')[0]}.norm.{norm}.weight"] = torch.ones(128, dtype=torch.bfloat16)
    return state
