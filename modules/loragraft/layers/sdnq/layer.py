"""SDNQ's linears, convolutions and embeddings, in sdnq 0.3 and in the 0.2.3 that SD.Next vendors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.sdnq.codes import code_tensors
from loragraft.layers.sdnq.decoder import SDNQDecoder
from loragraft.layers.sdnq.fold import SDNQChannelFold, SDNQFold, rotate
from loragraft.layers.sdnq.fused import SDNQFused
from loragraft.routes.base import Route
from loragraft.routes.in_place import WeightDecoder
from loragraft.routes.layer import Layer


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
        return (SDNQFused(), SDNQChannelFold(), *self.torch_routes(), SDNQFold())

    def weight_decoder(self) -> WeightDecoder:
        return SDNQDecoder()

    def dequantize(self) -> Tensor:
        module, device = self.module, self.device
        dequantizer = module.sdnq_dequantizer
        stored = {"zero_point": None} | {name: tensor.to(device) for name, tensor in code_tensors(module).items()}
        for name in ("scale", "zero_point"):  # the sum is formed in their dtype
            tensor = stored[name]
            if tensor is not None and tensor.dtype in (torch.bfloat16, torch.float16):
                stored[name] = tensor.float()
        # We add the SVD factors and the rotation: SDNQ would round them, and raises on a matmul-mode convolution.
        weight = dequantizer(
            **stored,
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
