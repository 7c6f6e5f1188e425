"""Layers whose `forward` Nunchaku skips to run a fused kernel, and the nearest place where their input shows."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from loragraft.layers.base import class_names
from loragraft.layers.view import InputView
from loragraft.routes.intercept import bare_forward

IMAGE, TEXT = (0, "hidden_states"), (1, "encoder_hidden_states")
QKV_INPUTS = {"to_qkv": IMAGE, "qkv_proj": IMAGE, "add_qkv_proj": TEXT, "to_added_qkv": TEXT}
CALL_THEIR_QKV = {"NunchakuQwenAttention", "NunchakuZImageAttention", "NunchakuSDXLAttention"}
"""Any other attention is taken to skip it: a fold works either way, while a branch there would do nothing."""
FUSED_MLPS = {"NunchakuFeedForward", "NunchakuQwenFeedForward"}


@dataclass(frozen=True)
class Fusion:
    """The layer's input is that `argument` (position, keyword) of `caller`, or what `fc1` and a GELU make of it."""

    caller: weakref.ref[nn.Module]
    argument: tuple[int, str] = IMAGE
    fc1: weakref.ref[Any] | None = None

    @property
    def description(self) -> str:
        return "its block's input" if self.fc1 is None else "recomputed input"

    def view(self) -> InputView | None:
        caller = self.caller()
        return None if caller is None else InputView(caller, self._pick, self._hidden if self.fc1 else None)

    def _pick(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position, keyword = self.argument
        return args[position] if len(args) > position else kwargs.get(keyword)

    def _hidden(self, rows: Tensor) -> Tensor:
        """Compute, for these few rows, the activations that the fused kernel never writes out."""
        fc1 = self.fc1() if self.fc1 else None
        assert fc1 is not None
        batch = rows.to(fc1.proj_up.dtype).contiguous()[None]
        return functional.gelu(bare_forward(fc1, batch)[0], approximate="tanh")


def fusion_of(name: str, lineage: Sequence[Any]) -> Fusion | None:
    """None for a layer that is really called."""
    if len(lineage) == 1:
        return None
    leaf, parent = name.rpartition(".")[2], lineage[1]
    if leaf in QKV_INPUTS and hasattr(parent, "processor") and not class_names(parent) & CALL_THEIR_QKV:
        return Fusion(weakref.ref(parent), QKV_INPUTS[leaf])
    if leaf in ("mlp_fc1", "mlp_fc2") and hasattr(parent, "act_mlp"):  # a single block's attention reads the same rows
        return Fusion(weakref.ref(parent.attn), fc1=weakref.ref(parent.mlp_fc1) if leaf == "mlp_fc2" else None)
    depth = next((end.count(".") + 1 for end in ("net.0.proj", "net.2") if f".{name}".endswith(f".{end}")), None)
    if depth is not None and _is_fused(mlp := lineage[depth]):
        return Fusion(weakref.ref(mlp), fc1=weakref.ref(mlp.net[0].proj) if leaf == "2" else None)
    return None


def _is_fused(mlp: Any) -> bool:
    unsigned = any(getattr(module, "act_unsigned", False) for module in mlp.net)
    return (unsigned or bool(class_names(mlp) & FUSED_MLPS)) and "GELU" in class_names(mlp.net[0])
