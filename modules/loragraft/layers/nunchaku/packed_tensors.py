"""The arithmetic on one layer's packed tensors, wherever they are kept: the weight and the bias that they stand for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from loragraft.layers.nunchaku import packing

FACTORS = ("proj_down", "proj_up")
INT4_LEVELS = (*range(8), *range(-8, 0))
E2M1_LEVELS = tuple(sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
GELU_SHIFT = 0.171875
"""What the fused MLP adds to an unsigned layer's input. The layer's stored bias cancels it."""
STRIP_VALUES = 2**22
"""About this many codes are decoded at a time, as each takes ten bytes on the way."""


class PackedTensors(ABC):
    """One layer's tensors as the checkpoint has them, under the Python layers' names. Layers and folds read it."""

    @abstractmethod
    def optional(self, name: str) -> Tensor | None: ...

    def get(self, name: str, device: torch.device | None = None) -> Tensor:
        tensor = self.optional(name)
        assert tensor is not None, f"the layer has no {name}"
        return tensor.to(device)

    def weight_scale(self) -> float:
        """NVFP4's scale of the whole weight."""
        scale = self.optional("wtscale")
        return 1.0 if scale is None else float(scale)

    def quantized_strips(self, device: torch.device, replaced: Mapping[str, Tensor] | None = None) -> Iterator[Tensor]:
        """A W4A4 weight without its low-rank part, in float32, some rows at a time.

        `replaced` tensors stand in for the layer's own.
        """

        def tensor(name: str) -> Tensor:
            return replaced[name] if replaced and name in replaced else self.get(name, device)

        codes, stored_scales = tensor("qweight"), tensor("wscales")
        fp4 = stored_scales.element_size() == 1
        scales = packing.unpack_scales(stored_scales)
        if self.optional("wcscales") is not None:
            scales = scales * packing.unpack_vector(tensor("wcscales"))[:, None]
        if fp4:
            scales = scales * self.weight_scale()
        levels = torch.tensor(E2M1_LEVELS if fp4 else INT4_LEVELS, dtype=torch.float32, device=device)
        smooth = packing.unpack_vector(tensor("smooth_factor"))
        height = 128 * max(1, STRIP_VALUES // (128 * len(smooth)))  # codes are permuted only within 128 rows
        for strip_codes, strip_scales in zip(codes.split(height), scales.split(height), strict=True):
            strip = levels[packing.unpack_codes(strip_codes).int()]
            strip.view(*strip_scales.shape, -1).mul_(strip_scales[..., None])
            yield strip.div_(smooth)

    def row_sums(self, device: torch.device, replaced: Mapping[str, Tensor] | None = None) -> Tensor:
        """Of the quantized part. An unsigned layer's stored bias is lower by GELU_SHIFT times these."""
        return torch.cat([strip.sum(1) for strip in self.quantized_strips(device, replaced)])

    def factors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """A W4A4 layer's own low-rank part in float32: up (out, rank) and down (rank, in)."""
        up, down = self.get("proj_up", device), self.get("proj_down", device)
        return packing.unpack_up(up).float(), packing.unpack_down(down).float()

    def w4a4_weight(self, device: torch.device) -> Tensor:
        weight, done = torch.mm(*self.factors(device)), 0
        for strip in self.quantized_strips(device):
            weight[done : done + len(strip)] += strip
            done += len(strip)
        return weight

    def w4a4_bias(self, device: torch.device, shifted: bool) -> Tensor | None:
        """The float layer's bias. `shifted`: the stored one also cancels GELU_SHIFT."""
        packed = self.optional("bias")
        if packed is None:
            return None
        bias = packing.unpack_vector(packed.to(device, torch.float32))
        return bias + GELU_SHIFT * self.row_sums(device) if shifted else bias

    def awq_weight(self, device: torch.device) -> Tensor:
        scales, zeros = (self.get(name, device).T.float()[..., None] for name in ("wscales", "wzeros"))
        codes = packing.unpack_awq_codes(self.get("qweight", device))
        return codes.view(*scales.shape[:2], -1).float().mul_(scales).add_(zeros).flatten(1)
