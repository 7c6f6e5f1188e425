"""How the fused and in-place routes get the weight of ComfyUI's cast fp8 linears, and of ComfyUI-GGUF's.

Such a weight may rest on the CPU, and may carry LoRAs of ComfyUI's own loader. The kernels can't add those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loragraft.kernels.codes import FP8_EXPONENTS, GGUF_FORMATS, CodeReader, StoredWeight, fp8_weight
from loragraft.routes.in_place import DecodedWeight, WeightDecoder

Use = Callable[[StoredWeight, Tensor | None], Tensor]


def device_dtype(module: Any, name: str) -> torch.dtype:
    """Dynamic VRAM leaves a tensor in the file's dtype, and converts it on its way to the device."""
    return vars(module).get(f"{name}_comfy_model_dtype") or getattr(module, name).dtype


def has_fp8_weight(module: Any) -> bool:
    return device_dtype(module, "weight") in FP8_EXPONENTS


def gguf_type(tensor: Tensor) -> str | None:
    tensor_type = getattr(tensor, "tensor_type", None)
    return None if tensor_type is None else tensor_type.name


def multiplies_in_fp8(module: Any) -> bool:
    """Under `fp8_e4m3fn_fast` or `--fast`. Such a layer makes no dense weight, and is quicker left to itself."""
    return type(module).__qualname__.startswith("fp8_ops.")


class ComfyCastReader(CodeReader):
    """Borrows an fp8 weight from ComfyUI, which brings it to the device and keeps it there until it is returned."""

    def decodable(self, module: Any) -> bool:
        return not multiplies_in_fp8(module)

    def read(self, module: Any) -> StoredWeight | None:
        return fp8_weight(module.weight)

    def lend(self, module: Any, x: Tensor, use: Use) -> Tensor | None:
        import comfy.ops

        if module.weight_function or vars(module).get("weight_lowvram_function") is not None:
            return None
        comfy.ops.run_every_op()  # raises if the user has cancelled
        dtype = device_dtype(module, "weight")
        weight, bias, loan = comfy.ops.cast_bias_weight(module, x, dtype, bias_dtype=x.dtype, offloadable=True)
        try:
            stored = fp8_weight(weight)
            return None if stored is None else use(stored, bias)
        finally:
            comfy.ops.uncast_bias_weight(module, weight, bias, loan)


class ComfyCastDecoder(WeightDecoder):
    """ComfyUI's own cast of an fp8 weight, which is always a new tensor."""

    def applies(self, module: Any) -> bool:
        return not multiplies_in_fp8(module)

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        import comfy.ops

        comfy.ops.run_every_op()
        weight, bias, loan = comfy.ops.cast_bias_weight(module, x, offloadable=True)
        decoded = DecodedWeight(weight, None if bias is None else bias.clone())  # the next layer reuses its buffer
        comfy.ops.uncast_bias_weight(module, weight, bias, loan)
        return decoded


class ComfyGGUFReader(CodeReader):
    """Finds the blocks of ComfyUI-GGUF's linear, and copies them to the device if they rest elsewhere."""

    def decodable(self, module: Any) -> bool:
        return gguf_type(module.weight) in GGUF_FORMATS

    def read(self, module: Any) -> StoredWeight | None:
        weight = module.weight
        blocks = weight.as_subclass(Tensor)
        if weight.patches or not blocks.is_contiguous():
            return None
        return StoredWeight(weight.tensor_type.name, module.out_features, module.in_features, blocks)

    def lend(self, module: Any, x: Tensor, use: Use) -> Tensor | None:
        import comfy.ops

        stored = self.read(module)
        if stored is None:
            return None
        comfy.ops.run_every_op()
        bias = None if module.bias is None else module.get_weight(module.bias.to(x.device), x.dtype)
        return use(stored._replace(codes=stored.codes.to(x.device)), bias)


class ComfyGGUFDecoder(WeightDecoder):
    """ComfyUI-GGUF's own decoding, with the built-in loader's LoRAs."""

    def decode(self, module: Any, x: Tensor) -> DecodedWeight:
        import comfy.ops

        comfy.ops.run_every_op()
        return DecodedWeight(*module.cast_bias_weight(x))
