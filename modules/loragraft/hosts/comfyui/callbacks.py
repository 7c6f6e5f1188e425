"""Putting a chain on a clone, with the callbacks and wrappers by which ComfyUI says when that clone runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import Tensor

from loragraft.graft import PreparedRequest
from loragraft.hosting.mounting import device_bytes
from loragraft.hosts.comfyui.chain import KEY, AdapterChain
from loragraft.hosts.comfyui.patches import set_patches
from loragraft.hosts.comfyui.session import ComfySession

ENCODER_METHODS = ("encode_token_weights", "generate")
"""What ComfyUI calls on a CLIP's model, for which it fires no callback."""


def put_chain(patcher: Any, chain: AdapterChain) -> PreparedRequest:
    """Make a fresh clone run with this chain. Returns the request that its runs will mount."""
    session = ComfySession.of(patcher)
    patched, prepared = session.split(patcher, chain)
    set_patches(patcher, session.host, patched, prepared)
    patcher.set_attachments(KEY, replace(chain, device_bytes=sum(device_bytes(prepared.plan).values())))
    if patcher.is_clip:
        _wrap_encoder(patcher, needed=bool(prepared.plan.layers))
    else:
        _follow_sampling(patcher)
    return prepared


def _follow_sampling(patcher: Any) -> None:
    callbacks = {CallbacksMP.ON_PRE_RUN: _start, CallbacksMP.ON_CLEANUP: _finish, CallbacksMP.ON_DETACH: _leave}
    for event, callback in callbacks.items():
        patcher.remove_callbacks_with_key(event, KEY)
        patcher.add_callback_with_key(event, KEY, callback)
    # Unlike the patcher's own wrappers, those in its options come before torch.compile's, and run for a second model.
    wrappers = patcher.model_options["transformer_options"].setdefault("wrappers", {})
    wrappers.setdefault(WrappersMP.PREPARE_SAMPLING, {})[KEY] = [_count_in_budget]
    wrappers.setdefault(WrappersMP.APPLY_MODEL, {})[KEY] = [_before_forward]


def _start(patcher: Any) -> None:
    ComfySession.of(patcher).start(patcher)


def _finish(patcher: Any) -> None:
    session = ComfySession.existing(patcher)
    if session is not None and session.is_owner(patcher):
        session.finish(patcher)


def _leave(patcher: Any, unpatch_all: bool) -> None:
    """Every clone that is freed fires this, even while another samples."""
    session = ComfySession.existing(patcher)
    if session is not None and session.is_owner(patcher):
        session.stop()


def _count_in_budget(prepare_sampling: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI leaves free what the model says that sampling needs. For this one call, that includes our factors."""
    model, factors = patcher.model, AdapterChain.of(patcher).device_bytes
    estimate, replaced = model.memory_required, vars(model).get("memory_required")
    model.memory_required = lambda *args, **kwargs: estimate(*args, **kwargs) + factors
    try:
        return prepare_sampling(patcher, *args, **kwargs)
    finally:
        del model.memory_required
        if replaced is not None:
            model.memory_required = replaced


def _before_forward(
    apply_model: Any,
    x: Tensor,
    sigma: Tensor,
    concat: Any,
    context: Any,
    control: Any,
    options: dict[str, Any],
    **kwargs: Any,
) -> Any:
    patcher = apply_model.class_obj.current_patcher
    chain = None if patcher is None else patcher.get_attachment(KEY)
    if chain is not None:
        session = ComfySession.existing(patcher) or ComfySession.of(patcher)
        if not session.is_owner(patcher):  # a ControlNet that encodes its image has the model detached and reloaded
            session.start(patcher)
        if chain.is_scheduled:
            session.follow_schedules(patcher, *_step(sigma, options["sample_sigmas"]))
    return apply_model(x, sigma, concat, context, control, options, **kwargs)


def _step(sigma: Tensor, sigmas: Tensor) -> tuple[int, int]:
    """The step that this noise level falls in, and the number of steps."""
    steps = len(sigmas) - 1
    passed = int((sigmas[1:] >= sigma.max()).sum())
    return min(passed, steps - 1), steps


def _wrap_encoder(patcher: Any, needed: bool) -> None:
    for name in ENCODER_METHODS:
        if needed and hasattr(patcher.model, name):
            inner = patcher.get_model_object(name)
            patcher.add_object_patch(name, _MountedCall(patcher, inner))
        elif isinstance(patcher.object_patches.get(name), _MountedCall):
            patcher.add_object_patch(name, patcher.object_patches[name].inner)


class _MountedCall:
    """A method of a CLIP's model that runs with a chain mounted. ComfyUI sets it on the model as an object patch.

    It holds its patcher weakly. That lives as long as any clone of it does, since a clone keeps its parent.
    """

    def __init__(self, patcher: Any, inner: Callable[..., Any]) -> None:
        self._patcher = weakref.ref(patcher)
        self.inner: Callable[..., Any] = inner.inner if isinstance(inner, _MountedCall) else inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        patcher = self._patcher()
        session = ComfySession.of(patcher)
        session.start(patcher)
        try:
            return self.inner(*args, **kwargs)
        finally:
            session.stop()
