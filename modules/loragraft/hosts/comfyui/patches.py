"""Giving float layers and norms to ComfyUI, which merges a patch once where we would add it at every step."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor
from torch.nn import functional

from loragraft.deltas import Dense, Term
from loragraft.errors import AdapterError
from loragraft.graft import PreparedRequest
from loragraft.hosting.plan import LayerPlan
from loragraft.hosts.comfyui.host import ComfyHost
from loragraft.layers.comfy import is_comfy_op
from loragraft.layers.subclasses import class_names

ROUTE = "patch"
"""What the report calls it."""
IGNORE_PATCHES = {"NunchakuModelPatcher", "ZImageModelPatcher"}
"""ComfyUI-nunchaku's patchers. The first applies no patch, and the second none to a norm or a bias."""


@dataclass(frozen=True, eq=False)
class PatchLayout:
    """The terms of a `StackPatch`, at their strengths, as a pattern to put the patch's tensors into.

    extra_columns: a control LoRA's, which widen the weight to `shape`.
    """

    shape: tuple[int, ...]
    terms: Sequence[Term]
    extra_columns: Sequence[Term] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for term in (*self.terms, *self.extra_columns) for tensor in term.tensors]

    def filled(self, tensors: Sequence[Tensor]) -> PatchLayout:
        remaining = iter(tensors)
        terms = [term.map(lambda _: next(remaining)) for term in (*self.terms, *self.extra_columns)]
        return PatchLayout(self.shape, terms[: len(self.terms)], terms[len(self.terms) :])


class StackPatch(WeightAdapterBase):
    """All of a chain's terms on one weight or bias, as a patch that ComfyUI merges.

    Dynamic VRAM copies the tensors in `weights` to the device, and builds another patch around the copies.
    """

    name = "loragraft"

    def __init__(self, loaded_keys: set[str], weights: tuple[PatchLayout, Sequence[Tensor]]) -> None:
        self.loaded_keys, self.weights = loaded_keys, weights

    def calculate_shape(self, key: str) -> tuple[int, ...] | None:
        layout = self.weights[0]
        return layout.shape if layout.extra_columns else None

    def calculate_weight(
        self,
        weight: Tensor,
        key: str,
        strength: float,
        strength_model: float,
        offset: None,
        function: object,
        intermediate_dtype: torch.dtype = torch.float32,
        original_weight: object = None,
    ) -> Tensor:
        layout, tensors = self.weights
        layout = layout.filled([tensor.to(weight.device) for tensor in tensors])
        rows, width = len(weight), weight[0].numel()
        # All terms are bound before any is added, so that gains and rotations see the same weight.
        terms = [term.bind(lambda: weight.reshape(rows, width).float()) for term in layout.terms]
        change = None
        for term in terms:
            matrix = term.dense(intermediate_dtype)
            change = matrix if change is None else change + matrix
        if change is not None:
            weight.add_(change.reshape(weight.shape), alpha=strength)
        if layout.extra_columns:
            weight = functional.pad(weight, (0, layout.shape[1] - width))
            for term in layout.extra_columns:
                weight[:, width : width + term.shape[1]].add_(term.dense(), alpha=strength)
        return weight


def split(prepared: PreparedRequest, patcher: Any, is_scheduled: bool) -> tuple[list[LayerPlan], PreparedRequest]:
    """The layers that ComfyUI is to patch, and the request without them, whose report still lists them."""
    plan = prepared.plan
    applies_patches = not class_names(patcher) & IGNORE_PATCHES
    patched = [each for each in plan.layers if applies_patches and _suits_a_patch(each, is_scheduled)]
    if not patched:
        return [], prepared
    indices = {stacked.strength_index for each in patched for stacked in each.stack}
    reports = [(replace(row, route=ROUTE) if index in indices else row, index) for row, index in plan.layer_reports]
    taken = set(patched)
    rest = replace(plan, layers=[each for each in plan.layers if each not in taken], layer_reports=reports)
    return patched, replace(prepared, plan=rest)


def _suits_a_patch(plan: LayerPlan, is_scheduled: bool) -> bool:
    layer = plan.layer
    if not plan.stack or not is_comfy_op(layer.module):  # dynamic VRAM patches no other module
        return False
    if any(stacked.change.extra_columns for stacked in plan.stack):
        return True  # ComfyUI feeds a control image only if it finds the weight itself wider
    if layer.quantized or (is_scheduled and layer.op != "parameter"):
        return False
    changes_bias = any(delta.bias is not None for delta in plan.deltas)
    return not changes_bias or layer.module.bias is not None


def set_patches(patcher: Any, host: ComfyHost, layers: Sequence[LayerPlan], prepared: PreparedRequest) -> None:
    """Replace our patches on a fresh clone by those of the whole chain."""
    ours = [key for key, listed in patcher.patches.items() if any(map(_is_ours, listed))]
    if not ours and not layers:
        return
    for key in ours:
        patcher.patches[key] = [patch for patch in patcher.patches[key] if not _is_ours(patch)]
        if not patcher.patches[key]:
            del patcher.patches[key]
    upstream = patcher.patches_uuid
    patches = {key: patch for each in layers for key, patch in _patches(each, host, prepared.strengths)}
    refused = patches.keys() - patcher.add_patches(patches)
    if refused:
        raise AdapterError(
            f"this model's loader takes no patch for {min(refused)}: use its own LoRA node, if it has one"
        )
    # ComfyUI merges all patches anew when this id changes. Editing a prompt around its tags must not cause that.
    request = [(entry.stamp(), entry.use) for entry in prepared.entries]
    contents = [(each.layer.key, stacked.change.retained) for each in layers for stacked in each.stack]
    patcher.patches_uuid = uuid.uuid5(upstream, ascii((request, contents)))


def _is_ours(patch: tuple[Any, ...]) -> bool:
    return isinstance(patch[1], StackPatch)


def _patches(plan: LayerPlan, host: ComfyHost, strengths: Sequence[float]) -> list[tuple[str, StackPatch]]:
    layer = plan.layer
    terms: list[Term] = []
    extra_columns: list[Term] = []
    biases: list[Term] = []
    for stacked, delta in zip(plan.stack, plan.deltas, strict=True):
        strength = strengths[stacked.strength_index]
        terms += [term.scaled(strength) for term in delta.terms]
        extra_columns += [term.scaled(strength) for term in stacked.change.extra_columns]
        if delta.bias is not None:
            biases.append(Dense(delta.bias[:, None], scale=strength))
    shape = layer.shape
    if extra_columns:
        shape = shape[0], shape[1] + max(term.shape[1] for term in extra_columns)
    layouts = {"weight": PatchLayout(shape, terms, extra_columns), "bias": PatchLayout(shape[:1], biases)}
    return [
        (host.key(layer.component, f"{layer.location.name}.{name}"), StackPatch(set(), (layout, layout.tensors)))
        for name, layout in layouts.items()
        if layout.tensors
    ]
