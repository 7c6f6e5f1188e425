"""FLUX.1-size models and adapters with random values, for an installed nunchaku whose compiled kernels run on a GPU.

FLUX v1's C++ object always has 19 and 38 blocks. Here those past the first few have closed gates, so that it computes
what a V2 or float model with only the first few computes.
"""

import json

import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file

from loragraft.layers.nunchaku import packing
from tests.nunchaku import flavours
from tests.nunchaku.emulation import GELU_SHIFT

DEVICE, DTYPE = "cuda", torch.bfloat16
HEADS, LIVE, WHOLE = 24, (2, 4), (19, 38)


def config(blocks):
    return {"num_attention_heads": HEADS, "num_layers": blocks[0], "num_single_layers": blocks[1]}


def noise(*shape, size=1.0):
    return (torch.randn(shape, device=DEVICE) * size).to(DTYPE)


def _w4a4(columns, rows, unsigned=False):
    """A third of its energy is in the codes, so that the inputs' 4-bit noise leaves room to see an adapter."""
    low, high = torch.randint(-7, 8, (2, rows, columns // 2), device=DEVICE, dtype=torch.int8)
    tensors = {
        "qweight": high * 16 | low & 15,
        "wscales": (1 + noise(columns // 64, rows, size=0.1)) * 0.12 / columns**0.5,
        "smooth": noise(columns, size=0.2).exp(),
        "lora_down": noise(columns, 32, size=columns**-0.5),
        "lora_up": noise(rows, 32, size=0.125),
        "bias": noise(rows, size=0.05),
    }
    if unsigned:
        codes = (packing.unpack_codes(tensors["qweight"]).float() + 8) % 16 - 8
        weight = codes * packing.unpack_scales(tensors["wscales"]).repeat_interleave(64, 1)
        shift = GELU_SHIFT * (weight / packing.unpack_vector(tensors["smooth"])).sum(1)
        tensors["bias"] -= packing.pack_vector(shift).to(DTYPE)
    return tensors | {"smooth_orig": tensors["smooth"].clone()}


def _awq(columns, pieces, live):
    scales = (1 + noise(columns // 64, pieces * columns, size=0.1)) * 0.1 * live / columns**0.5
    bias = noise(columns, pieces, size=0.05) + torch.tensor([0, 1, 0.5 * live] * (pieces // 3)).to(DEVICE, DTYPE)
    codes = torch.randint(256, (pieces * columns // 4, 2 * columns), device=DEVICE, dtype=torch.uint8)
    return {
        "qweight": codes.view(torch.int32),
        "wscales": scales,
        "wzeros": -7.5 * scales,
        "bias": bias.flatten() * live,
    }


def _block(single, live):
    width = 128 * HEADS
    layers = {"norm.linear": _awq(width, 3, live)} if single else {}
    for side in ("",) if single else ("", "_context"):
        layers |= {f"qkv_proj{side}": _w4a4(width, 3 * width), f"out_proj{side}": _w4a4(width, width)}
        layers |= {f"mlp{side}_fc1": _w4a4(width, 4 * width), f"mlp{side}_fc2": _w4a4(4 * width, width, unsigned=True)}
        layers |= {f"norm_{'added_' * bool(side)}{role}": {"weight": 1 + noise(128, size=0.1)} for role in "qk"}
        if not single:
            layers[f"norm1{side}.linear"] = _awq(width, 6, live)
    return {f"{layer}.{name}": tensor for layer, tensors in layers.items() for name, tensor in tensors.items()}


def write_checkpoint(path, blocks):
    """Files of any number of blocks, from LIVE up, compute the same."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        tensors = FluxTransformer2DModel(**config((0, 0))).to(DTYPE).state_dict()
    stacks = "transformer_blocks", "single_transformer_blocks"
    for single, (stack, count, live) in enumerate(zip(stacks, blocks, LIVE, strict=True)):
        for index in range(count):
            torch.manual_seed(100 * single + index)
            tensors |= {f"{stack}.{index}.{key}": tensor for key, tensor in _block(single, index < live).items()}
    quantization = {"rank": 32, "weight": {"dtype": "int4", "group_size": 64}}
    save_file(tensors, path, {"config": json.dumps(config(blocks)), "quantization_config": json.dumps(quantization)})
    return path


def load_v1(path, **options):
    from nunchaku import NunchakuFluxTransformer2dModel

    model = NunchakuFluxTransformer2dModel.from_pretrained(path, device=DEVICE, **options)
    model.set_attention_impl("nunchaku-fp16")
    return model


def load_v2(path, device=None):
    from nunchaku import NunchakuFluxTransformer2DModelV2

    return NunchakuFluxTransformer2DModelV2.from_pretrained(path, device=device or DEVICE)


def inputs(image=4096, text=512):
    torch.manual_seed(1)
    places = torch.arange(image, device=DEVICE)
    return {
        "hidden_states": noise(1, image, 64),
        "encoder_hidden_states": noise(1, text, 4096),
        "pooled_projections": noise(1, 768),
        "timestep": torch.full((1,), 0.128, device=DEVICE),
        "img_ids": torch.stack([0 * places, places // 64, places % 64], 1).float(),
        "txt_ids": torch.zeros(text, 3, device=DEVICE),
        "return_dict": False,
    }


def _family(family, number, rows, columns):
    unit = 0.4 * columns**-0.5  # of the change's entries; the weights' are about twice that
    if family in ("lora", "dora"):
        tensors = {
            "lora_A.weight": noise(number, columns, size=unit),
            "lora_B.weight": noise(rows, number) / number**0.5,
        }
        magnitude = {"lora_magnitude_vector": 0.9 + noise(rows, size=0.2)} if family == "dora" else {}
        return tensors | magnitude
    if family == "lokr":
        return {"lokr_w1": noise(number, number, size=unit), "lokr_w2": noise(rows // number, columns // number)}
    if family == "thin lokr":
        second = {"lokr_w2_a": noise(rows // 4, number, size=number**-0.5), "lokr_w2_b": noise(number, columns // 4)}
        return {"lokr_w1": noise(4, 4, size=unit)} | second
    if family == "loha":
        ups = {f"hada_w{index}_a": noise(rows, number, size=number**-0.5) for index in (1, 2)}
        return ups | {f"hada_w{index}_b": noise(number, columns, size=unit**0.5) for index in (1, 2)}
    if family == "ia3":
        return {"weight": noise(columns, size=0.4).clamp(min=-0.9), "on_input": torch.tensor(1)}
    if family == "glora":
        first = {
            "a1.weight": noise(columns, number, size=0.4 * number**-0.5),
            "a2.weight": noise(number, columns) * unit,
        }
        return first | {"b1.weight": noise(rows, number, size=number**-0.5), "b2.weight": noise(number, columns) * unit}
    if family == "diff":
        change = noise(rows, number, size=number**-0.5) @ noise(number, columns, size=2 * unit)
        return {"diff": change, "diff_b": noise(rows, size=0.5)}
    blocks = noise({"oft": 1, "boft": 2}[family], rows // 32, 32, 32, size=0.2)
    blocks[:, number:] = 0
    return {"oft_blocks": blocks.squeeze(0)}


def write_adapter(path, family, number, only="", blocks=None):
    """On the block linears whose names contain `only`. `number` is a rank, a factor, or OFT's rotated blocks."""
    with torch.device("meta"):
        outline = FluxTransformer2DModel(**config(blocks or LIVE))
    torch.manual_seed(2)
    tensors = {}
    for name, layer in flavours.block_linears(outline).items():
        if only in name:
            key = f"transformer.{name}" if family in ("lora", "dora") else "lycoris_" + name.replace(".", "_")
            tensors |= {f"{key}.{part}": each for part, each in _family(family, number, *layer.weight.shape).items()}
    save_file(tensors, path)
    return path
