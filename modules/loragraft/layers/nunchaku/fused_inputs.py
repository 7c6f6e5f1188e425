"""Layers whose `forward` Nunchaku skips to run a fused kernel, and the nearest place where their input shows."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from loragraft.layers.nunchaku.branch import MLP_FUNCTIONS, QKV_FUNCTIONS, FunctionSlot, fused_function_slots
from loragraft.layers.subclasses import class_names
from loragraft.routes.intercept import bare_forward
from loragraft.routes.layer import InputView

IMAGE, TEXT = (0, "hidden_states"), (1, "encoder_hidden_states")
QKV_INPUTS = {"to_qkv": IMAGE, "qkv_proj": IMAGE, "add_qkv_proj": TEXT, "to_added_qkv": TEXT}
CALL_THEIR_QKV = {"NunchakuQwenAttention", "NunchakuZImageAttention", "NunchakuSDXLAttention"}
"""Attentions known to call their QKV layer. Others are assumed not to, as a branch there might silently not run."""
FUSED_MLPS = {"NunchakuFeedForward", "NunchakuQwenFeedForward"}


@dataclass(frozen=True)
class FusedInput:
    """Where the input of a layer inside a fused kernel can be seen. `W4A4Layer` gives capture a view of it.

    The input is that `argument` (position, keyword) of the module `caller`. For the second layer of an MLP it is
    recomputed from that argument, through `fc1` and a GELU. `mlp_owner` runs the fused MLP; None for a QKV layer.
    """

    caller: weakref.ref[nn.Module]
    argument: tuple[int, str] = IMAGE
    fc1: weakref.ref[Any] | None = None
    mlp_owner: weakref.ref[nn.Module] | None = None

    @property
    def description(self) -> str:
        return "its block's input" if self.fc1 is None else "recomputed input"

    def view(self) -> InputView | None:
        caller = self.caller()
        return None if caller is None else InputView(caller, self._pick, self._hidden if self.fc1 else None)

    def function_slots(self) -> list[FunctionSlot]:
        """Where the fused function that runs the layer is looked up; nowhere if it is not one that we know."""
        owner = (self.mlp_owner or self.caller)()
        return [] if owner is None else fused_function_slots(owner, MLP_FUNCTIONS if self.mlp_owner else QKV_FUNCTIONS)

    def _pick(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position, keyword = self.argument
        return args[position] if len(args) > position else kwargs.get(keyword)

    def _hidden(self, rows: Tensor) -> Tensor:
        """Compute, for these few rows, the activations that the fused kernel never writes out."""
        fc1 = self.fc1() if self.fc1 else None
        assert fc1 is not None
        batch = rows.to(fc1.proj_up.dtype).contiguous()[None]
        return functional.gelu(bare_forward(fc1, batch)[0], approximate="tanh")


def find_fused_input(name: str, lineage: Sequence[Any]) -> FusedInput | None:
    """How to see the input of the layer of this name, or None if its `forward` is really called."""
    if len(lineage) == 1:
        return None
    leaf, parent = name.rpartition(".")[2], lineage[1]
    if leaf in QKV_INPUTS and hasattr(parent, "processor") and not class_names(parent) & CALL_THEIR_QKV:
        return FusedInput(weakref.ref(parent), QKV_INPUTS[leaf])
    if leaf == "qkv" and "ComfyNunchakuZImageAttention" in class_names(parent):
        return FusedInput(weakref.ref(parent), (0, "x"))
    if leaf in ("mlp_fc1", "mlp_fc2") and hasattr(parent, "act_mlp"):  # a single block's attention reads the same rows
        fc1 = weakref.ref(parent.mlp_fc1) if leaf == "mlp_fc2" else None
        return FusedInput(weakref.ref(parent.attn), fc1=fc1, mlp_owner=weakref.ref(parent))
    if f".{name}".endswith(".net.0.proj") and _is_fused(lineage[3]):
        return FusedInput(weakref.ref(lineage[3]), mlp_owner=weakref.ref(lineage[3]))
    if f".{name}".endswith(".net.2") and _is_fused(lineage[2]):
        mlp = lineage[2]
        return FusedInput(weakref.ref(mlp), fc1=weakref.ref(mlp.net[0].proj), mlp_owner=weakref.ref(mlp))
    return None


def _is_fused(mlp: Any) -> bool:
    """Whether one kernel runs both layers and the GELU. Only that kernel makes unsigned inputs."""
    unsigned = any(getattr(module, "act_unsigned", False) for module in mlp.net)
    return (unsigned or bool(class_names(mlp) & FUSED_MLPS)) and "GELU" in class_names(mlp.net[0])
