"""bitsandbytes: NF4 and FP4, and LLM.int8."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from loragraft.layers.subclasses import class_names, plain_tensors
from loragraft.routes import offload
from loragraft.routes.layer import Layer


class Bnb4BitLayer(Layer):
    kind = "bnb-4bit"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return not class_names(module).isdisjoint({"Linear4bit", "Embedding4bit"})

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
        state = getattr(module.weight, "quant_state", None) or getattr(module, "quant_state", None)
        return _unpacked(codes, state) if getattr(state, "packing_format_for_cpu", False) else (codes, state)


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
