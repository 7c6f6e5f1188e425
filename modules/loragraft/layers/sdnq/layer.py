"""SDNQ's linears, convolutions and embeddings, in sdnq 0.3 and in the 0.2.3 that SD.Next vendors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.sdnq.fold import Channel, rotate
from loragraft.layers.sdnq.fused import Fused
from loragraft.routes.base import Route
from loragraft.routes.branch import Branch
from loragraft.routes.layer import Layer

CODES = ("weight", "scale", "zero_point", "scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")
"""What the dequantizer takes besides the channel; 0.2.3 has the first three only."""


class SDNQLayer(Layer):
    kind = "sdnq"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "sdnq_dequantizer" in vars(module)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.sdnq_dequantizer.result_dtype

    @property
    def routes(self) -> Sequence[Route]:
        return (Fused(), Branch(), Channel())

    def dequantize(self) -> Tensor:
        module, device = self.module, self.device
        dequantizer = module.sdnq_dequantizer
        held = {"zero_point": None} | {n: t.to(device) for n in CODES if (t := getattr(module, n, None)) is not None}
        for name in ("scale", "zero_point"):  # the sum is formed in their dtype
            if (tensor := held[name]) is not None and tensor.dtype in (torch.bfloat16, torch.float16):
                held[name] = tensor.float()
        # The channel and the rotation are added here: SDNQ would round them, and raises on a matmul-mode convolution.
        weight = dequantizer(
            **held,
            svd_up=None,
            svd_down=None,
            skip_quantized_matmul=dequantizer.use_quantized_matmul,
            non_hadamard=True,
            skip_compile=True,
            dtype=torch.float32,
        ).reshape(self.size)
        if module.svd_up is not None:
            up, down = module.svd_up.to(device, torch.float32), module.svd_down.to(device, torch.float32)
            weight = weight + (up.T @ down.T if dequantizer.use_quantized_matmul else up @ down)
        return rotate(weight, dequantizer.hadamard_group_size) if dequantizer.use_hadamard else weight
