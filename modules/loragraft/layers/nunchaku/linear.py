"""Nunchaku's Python layers. diffusers, nunchaku and nunchaku_lite give them the same names and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loragraft.layers.nunchaku.base_tensors import BaseTensors, fold_record
from loragraft.layers.nunchaku.branch import KernelBranchRoute, UnfusingRoute, ZImageBranchRoute
from loragraft.layers.nunchaku.diffusers_names import renamed_parts, without_scale_ones
from loragraft.layers.nunchaku.fold import FoldRoute
from loragraft.layers.nunchaku.fused_inputs import find_fused_input
from loragraft.layers.nunchaku.qwen_offload import qwen_offload_device
from loragraft.layers.subclasses import class_names
from loragraft.routes.base import Route
from loragraft.routes.layer import InputView, Layer, Location, Part


class NunchakuLinearLayer(Layer):
    """The base of Nunchaku's Python layers: their names in adapter files, their device and their tensors."""

    prefix = ""
    """What the names of its tensors start with."""

    @property
    def parts(self) -> Sequence[Part]:
        return renamed_parts(self) or super().parts

    @property
    def device(self) -> torch.device:
        return qwen_offload_device(self.lineage[-1]) or super().device

    def base_tensors(self) -> BaseTensors:
        return BaseTensors(self.lineage, self.prefix)

    def added_bias(self) -> Tensor | None:
        """What the forward gives for an input of zeros."""
        return self.bias()

    def remove_inherited(self) -> None:
        self.base_tensors().unfold()

    def identity(self) -> Sequence[Tensor]:
        return (self.base_tensors().get("qweight"),)


class W4A4Layer(NunchakuLinearLayer):
    """An `SVDQW4A4Linear`, with INT4 or NVFP4 weights and activations. Discovery makes one for each such module.

    Its weight is `wcscales * codes * wscales / smooth_factor + proj_up @ proj_down`. If a fused kernel runs it in place
    of its `forward`, a branch has to unfuse it. Under a caller that we can't unfuse, it can only fold.
    """

    kind = "nunchaku-w4a4"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.fused_input = find_fused_input(self.name, self.lineage)
        self.input_note = None if self.fused_input is None else self.fused_input.description

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "SVDQW4A4Linear" in class_names(module)

    def input_view(self) -> InputView | None:
        return InputView(self.module) if self.fused_input is None else self.fused_input.view()

    @property
    def routes(self) -> Sequence[Route]:
        if self.fused_input is None:
            return FoldRoute(), KernelBranchRoute(in_reserve=True)
        slots = self.fused_input.function_slots()
        if slots and hasattr(self.module, "forward_quant"):
            return FoldRoute(), UnfusingRoute(slots)
        if type(self.module).__module__.startswith("nunchaku_lite"):  # its FLUX.1 calls an MLP's layers (a07fa2d)
            return FoldRoute(), KernelBranchRoute(in_reserve=True)
        return (FoldRoute(),)

    @property
    def dtype(self) -> torch.dtype:
        return self.module._parameters[f"{self.prefix}proj_up"].dtype

    @property
    def base_rank(self) -> int:
        record = fold_record(self.module)
        return self.module._parameters[f"{self.prefix}proj_up"].shape[1] if record is None else record.rank

    @property
    def unsigned(self) -> bool:
        return vars(self.module).get("act_unsigned", False)

    def dequantize(self) -> Tensor:
        return self.base_tensors().w4a4_weight(self.device)

    def bias(self) -> Tensor | None:
        return self.base_tensors().w4a4_bias(self.device, shifted=self.unsigned and self.fused_input is not None)


class ZImageQKVLayer(W4A4Layer):
    """Z-Image's QKV projection, as discovery finds it from nunchaku 1.2 on.

    There `to_qkv`'s tensors are moved, under a prefix, into a module that also normalises and rotates.
    """

    prefix = "qkv_"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "qkv_qweight" in module._parameters and "qkv_proj_down" in module._parameters

    def describe(self) -> tuple[str, tuple[int, ...]]:
        return "linear", (len(self.module.qkv_proj_up), len(self.module.qkv_proj_down))

    @property
    def routes(self) -> Sequence[Route]:
        return FoldRoute(), ZImageBranchRoute(in_reserve=True)


class W4A16Layer(NunchakuLinearLayer):
    """An `AWQW4A16Linear`, which Nunchaku uses for modulation. Discovery makes one for each such module.

    Its weight is `codes * wscales + wzeros`. Its kernels have no low-rank channel, so adapters run as a branch.
    """

    kind = "nunchaku-awq"

    @classmethod
    def matches(cls, module: Any) -> bool:
        return "AWQW4A16Linear" in class_names(module)

    @property
    def routes(self) -> Sequence[Route]:
        return (KernelBranchRoute(),)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.wscales.dtype

    def dequantize(self) -> Tensor:
        return self.base_tensors().awq_weight(self.device)

    def bias(self) -> Tensor | None:
        """The bias as diffusers' layer has it, and so as adapters know it."""
        bias = self.added_bias()
        has_ones = any(vars(owner).get("scale_shift") == 0 for owner in self.lineage[1:3])
        return without_scale_ones(bias) if has_ones and bias is not None else bias

    def added_bias(self) -> Tensor | None:
        """The bias that the kernel adds. In a modulation layer it includes the 1 of `1 + scale`."""
        return super().bias()
