"""bitsandbytes: NF4 and FP4, and LLM.int8."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.kernels.codes import LEVELS, CodeReader, StoredWeight
from loragraft.kernels.route import Fused
from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.layers.weight_decoders import Bnb4BitDecoder
from loragraft.routes import offload
from loragraft.routes.base import Route
from loragraft.routes.in_place import WeightDecoder
from loragraft.routes.layer import Layer


class Bnb4BitLayer(Layer):
    kind = "bnb-4bit"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return not class_names(module).isdisjoint({"Linear4bit", "Embedding4bit"})

    @property
    def routes(self) -> Sequence[Route]:
        # A layer that was told to compute in another dtype than the model's casts its input and output for itself.
        casts = self.op == "linear" and self.module.compute_dtype not in (None, self.dtype)
        return super().routes if casts else (Fused(Bnb4BitReader()), *super().routes)

    def weight_decoder(self) -> WeightDecoder:
        return Bnb4BitDecoder()

    def dequantize(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        codes, state = self._stored()
        if state is None:  # it is quantized when it is first moved to a device
            return codes
        state = copy.deepcopy(state)  # its `to` works in place
        state.to(self.device)
        return dequantize_4bit(codes.to(self.device), state)

    def identity(self) -> Sequence[Tensor]:
        return self._stored()[:1]

    def _stored(self) -> tuple[Tensor, Any]:
        """The codes and their state, as a checkpoint holds them."""
        module = self.module
        (codes,) = plain_tensors(offload.stored(module, "weight"))
        state = _state(module)
        return _unpacked(codes, state) if getattr(state, "packing_format_for_cpu", False) else (codes, state)


class Bnb4BitReader(CodeReader):
    """Finds NF4 and FP4 codes for the fused route, where each row is made of whole blocks."""

    def decodable(self, module: Any) -> bool:
        state = _state(module)
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return False
        return module.in_features % state.blocksize == 0

    def lend(self, module: Any, x: Tensor, use: Callable[[StoredWeight, Tensor | None], Tensor]) -> Tensor | None:
        return super().lend(module, x, use) if module.compute_dtype in (None, x.dtype) else None

    def read(self, module: Any) -> StoredWeight | None:
        state = _state(module)
        scales = state.absmax
        if state.nested:
            from bitsandbytes.functional import dequantize_blockwise

            scales = dequantize_blockwise(scales, state.state2).add_(state.offset)
        codes = module.weight.data.view(torch.uint8)  # `quant_storage` may be any dtype
        levels = state.code.to(codes.device, torch.float32)  # older releases leave it behind when they move a state
        return StoredWeight(LEVELS, module.out_features, module.in_features, codes, scales, levels=levels)


def _state(module: Any) -> Any:
    return getattr(module.weight, "quant_state", None) or getattr(module, "quant_state", None)


def _unpacked(codes: Tensor, state: Any) -> tuple[Tensor, Any]:
    """On a CPU with AVX512-BF16 the first forward reorders the codes and transposes their scales (0.50)."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

    state = copy.copy(state)
    state.original_nested, state.state2 = False, None  # or the scales would be quantized anew
    state.absmax = state.absmax.T.flatten().float()
    return _convert_weight_packed_for_cpu_inverse(codes, state)


class BnbInt8Layer(Layer):
    kind = "bnb-int8"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return not class_names(module).isdisjoint({"Linear8bitLt", "Embedding8bit"})

    def dequantize(self) -> Tensor:
        module = self.module
        (codes,) = plain_tensors(module.weight)
        if codes.is_floating_point():  # `has_fp16_weights`, or not yet moved to a device
            return codes
        scales = getattr(module.weight, "SCB", None)
        scales = module.state.SCB if scales is None else scales  # the first forward moves them there
        return codes.to(self.device) * (scales.to(self.device).float()[:, None] / 127)

    def identity(self) -> Sequence[Tensor]:
        return plain_tensors(offload.stored(self.module, "weight"))
