"""A float state dict as the checkpoints that users download: the blocks' linears quantized, the rest left float."""

import json

import torch

CONVROT = {"convrot_groupsize": 256}
MIXED = {
    "fp8-scaled": ("float8_e4m3fn", {"scale": "recalculate"}, {}),
    "mxfp8": ("mxfp8", {}, {}),
    "nvfp4": ("nvfp4", {"scale": "recalculate"}, {}),
    "int8": ("int8_tensorwise", {"per_channel": True, "convrot": True, **CONVROT}, {"convrot": True, **CONVROT}),
    "w4a8": ("asym_w4a8_int8", {}, {}),
    "w4a4": ("convrot_w4a4", {}, {}),
}
"""ComfyUI's name for each, the quantizer's options, and those that the checkpoint states."""
GGUF = ("Q8_0", "Q4_K")
ALL = ("float", "fp8", *MIXED, *GGUF)


def _is_quantized(key, tensor):
    return "_blocks." in key and tensor.ndim == 2


def quantized(state, format):
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    if format == "fp8":
        return {key: tensor.to(torch.float8_e4m3fn).cpu() for key, tensor in state.items()}
    result = {}
    for key, tensor in state.items():
        if format == "float" or not _is_quantized(key, tensor):
            result[key] = tensor
            continue
        name, options, stated = MIXED[format]
        result |= QuantizedTensor.from_float(tensor, QUANT_ALGOS[name]["comfy_tensor_layout"], **options).state_dict(
            key
        )
        config = json.dumps({"format": name, **stated}).encode()
        result[key.replace(".weight", ".comfy_quant")] = torch.tensor(list(config), dtype=torch.uint8)
    as_bytes = {key: each.view(torch.uint8) for key, each in result.items() if each.dtype == torch.float8_e8m0fnu}
    return {key: tensor.cpu().contiguous() for key, tensor in (result | as_bytes).items()}


def save_gguf(state, format, path):
    import gguf

    writer = gguf.GGUFWriter(path, "flux")
    for key, tensor in state.items():
        if _is_quantized(key, tensor):
            blocks = (_q4_k if format == "Q4_K" else _q8_0)(tensor.float()).view(len(tensor), -1)
            writer.add_tensor(key, blocks.cpu().numpy(), raw_dtype=gguf.GGMLQuantizationType[format])
        else:
            writer.add_tensor(key, (tensor.half() if tensor.ndim > 1 else tensor.float()).cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _q8_0(weight):
    values = weight.view(-1, 32)
    scale = (values.abs().amax(1, keepdim=True) / 127).half()
    codes = (values / scale).round().clamp(-127, 127).to(torch.int8)
    return torch.cat([scale.view(torch.uint8), codes.view(torch.uint8)], 1)


def _q4_k(weight):
    """The gguf package can't write it. Each 32 values span their own range, without llama.cpp's search."""
    values = weight.view(-1, 8, 32)
    lows = -values.amin(2).clamp(max=0)
    steps = (values.amax(2) + lows) / 15
    step_unit, low_unit = ((each.amax(1, keepdim=True) / 63).half() for each in (steps, lows))
    steps, lows = ((each / unit).round().clamp(1, 63) for each, unit in ((steps, step_unit), (lows, low_unit)))
    codes = ((values + (lows * low_unit)[..., None]) / (steps * step_unit)[..., None]).round().clamp(0, 15).byte()
    steps, lows = steps.byte(), lows.byte()
    scales = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (steps, lows)] + [steps[:, 4:] & 15 | lows[:, 4:] << 4]
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).flatten(1)
    return torch.cat([step_unit.view(torch.uint8), low_unit.view(torch.uint8), *scales, packed], 1)
